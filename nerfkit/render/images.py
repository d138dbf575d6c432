"""Rendering without gradients: rays, and whole pictures in bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays, camera_rays
from nerfkit.errors import RunError
from nerfkit.kernels import Backend
from nerfkit.render.models import Model

_PIXELS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Renderer:
    model: Model
    backend: Backend
    # Called between pieces. It may raise to abandon a long render.
    between: Callable[[], None] = lambda: None

    @torch.no_grad()
    def colours(self, rays: Rays) -> Tensor:
        """[R, 3] on the CPU."""
        colours = self.model.colours(rays.to(self.backend.device), self.backend, self.between)
        if not colours.isfinite().all():
            raise RunError("the model renders colours that are not finite, so its weights have diverged")
        return colours.cpu()

    def pixels(self, camera: Camera, indices: Tensor) -> np.ndarray:
        """[len(indices), 3] uint8."""
        parts = [self.colours(camera_rays(camera, part)) for part in indices.split(_PIXELS_AT_ONCE)]
        return torch.cat([(part.clamp(0, 1) * 255).round().byte() for part in parts]).numpy()

    def image(self, camera: Camera) -> np.ndarray:
        """[height, width, 3] uint8."""
        return self.pixels(camera, torch.arange(camera.pixels)).reshape(camera.height, camera.width, 3)
