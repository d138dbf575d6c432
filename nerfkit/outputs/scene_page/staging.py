"""How the page presents a scene: by orbit or by walk, along which tour, and from which first view."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import imageio.v3 as iio
import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rig import subject
from nerfkit.data.scene import subsample
from nerfkit.outputs.render_cameras import choose_cameras
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.scene_page.limits import orbit_limits, walk_limits
from nerfkit.outputs.scene_page.views import PageView, framing_of
from nerfkit.outputs.surface.depth_maps import render_depth_maps
from nerfkit.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_TOUR_FRAMES = 240
_DEPTH_VIEWS, _DEPTH_PIXELS = 60, 500
_STILL_SIDE = 1400


class Stage(NamedTuple):
    data: dict[str, Any]  # for the page's script
    still: bytes  # a square JPEG of the first view
    background: list[int]


def stage_scene(
    checkpoint: Checkpoint,
    renderer: Renderer,
    crop: Box | None,
    from_run: np.ndarray,
    tour: Sequence[Camera] | None,
) -> Stage:
    """`from_run` is the similarity to the embedded file's coordinates, which the result is in."""
    renderer = replace(renderer, crop=crop)
    scale = float(np.cbrt(np.linalg.det(from_run)))
    training = checkpoint.training_cameras
    maps = render_depth_maps(renderer, subsample(training, _DEPTH_VIEWS), _DEPTH_PIXELS)
    surfaces = np.concatenate([each.points().numpy() for each in maps]) @ from_run[:3, :3].T + from_run[:3, 3]
    surfaces = surfaces.astype(np.float32)
    depths = np.concatenate([each.depths[each.depths > 0].numpy() for each in maps])
    cameras = [camera.transformed(from_run) for camera in training]
    tour = tour or choose_cameras(checkpoint, "auto", _TOUR_FRAMES, crop).cameras
    tour = [camera.transformed(from_run) for camera in tour]
    framing = framing_of(tour[0])
    zooms = [camera.fy / tour[0].fy for camera in tour]
    data: dict[str, Any]
    if found := subject(tour) or subject(cameras):
        distances = [max(0.0, float((found.point - camera.position) @ camera.forward)) for camera in tour]
        depth = float(np.median(distances))
        data = {"orbit": orbit_limits(cameras, tour, found.point, surfaces, depth)}
    else:
        distances = [0.0] * len(tour)
        depth = scale * float(np.median(depths))
        data = {"walk": walk_limits(cameras, tour, surfaces, depth)}
    views = [PageView.of(*each) for each in zip(tour, distances, zooms, strict=True)]
    hops = np.linalg.norm(np.diff([camera.pose for camera in (*tour, tour[0])], axis=0), axis=(1, 2))
    background = [checkpoint.model.background] * 3
    data |= {
        "depth": depth,
        "near": 0.1 * scale * checkpoint.model.near,
        "background": background,
        "frame": framing._asdict(),
        "opening": views[0].numbers(),
        "tour": {
            "views": [view.numbers() for view in views],
            "isLoop": bool(hops[-1] <= 2 * hops[:-1].max()),
        },
    }
    square = framing._replace(across=framing.widest, down=framing.widest)
    camera = views[0].camera(square, _STILL_SIDE, _STILL_SIDE).transformed(np.linalg.inv(from_run))
    still = iio.imwrite("<bytes>", renderer.render(camera).rgb, extension=".jpg", quality=80)
    return Stage(data, still, [round(255 * value) for value in background])
