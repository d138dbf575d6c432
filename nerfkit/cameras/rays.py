"""Rays through pixel centres."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera


class Rays(NamedTuple):
    origins: Tensor  # [R, 3]
    directions: Tensor  # [R, 3], not normalised

    def take(self, which: Tensor | slice) -> "Rays":
        return Rays(self.origins[which], self.directions[which])

    def to(self, device: torch.device) -> "Rays":
        return Rays(self.origins.to(device), self.directions.to(device))

    def at(self, depths: Tensor) -> Tensor:
        """[R, S] -> [R, S, 3]"""
        return self.origins[:, None] + self.directions[:, None] * depths[..., None]


def camera_table(cameras: Sequence[Camera]) -> Tensor:
    """[cameras, 18], each as `Camera.row` gives it."""
    return torch.from_numpy(np.array([camera.row() for camera in cameras]).reshape(-1, 18))


def pixel_rays(cameras: Tensor, pixels: Tensor) -> Rays:
    """Float32 rays for [R] pixel indices, counted along rows, of [R, 18] or [1, 18] cameras."""
    pose = cameras[:, :12].view(-1, 3, 4)
    fx, fy, cx, cy, width, _ = cameras[:, 12:].unbind(dim=1)
    x = (pixels % width.long() + 0.5 - cx) / fx
    y = (pixels // width.long() + 0.5 - cy) / fy
    directions = pose[..., 0] * x[:, None] - pose[..., 1] * y[:, None] - pose[..., 2]
    return Rays(pose[..., 3].float().expand_as(directions), directions.float())


def camera_rays(camera: Camera, pixels: Tensor | None = None) -> Rays:
    """Rays for the given pixel indices of one camera, or for all."""
    return pixel_rays(camera_table([camera]), torch.arange(camera.pixels) if pixels is None else pixels)
