"""Models that render ray by ray, and are trained on rays from many pixels.

R  rays
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays, camera_rays
from nerfkit.compute.backend import Backend
from nerfkit.config.settings import Settings
from nerfkit.errors import InputError
from nerfkit.models.base import RenderOptions, Representation
from nerfkit.models.schedule import Schedule, StepPlan
from nerfkit.rays.batch import RayBatch
from nerfkit.rays.camera_range import NEAREST
from nerfkit.rays.occupancy import OccupancyGrid
from nerfkit.rays.output import Sight
from nerfkit.rays.pixels import PixelSampler
from nerfkit.rays.space import Space


class RayModel(Representation):
    """A subclass gives `_render_without_jitter`, and does not override `render` or `render_rays`.

    A user's `Model` is free to use those two names for methods of its own, so nerfkit calls them through this class.
    """

    occupancy: OccupancyGrid | None
    strip_pixels = 1 << 18

    def render(self, camera: Camera, options: RenderOptions) -> Sight:
        pixels = None if options.mask is None else options.mask.flatten().nonzero()[:, 0]
        rays = camera_rays(camera, pixels, self.backend.device)
        sight = RayModel.render_rays(self, rays, options._replace(width=camera.width))
        if pixels is not None:
            sight = self._among_empty_rays(sight, pixels.to(self.backend.device), camera.pixels)
        return Sight(*(part.unflatten(0, (camera.height, camera.width)) for part in sight))

    def render_rays(self, rays: Rays, options: RenderOptions, span: Tensor | None = None) -> Sight:
        """Render [R] rays that start anywhere: between [R, 2] depths, or else in the crop. It is differentiable."""
        if not len(rays.origins):
            return Sight(rays.origins, rays.origins[:, 0], rays.origins[:, 0])
        if span is None and options.crop:
            enter, leave = options.crop.depths(rays)
            span = torch.stack([enter.clamp(min=NEAREST * self.near), leave], dim=1)
            hits = (span[:, 0] < leave).nonzero()[:, 0]
            sight = RayModel.render_rays(self, rays.take(hits), options, span[hits])
            return self._among_empty_rays(sight, hits, len(leave))
        usual = None if self.is_unbounded else options.camera_range
        shifts = usual and usual.shifts(rays.origins, self.near)
        if shifts is None or not shifts.any():
            return self.backend.chunks.retrying(lambda: self._render_without_jitter(rays, options, span))
        shifted = Rays(rays.at(shifts[:, None])[:, 0], rays.directions)
        span = None if span is None else span - shifts[:, None]
        sight = RayModel.render_rays(self, shifted, options._replace(camera_range=None), span)
        return sight._replace(depth=sight.depth + shifts * (sight.depth > 0))

    def _render_without_jitter(self, rays: Rays, options: RenderOptions, span: Tensor | None) -> Sight:
        """Render [R] rays in chunks, without jitter or noise, from near to far or between [R, 2] depths."""
        raise NotImplementedError

    def _among_empty_rays(self, sight: Sight, indices: Tensor, count: int) -> Sight:
        """Return `count` rays, of which those at `indices` see `sight`, and the rest only the background."""
        empty = sight.colour.new_full((count, 3), self.background), *sight.colour.new_zeros(2, count)
        return Sight(*(whole.index_copy(0, indices, part) for whole, part in zip(empty, sight, strict=True)))

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        self.space = Space()
        self.occupancy = None

    def use_backend(self, backend: Backend) -> Backend:
        self.occupancy = self.occupancy and self.occupancy.to(backend.device)
        return super().use_backend(backend)

    def checkpoint_tensors(self) -> dict[str, dict[str, Tensor]]:
        grid = {"occupancy": self.occupancy.state()} if self.occupancy else {}
        return super().checkpoint_tensors() | grid

    def load_checkpoint_tensors(self, groups: Mapping[str, dict[str, Tensor]], assign: bool = False) -> None:
        super().load_checkpoint_tensors(groups, assign)
        self.occupancy = OccupancyGrid.from_state(groups["occupancy"]) if "occupancy" in groups else None

    @property
    def is_unbounded(self) -> bool:
        """Whether its rays have no end."""
        return self.space.is_ndc

    @property
    def sampled_range(self) -> tuple[float, float]:
        """`near` and `far`, along the rays that are sampled."""
        return (0.0, 1.0) if self.space.is_ndc else (self.near, self.far)

    @property
    def skips_empty_space(self) -> bool:
        return self.occupancy is not None


class RaySchedule(Schedule):
    """A schedule whose batches come from a pixel sampler."""

    pixels: PixelSampler

    def set_poses(self, poses: np.ndarray) -> None:
        self.pixels.set_poses(poses)

    def batches(self, plan: StepPlan) -> Iterator[RayBatch]:
        return self.pixels.batches(plan.step, plan.rays, plan.cropped)

    def static_batch(self, batch: RayBatch) -> RayBatch:
        return self.pixels.static_batch(batch)


def flat_inputs(points: Tensor, directions: Tensor, like: Tensor) -> tuple[Tensor, Tensor, torch.Size]:
    """Return [..., 3] points and directions as [N, 3] on the device of `like`, and the shape that they had."""
    points, directions = torch.broadcast_tensors(points.to(like), directions.to(like))
    if points.shape[-1:] != (3,):
        raise InputError(f"points and directions must be [..., 3], not {list(points.shape)}")
    return points.reshape(-1, 3), F.normalize(directions.reshape(-1, 3), dim=1), points.shape[:-1]
