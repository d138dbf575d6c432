"""The hierarchical sampling of the NeRF paper, which skips the empty cells of an occupancy grid.

R  rays      S  samples on each
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.compute import random
from nerfkit.compute.backend import Backend
from nerfkit.compute.work import split_evenly
from nerfkit.config.settings import SamplingSettings
from nerfkit.rays import sampling
from nerfkit.rays.batch import RayBatch
from nerfkit.rays.occupancy import OccupancyGrid, OccupancyUpdater
from nerfkit.rays.samples import Composited, RaySamples
from nerfkit.rays.space import Space

SAMPLE_BYTES = 160
"""The sampler's memory for each sample of a ray in flight, evaluated or not."""
SCOUT_EVERY = 16
"""While a grid is being learned, one ray in this many is a scout, which ignores it so that a cell can come back."""
_FAINT = 0.01  # an optical thickness, over one coarse step, that does not count as density
_CPU_TORCH_SAMPLES = 12_288  # plain torch is fastest on a CPU in pieces whose buffers the allocator reuses


class SamplerKernels:
    """The operations of the sampler that a model may replace with kernels. These are plain torch."""

    has_fixed_shapes = False  # True if no shape may depend on the data, so that a CUDA graph can replay it
    skips_misses = False  # True if `occupied` spends no time on what lies outside the grid
    # The most samples of an image that the field works on at once, however many it is given.
    image_block = sys.maxsize

    def __init__(self, max_samples: int) -> None:
        self.max_samples = max_samples  # that the field should be given at once
        self.occupied = sampling.occupied
        self.resample = sampling.importance_depths
        self.uniforms = random.uniforms

    def fine_depths(self, depths: Tensor, weights: Tensor, uniform: Tensor) -> Tensor:
        """Return the coarse depths and those that `resample` adds, in order."""
        return torch.cat([depths, self.resample(depths, weights, uniform)], dim=1).sort().values


def plain_max_samples(device: torch.device) -> int:
    """Return how many samples a field in plain torch should be given at once."""
    return _CPU_TORCH_SAMPLES if device.type == "cpu" else sys.maxsize


class Level(NamedTuple):
    """One pass along the rays: the coarse one, or the fine one."""

    samples: RaySamples
    result: Composited


def _within(depths: Tensor, span: Tensor) -> Tensor:
    return (depths >= span[:, :1]) & (depths <= span[:, 1:])


class RaySampler:
    """Places a batch's samples, between two depths of the space that is sampled, such as NDC."""

    def __init__(
        self, settings: SamplingSettings, space: Space, depths: tuple[float, float], backend: Backend
    ) -> None:
        near, far = depths
        self.space = space.to(backend.device)
        self.settings = settings
        self._backend = backend
        self.step = (far - near) / settings.N_samples
        self.counts = [settings.N_samples]  # the samples on a ray, at each level
        if settings.N_importance:
            self.counts.append(settings.N_samples + settings.N_importance)
        in_disparity = settings.lindisp and near > 0
        self._even_on_host = sampling.even_depths(near, far, settings.N_samples, in_disparity)
        self.even = self._even_on_host.to(backend.device)
        self._probes: dict[float, Tensor] = {}
        self.updater: OccupancyUpdater | None = None  # learns the grid from the densities that training meets

    def chunks(self, batch: RayBatch, grid: OccupancyGrid | None, kernels: SamplerKernels) -> list[range]:
        """Split a batch into parts whose samples fit `--netchunk`, or else are those of one ray."""
        backend = self._backend
        count = len(batch)
        max_samples = min(backend.chunks.samples, kernels.max_samples)
        if backend.budget and kernels.has_fixed_shapes:
            if grid:
                self._probes_in(grid)  # they are copied to the GPU, which a graph may not do
            most = min(backend.chunks.rays, backend.budget.max_rays(max_samples, self.counts))
            return split_evenly(range(count), -(-count // most))
        blocks = split_evenly(range(count), -(-count // backend.chunks.torch_rays(backend.device)))
        if not batch.is_training and kernels.image_block <= max_samples:
            return blocks
        parts = []
        rays = self.space.rays(batch.rays)
        scouts = self._scouts(batch)
        for block in blocks:
            some = slice(block.start, block.stop)
            own_scouts = None if scouts is None else scouts[some]
            coarse = self._coarse(rays.take(some), grid, kernels, own_scouts).sum(dim=1)
            totals = (coarse * len(self.counts) + (coarse > 0) * self.settings.N_importance).cumsum(0).cpu()
            start = 0
            while start < len(block):
                before = int(totals[start - 1]) if start else 0
                end = max(start + 1, int(torch.searchsorted(totals, before + max_samples, right=True)))
                parts.append(block[start:end])
                start = end
        return parts

    def trace(
        self,
        batch: RayBatch,
        grid: OccupancyGrid | None,
        kernels: SamplerKernels,
        render: Callable[[RaySamples, int], Composited],
    ) -> tuple[Tensor | None, list[Level]]:
        """Render each level. Returns the indices of the rays that they hold, or None for all, and the levels."""
        rays = self.space.rays(batch.rays)
        views = self.space.views(rays)
        scouts = self._scouts(batch)
        coarse = self.counts[0]
        kept = self._coarse(rays, grid, kernels, scouts)
        hits = None
        index = batch.index if batch.is_training else None
        if (span := batch.span) is not None:
            kept = kept & _within(self.even, span)
        if grid and not kernels.has_fixed_shapes:  # a ray that meets no occupied cell needs no more work
            if not len(hits := kept.any(dim=1).nonzero()[:, 0]):
                return hits, []
            rays, views, kept = rays.take(hits), views[hits], kept[hits]
            index, scouts, span = (None if each is None else each[hits] for each in (index, scouts, span))
        depths, uniform, noise = self._random_choices(len(kept), index, batch.keys, kernels)
        samples = RaySamples(rays, views, depths, kept, noise[:, :coarse])
        levels = [Level(samples, render(samples, 0))]
        if len(self.counts) == 2:
            depths = kernels.fine_depths(depths, levels[0].result.weights.detach(), uniform)
            has_coarse = kept.any(dim=1, keepdim=True)
            kept = self._occupied(rays, depths[:, None], grid, kernels, scouts) & has_coarse
            kept = kept if span is None else kept & _within(depths, span)
            samples = RaySamples(rays, views, depths, kept, noise[:, coarse:])
            levels.append(Level(samples, render(samples, 1)))
        if self.updater and batch.is_training:
            for samples, result in levels:
                lengths = sampling.interval_lengths(samples.depths, rays.directions.detach())
                thickness = result.density.detach() * lengths.clamp(min=self.step)
                self.updater.renew(rays, samples.depths, thickness > _FAINT)
        return hits, levels

    def _random_choices(
        self, count: int, index: Tensor | None, keys: Tensor | None, kernels: SamplerKernels
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the coarse depths, the uniform numbers that place the fine ones, and both levels' density noise."""
        settings, even = self.settings, self.even
        coarse = self.counts[0]
        depths = even.expand(count, -1)
        noise = even.new_zeros(1, coarse + self.counts[-1]).expand(count, -1)
        uniform = torch.linspace(0, 1, settings.N_importance, device=even.device).expand(count, -1)
        if index is not None and keys is not None:
            if settings.perturb > 0:
                jitter = kernels.uniforms(keys[0], index, self.counts[-1])
                depths = sampling.jittered(even, jitter[:, :coarse])
                uniform = jitter[:, coarse:]
            if settings.raw_noise_std > 0:
                noise = random.normals(keys[1], index, noise.shape[1]) * settings.raw_noise_std
        return depths, uniform, noise

    def _scouts(self, batch: RayBatch) -> Tensor | None:
        if self.updater is None or batch.keys is None:
            return None
        return (batch.index + batch.keys[2]) % SCOUT_EVERY == 0

    def _coarse(
        self, rays: Rays, grid: OccupancyGrid | None, kernels: SamplerKernels, scouts: Tensor | None
    ) -> Tensor:
        """Return [R, S] bool for the coarse samples that are kept, which are those with any of their stratum occupied.

        Otherwise a part thinner than the spacing could not be found, and the coarse network could not widen it to
        guide the fine one.
        """
        count = len(rays.origins)
        if grid is None:
            return self._occupied(rays, self.even.expand(count, 1, -1), None, kernels, None)
        probes = self._probes_in(grid)
        if kernels.has_fixed_shapes or scouts is not None or kernels.skips_misses:
            return self._occupied(rays, probes.expand(count, -1, -1), grid, kernels, scouts)
        near = torch.le(*grid.box_depths(rays)).nonzero()[:, 0]
        kept = self._occupied(rays.take(near), probes.expand(len(near), -1, -1), grid, kernels, None)
        return kept.new_zeros(count, self.counts[0]).index_copy_(0, near, kept)

    def _probes_in(self, grid: OccupancyGrid) -> Tensor:
        if grid.side not in self._probes:
            self._probes[grid.side] = grid.probes(sampling.strata(self._even_on_host)).to(self.even.device)
        return self._probes[grid.side]

    @staticmethod
    def _occupied(
        rays: Rays, probes: Tensor, grid: OccupancyGrid | None, kernels: SamplerKernels, scouts: Tensor | None
    ) -> Tensor:
        if grid is None:
            return probes.new_ones(len(probes), probes.shape[2], dtype=torch.bool)
        kept = kernels.occupied(grid.cells, grid.low, grid.side, rays, probes)
        return kept if scouts is None else kept | scouts[:, None]
