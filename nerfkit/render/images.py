"""Rendering without gradients: rays, and whole pictures in bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays, camera_rays
from nerfkit.errors import RunError
from nerfkit.kernels import Backend, Sight
from nerfkit.render.look import Look
from nerfkit.render.models import Model
from nerfkit.render.reach import Reach, see

_PIXELS_AT_ONCE = 1 << 18
_SOLID = 0.5  # the least opacity that counts as a surface


class Picture(NamedTuple):
    rgba: np.ndarray  # [..., 4] uint8: the colour and the opacity
    depth: np.ndarray  # [...] float32, and 0 where there is no surface; or empty


@dataclass(frozen=True)
class Renderer:
    model: Model
    backend: Backend
    # Called between pieces. It may raise to abandon a long render.
    between: Callable[[], None] = lambda: None
    reach: Reach | None = None  # for cameras that are not the scene's own

    @torch.no_grad()
    def see(self, rays: Rays, depth: bool = True) -> Sight:
        """On the CPU."""
        sight = see(
            self.model, rays.to(self.backend.device), self.backend, Look(self.between, depth), self.reach
        )
        if not sight.colour.sum().isfinite():
            raise RunError("the model renders colours that are not finite, so its weights have diverged")
        return Sight(*(part.cpu() for part in sight))

    def colours(self, rays: Rays) -> Tensor:
        return self.see(rays, depth=False).colour

    def part(
        self, camera: Camera, indices: Tensor | range, depth: bool = False, cut_out: bool = False
    ) -> Picture:
        """Some pixels, in a row. Under `cut_out` the background is taken out of the colours, as PNG's alpha needs."""
        picture = Picture(np.empty((len(indices), 4), np.uint8), np.empty(len(indices) * depth, np.float32))
        for start in range(0, len(indices), _PIXELS_AT_ONCE):
            stretch = slice(start, start + _PIXELS_AT_ONCE)
            some = indices[stretch]
            some = torch.arange(some.start, some.stop) if isinstance(some, range) else some
            colour, opacity, depths = self.see(camera_rays(camera, some), depth)
            if cut_out:
                colour = (colour - self.model.background * (1 - opacity[:, None])) / opacity[:, None].clamp(
                    min=1e-3
                )
            picture.rgba[stretch] = (
                torch.column_stack([colour, opacity]).clamp_(0, 1).mul_(255).round_().byte().numpy()
            )
            if depth:
                picture.depth[stretch] = (depths * (opacity >= _SOLID)).numpy()
        return picture

    def picture(self, camera: Camera, depth: bool = False, cut_out: bool = False) -> Picture:
        rgba, depths = self.part(camera, range(camera.pixels), depth, cut_out)
        return Picture(rgba.reshape(camera.height, camera.width, 4), depths.reshape(-1, camera.width))

    def pixels(self, camera: Camera, indices: Tensor) -> np.ndarray:
        """[len(indices), 3] uint8."""
        return self.part(camera, indices).rgba[:, :3]

    def image(self, camera: Camera) -> np.ndarray:
        """[height, width, 3] uint8."""
        return np.ascontiguousarray(self.picture(camera).rgba[..., :3])
