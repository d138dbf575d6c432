"""A model's colour and depth from its training cameras, which are the places where it can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import camera_rays
from nerfkit.host.progress import progress_bar
from nerfkit.outputs.renderer import Renderer

VISIBLE_VOXELS = 3.0
"""A view sees a point if its depth there is this near to the point's."""

_WINDOW_POINTS = 17  # along each side of a box, whose edges are curves in a fisheye's image


class DepthMap(NamedTuple):
    camera: Camera  # undistorted, which is quicker to project through
    colours: Tensor  # [pixels, 3] uint8
    depths: Tensor  # [pixels], and 0 where there is no surface

    def points(self) -> Tensor:
        hit = self.depths.nonzero()[:, 0]
        return camera_rays(self.camera, hit).at(self.depths[hit, None])[:, 0]

    def look_up(self, points: Tensor, side: float) -> tuple[Tensor, Tensor]:
        """Return each point's pixel, and its signed distance in `side`s: NaN out of view, and inf with no surface."""
        x, y, depth = projection = self.camera.project(points)
        inside = self.camera.in_frame(projection)
        pixels = torch.where(inside, y.long() * self.camera.width + x.long(), 0)
        seen = self.depths[pixels]
        return pixels, torch.where(inside, torch.where(seen > 0, seen - depth, torch.inf), torch.nan) / side


def render_depth_maps(
    renderer: Renderer, cameras: Sequence[Camera], pixels: float, box: Box | None = None
) -> list[DepthMap]:
    """Render about `pixels` pixels from each camera: of its whole image, or of the part that shows `box`."""
    maps = []
    windows = (camera.undistorted() for camera in cameras)
    for camera in progress_bar(windows, "Rendering depth", len(cameras)):
        if box is None or (camera := _window(camera, box)).pixels:
            scale = math.sqrt(pixels / camera.pixels)
            camera = camera.resized(*(max(1, round(side * scale)) for side in (camera.width, camera.height)))
            rgba, depths = renderer.render(camera, depth=True, cut_out=True)
            maps.append(
                DepthMap(
                    camera, torch.from_numpy(rgba.reshape(-1, 4)[:, :3]), torch.from_numpy(depths.ravel())
                )
            )
    return maps


def _window(camera: Camera, box: Box) -> Camera:
    """Return the camera of the part of an image that shows the box. It has no pixels if there is none."""
    if ((box.corners - camera.position) @ camera.forward).min() <= 0:
        return camera
    lattice = torch.cartesian_prod(*[torch.linspace(-0.5, 0.5, _WINDOW_POINTS)] * 3).numpy()
    x, y, _ = camera.project(torch.from_numpy(box.to_world(lattice * box.size)))
    places = torch.column_stack([x, y]).numpy()
    size = camera.width, camera.height
    left, top = np.floor(places.min(axis=0)).clip(0, size).astype(int).tolist()
    right, bottom = np.ceil(places.max(axis=0)).clip(0, size).astype(int).tolist()
    return replace(camera, cx=camera.cx - left, cy=camera.cy - top, width=right - left, height=bottom - top)
