"""Settling a fresh model's near, far and space from its scene."""

import logging
import math

import numpy as np
import torch

from nerfkit.cameras.rays import camera_rays
from nerfkit.config.settings import Settings
from nerfkit.data.extent import Subject, scene_depths, scene_subject
from nerfkit.data.scene import SPLITS, Scene
from nerfkit.errors import InputError
from nerfkit.render.classic import ClassicModel
from nerfkit.render.space import Space

log = logging.getLogger(__name__)

_PEERS_RANGE = 2.0, 6.0
_ENDLESS = 1000  # times the scene's own far
_USUAL_DISTANCE = 4.0  # of the Blender scenes' cameras, which the classic model's encoding was made for
_SUITABLE_DISTANCES = 0.9, 30.0
_FORWARD_DEGREES, _WIDEST_DEGREES = 35, 75  # from the mean axis: of any camera's, and of any ray


def depth_range(settings: Settings, scene: Scene, earlier: Settings | None) -> tuple[float, float]:
    """`earlier` is a checkpoint's, of the same cameras."""
    near, far = settings.sampling.near, settings.sampling.far
    if near is None or far is None:
        usual = (earlier.sampling.near, earlier.sampling.far) if earlier else _found_range(settings, scene)
        near, far = usual[0] if near is None else near, usual[1] if far is None else far
    assert near is not None and far is not None
    if near >= far:
        raise InputError(f"near ({near:g}) must be less than far ({far:g})")
    if settings.sampling.lindisp and near == 0:
        raise InputError("lindisp needs near to be above 0")
    return float(near), float(far)


def _found_range(settings: Settings, scene: Scene) -> tuple[float, float]:
    if (found := scene_depths(scene)) is None:
        log.warning(
            "The cameras face no common subject and no points are known, so near is 2 and far is 6. Check them."
        )
        found = _PEERS_RANGE
    is_endless = settings.model.model == "hash" and not scene.is_transparent()
    return found[0], found[1] * (_ENDLESS if is_endless else 1)


def subject_of(settings: Settings, scene: Scene) -> Subject:
    near, far = settings.sampling.near, settings.sampling.far
    assert near is not None and far is not None
    return scene_subject(scene, near, min(far, (scene_depths(scene) or (near, far))[1]))


def choose_space(model: ClassicModel, settings: Settings, scene: Scene, for_peer_weights: bool) -> None:
    sampling, (centre, distance, _) = settings.sampling, model.subject
    if scene.is_capture and not (sampling.no_ndc or sampling.spherify):
        if not _faces_forward(scene):
            log.info("The cameras do not all face one way, so samples are placed by depth, without NDC.")
        elif not sampling.near:
            raise InputError("NDC needs near to be above 0. Raise it, or pass --no_ndc")
        else:
            log.info(
                "The cameras all face one way, so samples run from near to infinity in NDC. --no_ndc turns that off."
            )
            model.space = Space.ndc(
                [camera for split in SPLITS for camera in scene.cameras(split)], sampling.near
            )
            return
    if for_peer_weights:
        if scene.is_capture:
            raise InputError(
                "nerf-pytorch's weights for a real capture can be used only if they were trained in NDC"
            )
        return
    is_suitable = (
        _SUITABLE_DISTANCES[0] < distance < _SUITABLE_DISTANCES[1] and np.linalg.norm(centre) < 2 * distance
    )
    if scene.is_capture or not (is_suitable or settings.data.do_pose_normalization):
        log.info("Inside the networks, the scene is centred and scaled by %.3g.", _USUAL_DISTANCE / distance)
        model.space = Space.centred(centre, _USUAL_DISTANCE / distance)


def _faces_forward(scene: Scene) -> bool:
    cameras = scene.cameras("train")
    axes = np.array([camera.forward for camera in cameras])
    mean = axes.mean(axis=0) / max(float(np.linalg.norm(axes.mean(axis=0))), 1e-9)
    if (axes @ mean).min() < math.cos(math.radians(_FORWARD_DEGREES)):
        return False
    edges = torch.cat([camera_rays(camera.resized(8, 8)).directions for camera in cameras])
    return (torch.nn.functional.normalize(edges, dim=1).numpy() @ mean).min() > math.cos(
        math.radians(_WIDEST_DEGREES)
    )
