"""The hash model's operations put together, from rays to what they see.

R  rays      S  samples on each      N  samples, packed
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.compute.chunks import ChunkSizes
from nerfkit.compute.work import Work
from nerfkit.rays.compositing import composite, distortion, middle, sample_weights, transmittance
from nerfkit.rays.kernels.types import DIRECTION, JITTER
from nerfkit.rays.output import Sight

from ..renderer import HashRenderer, unjittered
from ..types import MIDDLE, OPACITY, SURFACE_WEIGHT, TIME_TO_LIVE, HashNet, Marching, count_work
from . import network
from .estimator import estimate, roulette_thresholds
from .marching import Marched, depths_at, march, plan, rigid_gradients
from .network import blend, locate

_FIRST_ROUND = 6  # samples of each ray that are evaluated before asking which rays have stopped


class Kept(NamedTuple):
    """The samples of an image that are left after thinning."""

    rays: Tensor  # [N]
    points: Tensor  # [N, 3]
    thickness: Tensor  # [N] optical
    steps: Tensor  # [N]


class TorchHashRenderer(HashRenderer):
    def __init__(self, net: HashNet, work: Work, chunks: ChunkSizes) -> None:
        super().__init__(net, work)
        self._parameters = net
        self._chunks = chunks

    @property
    def max_rays(self) -> int:
        return self._chunks.torch_rays(self.net.table.device)

    def log_density(self, points: Tensor) -> Tensor:
        net = self.net
        count_work(self.work, len(points), 0, net.shape)
        features = (blend(net.table, *locate(net, part)) for part in points.split(self._chunks.samples))
        return torch.cat([network.density(net.weights, each, net.shape)[0] for each in features])

    def see(self, rays: Rays, background: float, with_depth: bool = True, width: int = 1) -> Sight:
        table = unjittered(rays)
        return as_sight(self, table, self.render(table), background, with_depth)

    def render(self, rays: Tensor) -> Tensor:
        """Render rays. Unlike the tuned kernels, this gives the parameters and the rays dense gradients."""
        net = self._parameters
        rendered = []
        for part in rays.split(self.max_rays):
            kept = self.choose(part.detach())
            points = kept.points
            if rays.requires_grad:
                points = plan(part, self.cells, self.marching).at(kept.rays, kept.steps)
            rendered.append(_render_kept(net, points, kept, part))
        return torch.cat(rendered)

    def forward(self, rays: Tensor) -> tuple[Tensor, Any]:
        marching, ttl = self.marching, self.time_to_live
        jitter = rays[:, JITTER : JITTER + 2]
        marched = march(rays, self.cells, marching)
        views = network.encode_view(rays[:, DIRECTION:JITTER])
        thickness, colours = self._evaluate(marched, roulette_thresholds(jitter, marching).amin(dim=1), views)
        places = marched.rays, marched.ranks
        steps = torch.zeros_like(thickness).index_put(places, marched.steps)
        found = estimate(thickness, colours, steps, jitter, marching)
        kept = found.is_kept[places].nonzero()[:, 0]
        owners, ranks, points, _ = (part[kept] for part in marched)
        places = owners, ranks
        cells = (points[found.weights[places] > SURFACE_WEIGHT] * (1 / marching.side)).long()
        ttl[tuple(cells[:, axis].clamp(0, size - 1) for axis, size in enumerate(ttl.shape))] = TIME_TO_LIVE
        return found.rendered, (owners, points, views[owners], found.weights[places], found.jacobian[places])

    def backward(self, saved: Any, upstream: Tensor, for_rays: bool) -> tuple[Tensor, Tensor | None]:
        net = self.net
        owners, points, views, colour_weights, jacobian = saved
        with torch.enable_grad():
            corners, shares = locate(net, points.requires_grad_(for_rays))
            entries, places = corners.unique(return_inverse=True)
            rows, weights = net.table[entries].requires_grad_(), net.weights.clone().requires_grad_()
            logits, geometry = network.density(weights, blend(rows, places, shares), net.shape)
            outputs = logits, network.colour(weights, geometry, views, net.shape)
        given = (jacobian * upstream[owners]).sum(dim=1), colour_weights[:, None] * upstream[owners, :OPACITY]
        inputs = (rows, weights, points) if for_rays else (rows, weights)
        for_rows, for_weights, *for_points = torch.autograd.grad(outputs, inputs, given)
        self.work.backward(len(owners), sum(net.shape.flops))
        if self.trained_levels < net.shape.levels:
            coarse = entries < net.hashing[self.trained_levels, 4]
            entries, for_rows = entries[coarse], for_rows[coarse]
        self.optimizer.gradient.index_add_(0, entries, for_rows)
        self.optimizer.touched[entries] = 1
        if not for_rays:
            return for_weights, None
        low = rows.new_tensor(self.marching.low)
        each = rigid_gradients(points, for_points[0], low, self.marching.radius)
        return for_weights, upstream.new_zeros(len(upstream), 6).index_add_(0, owners, each)

    @torch.no_grad()
    def choose(self, rays: Tensor) -> Kept:
        """March the rays of an image, find their densities, and thin their samples."""
        owners, ranks, points, steps = marched = march(rays, self.cells, self.marching)
        thickness, _ = self._evaluate(marched, torch.full_like(rays[:, 0], self.marching.min_transmittance))
        thinned = thin(thickness, rays[:, JITTER + 1], self.marching)[owners, ranks]
        kept = thinned.nonzero()[:, 0]
        count_work(self.work, 0, len(kept), self.net.shape)
        return Kept(owners[kept], points[kept], thinned[kept], steps[kept])

    def _evaluate(self, marched: Marched, stops: Tensor, views: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return [R, S] optical thicknesses, and given [R, VIEW] encoded directions, [R, S, 3] colours.

        They are found in ever longer rounds, for the rays whose transmittance is still above their [R] `stops`.
        """
        owners, ranks, points, _ = marched
        net = self.net
        thickness = points.new_zeros(len(stops), int(ranks.max()) + 1 if len(ranks) else 1)
        start = 0
        colours = points.new_zeros(*thickness.shape, 0 if views is None else 3)
        while start < thickness.shape[1]:
            end = 2 * start + _FIRST_ROUND
            going = torch.exp(-thickness[:, :start].sum(dim=1)) > stops
            pending = ((ranks >= start) & (ranks < end) & going[owners]).nonzero()[:, 0]
            for turn in pending.split(self._chunks.samples):
                features = blend(net.table, *locate(net, points[turn]))
                places = owners[turn], ranks[turn]
                logits, geometry = network.density(net.weights, features, net.shape)
                thickness[places] = logits.exp() * self.marching.thickness_scale
                if views is not None:
                    colours[places] = network.colour(net.weights, geometry, views[places[0]], net.shape)
                count_work(self.work, len(turn), 0 if views is None else len(turn), net.shape)
            start = end
        return thickness, colours


def as_sight(
    renderer: HashRenderer, rays: Tensor, rendered: Tensor, background: float, with_depth: bool
) -> Sight:
    """Return what [R, RAY_COLUMNS] rays see, from their [R, RENDERED_COLUMNS]."""
    opacity = rendered[:, OPACITY]
    depth = torch.zeros_like(opacity)
    if with_depth:
        hit = (opacity > 0).nonzero()[:, 0]
        depth[hit] = depths_at(rays[hit], renderer.cells, renderer.marching, rendered[hit, MIDDLE])
    return Sight(rendered[:, :OPACITY] + (1 - opacity[:, None]) * background, opacity, depth)


def thin(thickness: Tensor, phases: Tensor, marching: Marching) -> Tensor:
    """Return [R, S] optical thicknesses with most of them set to 0. The [R] `phases` are in [0, 1).

    Samples behind `min_transmittance` are dropped. Faint ones are added up along the ray,
    and whichever completes `min_weight` stands for them all. So an image needs few colours.
    """
    in_front = transmittance(thickness)
    units = in_front * thickness / marching.min_weight
    is_faint = units < 1
    passed = torch.cat([phases[:, None], torch.where(is_faint, units, 0)], dim=1).cumsum(dim=1).floor()
    merged = torch.where(passed.diff(dim=1) > 0, marching.min_weight / in_front, 0)
    is_hidden = in_front <= marching.min_transmittance
    return torch.where(is_hidden, 0, torch.where(is_faint, merged, thickness))


def query_hash_field(net: HashNet, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return [N] logarithms of density and [N, 3] colours, for [N, 3] points measured from the grid's corner."""
    logits, geometry = network.density(net.weights, blend(net.table, *locate(net, points)), net.shape)
    return logits, network.colour(net.weights, geometry, network.encode_view(directions), net.shape)


def _render_kept(net: HashNet, points: Tensor, kept: Kept, rays: Tensor) -> Tensor:
    """Return the [R, RENDERED_COLUMNS] rays, whose kept samples are at these [N, 3] points."""
    logits, colours = query_hash_field(net, points, rays[kept.rays, DIRECTION:JITTER])
    thickness = kept.thickness * (logits - logits.detach()).exp()  # equal to it, and with its gradient
    ranks = torch.arange(len(logits), device=logits.device) - torch.searchsorted(kept.rays, kept.rays)
    shape = len(rays), int(ranks.max()) + 1 if len(ranks) else 1
    places = kept.rays, ranks
    packed = thickness, colours, kept.steps
    return render_columns(*(x.new_zeros(*shape, *x.shape[1:]).index_put(places, x) for x in packed))


def render_columns(thickness: Tensor, colours: Tensor, steps: Tensor) -> Tensor:
    """Composite [R, S] thicknesses, [R, S, 3] colours and [R, S] steps into [R, RENDERED_COLUMNS]."""
    weights = sample_weights(thickness, torch.ones_like(thickness))
    opacity, counts = weights.sum(dim=1), (thickness != 0).sum(dim=1)
    along = (weights * steps).sum(dim=1), distortion(weights, steps), middle(weights, steps)
    return torch.column_stack([composite(weights, colours), opacity, *along, counts, torch.ones_like(counts)])
