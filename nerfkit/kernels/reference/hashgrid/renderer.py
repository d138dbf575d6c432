"""The hash model's operations put together, from rays to what they see.

R  rays      S  samples on each      N  samples, packed
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nerfkit.host.process_group import ProcessGroup
from nerfkit.kernels import hash_types
from nerfkit.kernels.adam import SparseAdam
from nerfkit.kernels.chunks import ChunkSizes
from nerfkit.kernels.hash_renderer import HashRenderer
from nerfkit.kernels.hash_types import FLOPS, LEVELS, SURFACE_WEIGHT, TIME_TO_LIVE, HashNet, count_work
from nerfkit.kernels.pixel_types import DIRECTION, JITTER
from nerfkit.kernels.reference.compositing import composite, distortion, middle, sample_weights, thin
from nerfkit.kernels.reference.hashgrid import network
from nerfkit.kernels.reference.hashgrid.marching import march, plan, rigid_gradients
from nerfkit.kernels.reference.hashgrid.network import blend, locate
from nerfkit.kernels.types import Work

_FIRST_ROUND = 6  # samples of each ray that are evaluated before asking which rays have stopped


class Kept(NamedTuple):
    """The samples that are left after thinning."""

    rays: Tensor  # [N]
    points: Tensor  # [N, 3]
    thickness: Tensor  # [N] optical
    steps: Tensor  # [N]


class TorchHashRenderer(HashRenderer):
    def __init__(self, net: HashNet, work: Work, chunks: ChunkSizes) -> None:
        super().__init__(net, work)
        self._parameters, self._chunks = net, chunks

    @property
    def most_rays(self) -> int:
        return self._chunks.torch_rays(self.net.table.device)

    def table_adam(self, world: ProcessGroup, is_sharded: bool) -> SparseAdam:
        self.adam = SparseAdam(self.net.table, world, is_sharded)
        return self.adam

    def log_density(self, points: Tensor) -> Tensor:
        net, parts = self.net, points.split(self._chunks.samples)
        count_work(self.work, len(points), 0)
        logits = [network.density(net.weights, blend(net.table, *locate(net, part)))[0] for part in parts]
        return torch.cat(logits)

    def render(self, rays: Tensor) -> Tensor:
        """Render rays. Unlike the tuned kernels, this gives the parameters and the rays dense gradients."""
        net, rendered = self._parameters, []
        for part in rays.split(self.most_rays):
            kept = self.choose(part.detach())
            points = kept.points
            if rays.requires_grad:
                points = plan(part, self.cells, self.marching).at(kept.rays, kept.steps)
            rendered.append(_render_kept(net.weights, blend(net.table, *locate(net, points)), kept, part)[0])
        return torch.cat(rendered)

    def forward(self, rays: Tensor) -> tuple[Tensor, Any]:
        kept, ttl = self.choose(rays), self.time_to_live
        with torch.enable_grad():
            corners, shares = locate(self.net, kept.points.requires_grad_())
            entries, places = corners.unique(return_inverse=True)
            rows = self.net.table[entries].requires_grad_()
            weights = self.net.weights.clone().requires_grad_()
            rendered, sample_weights = _render_kept(weights, blend(rows, places, shares), kept, rays)
            saved = rendered[:, : hash_types.GRADIENT_COLUMNS], kept, entries, rows, weights
        cells = (kept.points[sample_weights > SURFACE_WEIGHT] * (1 / self.marching.side)).long()
        ttl[tuple(cells[:, axis].clamp(0, size - 1) for axis, size in enumerate(ttl.shape))] = TIME_TO_LIVE
        return rendered.detach(), saved

    def backward(self, saved: Any, upstream: Tensor, for_rays: bool) -> tuple[Tensor, Tensor | None]:
        rendered, kept, entries, rows, weights = saved
        inputs = (rows, weights, kept.points)[: 2 + for_rays]
        for_rows, for_weights, *for_points = torch.autograd.grad(rendered, inputs, upstream)
        self.work.backward(len(kept.rays), FLOPS)
        if self.trained_levels < LEVELS:
            coarse = entries < self.net.hashing[self.trained_levels, 4]
            entries, for_rows = entries[coarse], for_rows[coarse]
        self.adam.gradient.index_add_(0, entries, for_rows)
        self.adam.touched[entries] = 1
        if not for_rays:
            return for_weights, None
        low = rows.new_tensor(self.marching.low)
        each = rigid_gradients(kept.points, for_points[0], low, self.marching.radius)
        return for_weights, upstream.new_zeros(len(upstream), 6).index_add_(0, kept.rays, each)

    @torch.no_grad()
    def choose(self, rays: Tensor) -> Kept:
        """March, find densities in ever longer rounds for the rays that have not stopped, and thin the samples."""
        marching = self.marching
        owners, ranks, points, steps = march(rays, self.cells, marching)
        thickness = points.new_zeros(len(rays), int(ranks.max()) + 1 if len(ranks) else 1)
        start = 0
        while start < thickness.shape[1]:
            end = 2 * start + _FIRST_ROUND
            going = torch.exp(-thickness[:, :start].sum(dim=1)) > marching.min_transmittance
            turn = ((ranks >= start) & (ranks < end) & going[owners]).nonzero()[:, 0]
            logits = self.log_density(points[turn])
            thickness[owners[turn], ranks[turn]] = logits.exp() * marching.thickness_scale
            start = end
        thinned = thin(thickness, rays[:, JITTER + 1], marching)[owners, ranks]
        kept = thinned.nonzero()[:, 0]
        count_work(self.work, 0, len(kept))
        return Kept(owners[kept], points[kept], thinned[kept], steps[kept])


def query_hash_field(net: HashNet, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return [N] logarithms of density and [N, 3] colours, for [N, 3] points measured from the grid's corner."""
    logits, geometry = network.density(net.weights, blend(net.table, *locate(net, points)))
    return logits, network.colour(net.weights, geometry, network.encode_view(directions))


def _render_kept(weights: Tensor, features: Tensor, kept: Kept, rays: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [R, RENDERED_COLUMNS] rays, and the samples' [N] weights."""
    logits, geometry = network.density(weights, features)
    thickness = kept.thickness * (logits - logits.detach()).exp()  # equal to it, and with its gradient
    colours = network.colour(weights, geometry, network.encode_view(rays[:, DIRECTION:JITTER])[kept.rays])
    ranks = torch.arange(len(logits), device=logits.device) - torch.searchsorted(kept.rays, kept.rays)
    shape, places = (len(rays), int(ranks.max()) + 1 if len(ranks) else 1), (kept.rays, ranks)
    thickness, colours, steps = (
        each.new_zeros(*shape, *each.shape[1:]).index_put(places, each)
        for each in (thickness, colours, kept.steps)
    )
    rendered, seen = render_columns(thickness, colours, steps)
    return rendered, seen[places]


def render_columns(thickness: Tensor, colours: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Composite [R, S] thicknesses, [R, S, 3] colours and [R, S] steps. Returns the columns and the [R, S] weights."""
    weights = sample_weights(thickness, torch.ones_like(thickness))
    opacity, counts = weights.sum(dim=1), (thickness != 0).sum(dim=1)
    along = (weights * steps).sum(dim=1), distortion(weights, steps), middle(weights, steps)
    columns = composite(weights, colours), opacity, *along, counts, torch.ones_like(opacity)
    return torch.column_stack(columns), weights
