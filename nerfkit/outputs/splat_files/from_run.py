"""Taking a splat run's Gaussians for a file: cropped, thinned, upright and centred."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import unit
from nerfkit.cameras.rig import subject, up_direction
from nerfkit.data.scene import subsample
from nerfkit.errors import InputError, RunError
from nerfkit.models.base import GaussianModel
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.splat_files.splats import Splats
from nerfkit.runs.checkpoint import Checkpoint

# Between a file's axes, which are right, down and forward, and right, up and back. It is its own inverse.
HALF_TURN = np.diag([1.0, -1, -1, 1])
# The data's unit is kept if the scene's radius is within these. Viewers' near and far planes suit such a scene.
_RADII = 0.5, 20.0
_VIEWS, _VIEW_PIXELS = 100, 150_000  # at most, in which the Gaussians are weighed


class UprightSplats(NamedTuple):
    splats: Splats  # with -Y up, the front towards -Z, and the subject at the origin
    from_run: np.ndarray  # [4, 4] similarity that took them there. `camera.transformed(from_run)` follows it.


def upright_splats(
    checkpoint: Checkpoint, renderer: Renderer, crop: Box | None = None, max_splats: int | None = None
) -> UprightSplats:
    """Return the `max_splats` most important Gaussians within `crop`, which is in the run's coordinates."""
    splats = chosen_splats(checkpoint, renderer, crop, max_splats)
    from_run = upright_transform(checkpoint, crop)
    return UprightSplats(splats.transformed(from_run), from_run)


def chosen_splats(
    checkpoint: Checkpoint, renderer: Renderer, crop: Box | None, max_splats: int | None
) -> Splats:
    """Return the same Gaussians in the run's coordinates. They keep their order, in which neighbours compress well."""
    splats = _all_splats(checkpoint)
    if not all(np.isfinite(array).all() for array in splats.arrays().values()):
        raise RunError("the Gaussians have values that are not finite, so the run has diverged")
    indices = np.arange(len(splats))
    if crop:
        indices = indices[(np.abs(crop.to_local(splats.means)) < crop.size / 2).all(axis=1)]
    if not len(indices):
        raise InputError("there is no Gaussian in the box. Widen it, or pass --crop off")
    if max_splats and max_splats < len(indices):
        assert isinstance(renderer.model, GaussianModel)
        cameras = subsample(checkpoint.training_cameras, _VIEWS)
        cameras = [camera.shrunk_to(_VIEW_PIXELS) for camera in cameras]
        indices = renderer.model.most_important(cameras, torch.from_numpy(indices), max_splats).cpu().numpy()
    return splats.take(indices)


def upright_transform(checkpoint: Checkpoint, crop: Box | None) -> np.ndarray:
    """Return the [4, 4] similarity from the run's coordinates to a file's.

    A crop gives the centre. It gives the axes too, unless it has just the data's, as --bounds does.
    """
    cameras = checkpoint.training_cameras
    means = _all_splats(checkpoint).means
    centre = crop.centre if crop else _centre(cameras, means)
    axes = crop.rotation if crop and (crop.rotation != np.eye(3)).any() else _axes(cameras)
    positions = np.array([camera.position for camera in cameras])
    radius = max(np.median(np.linalg.norm(points - centre, axis=1)) for points in (positions, means))
    scale = 1 / checkpoint.normalisation[3]
    if not _RADII[0] <= scale * radius <= _RADII[1]:
        scale /= 10 ** math.floor(math.log10(scale * radius))
    matrix = np.eye(4)
    matrix[:3] = scale * np.column_stack([axes.T, -centre @ axes])
    return HALF_TURN @ matrix


def _all_splats(checkpoint: Checkpoint) -> Splats:
    assert isinstance(checkpoint.model, GaussianModel)
    parameters = checkpoint.model.field_module.named_parameters()
    arrays: dict[str, Any] = {name: part.detach().cpu().numpy() for name, part in parameters}
    cameras = tuple(checkpoint.training_cameras) if checkpoint.step else ()  # a file's are made up
    return Splats(**arrays, is_antialiased=checkpoint.model.is_antialiased, cameras=cameras)


def _centre(cameras: Sequence[Camera], means: np.ndarray) -> np.ndarray:
    """Return the point that the cameras face if it is among the Gaussians, and otherwise the middle of those."""
    low, middle, high = np.quantile(means, (0.02, 0.5, 0.98), axis=0)
    found = subject(cameras)
    return found.point if found and ((low < found.point) & (found.point < high)).all() else middle


def _axes(cameras: Sequence[Camera]) -> np.ndarray:
    """Return right, up and front as columns. The front is the side that most photos show, or else the first."""
    up = up_direction(cameras)
    rights = np.array([camera.pose[:, 0] for camera in cameras])
    rights -= np.outer(rights @ up, up)
    candidates = (
        rights.mean(axis=0),
        rights[0],
        np.cross(up, cameras[0].pose[:, 2]),
        np.cross(up, cameras[0].pose[:, 1]),
    )
    right = unit(next(each for each in candidates if np.linalg.norm(each) > 0.3))
    return np.column_stack([right, up, np.cross(right, up)])
