"""Rendering pictures in bounded memory, from any camera."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays, camera_rays
from nerfkit.cameras.rig import subject
from nerfkit.errors import RunError
from nerfkit.kernels import Backend, Sight
from nerfkit.rendering.batch import RenderOptions

if TYPE_CHECKING:
    from nerfkit.models.base import Model

_SLACK, _NEAREST = 1.001, 0.02  # the second is a share of `near`
_PIXELS_AT_ONCE = 1 << 18
_SOLID = 0.5  # the least opacity that counts as a surface


class Picture(NamedTuple):
    rgba: np.ndarray  # [..., 4] uint8: the colour and the opacity
    depth: np.ndarray  # [...] float32, and 0 where there is no surface; or empty


class CameraRange(NamedTuple):
    """How far the scene's cameras are from their subject.

    A model samples from `near` to `far`, which suit those cameras. From elsewhere the subject would be cut off, so the
    rays' origins slide along them by the difference.
    """

    centre: np.ndarray
    least: float
    most: float

    @classmethod
    def of(cls, model: "Model", cameras: Mapping[str, Sequence[Camera]]) -> "CameraRange | None":
        """Return None if there is no subject, or the model's rays have no end."""
        if model.is_unbounded or (found := subject(cameras["train"])) is None:
            return None
        distances = [
            np.linalg.norm(camera.position - found[0]) for split in cameras.values() for camera in split
        ]
        return cls(found[0], float(min(distances)) / _SLACK, float(max(distances)) * _SLACK)

    def shifts(self, origins: Tensor, near: float) -> Tensor:
        distances = (origins - origins.new_tensor(self.centre)).norm(dim=1)
        return (distances - distances.clamp(self.least, self.most)).clamp(min=(_NEAREST - 1) * near)


def render_rays(
    model: "Model", rays: Rays, options: RenderOptions, usual: CameraRange | None = None
) -> Sight:
    """Render rays that start anywhere, with less in flight if memory runs out."""
    shifts = usual and usual.shifts(rays.origins, model.near)
    if shifts is None or not shifts.any():
        return model.backend.chunks.retrying(lambda: model.render_picture(rays, options))
    if options.span is not None:
        options = options._replace(span=options.span - shifts[:, None])
    sight = render_rays(model, Rays(rays.at(shifts[:, None])[:, 0], rays.directions), options)
    return sight._replace(depth=sight.depth + shifts * (sight.depth > 0))


@dataclass(frozen=True)
class Renderer:
    """Makes the pictures of a model that has been prepared."""

    model: "Model"
    between: Callable[[], None] = lambda: None  # as in RenderOptions
    camera_range: CameraRange | None = None  # for cameras that are not the scene's own
    crop: Box | None = None  # outside which space is empty
    background: tuple[float, ...] | None = None  # red, green and blue from 0 to 1, in place of the run's

    @property
    def backend(self) -> Backend:
        return self.model.backend

    @torch.no_grad()
    def render(self, rays: Rays, depth: bool = True, span: Tensor | None = None) -> Sight:
        """Return what rays see over the run's background, on the CPU: between [R, 2] depths, or else in the crop."""
        if span is None and self.crop:
            enter, leave = self.crop.depths(rays)
            span = torch.stack([enter.clamp(min=_NEAREST * self.model.near), leave], dim=1)
            hits = (span[:, 0] < leave).nonzero()[:, 0]
            whole = Sight(torch.full_like(rays.origins, self.model.background), *torch.zeros(2, len(leave)))
            if len(hits):
                for part, values in zip(whole, self.render(rays.take(hits), depth, span[hits]), strict=True):
                    part[hits] = values
            return whole
        device = self.backend.device
        options = RenderOptions(self.between, depth, span=span if span is None else span.to(device))
        sight = render_rays(self.model, rays.to(device), options, self.camera_range)
        if not sight.colour.sum().isfinite():
            raise RunError("the model renders colours that are not finite, so its weights have diverged")
        return Sight(*(part.cpu() for part in sight))

    def colours(self, rays: Rays) -> Tensor:
        return self.render(rays, depth=False).colour

    def part(
        self, camera: Camera, indices: Tensor | range, depth: bool = False, cut_out: bool = False
    ) -> Picture:
        """Render some pixels, in a row. `cut_out` takes the background out of the colours, as PNG's alpha needs."""
        picture = Picture(np.empty((len(indices), 4), np.uint8), np.empty(len(indices) * depth, np.float32))
        for start in range(0, len(indices), _PIXELS_AT_ONCE):
            stretch = slice(start, start + _PIXELS_AT_ONCE)
            some = indices[stretch]
            some = torch.arange(some.start, some.stop) if isinstance(some, range) else some
            colour, opacity, depths = self.render(camera_rays(camera, some), depth)
            if cut_out:
                colour = (colour - self.model.background * (1 - opacity[:, None])) / opacity[:, None].clamp(
                    min=1e-3
                )
            elif self.background:
                colour = colour + (1 - opacity[:, None]) * (
                    torch.tensor(self.background) - self.model.background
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
        """Render some pixels as [len(indices), 3] uint8."""
        return self.part(camera, indices).rgba[:, :3]

    def image(self, camera: Camera) -> np.ndarray:
        """Render a view as [height, width, 3] uint8."""
        return np.ascontiguousarray(self.picture(camera).rgba[..., :3])
