"""The operations put together: rays to colours, and a training step.

R  rays      S  samples on each      N  samples, packed
"""

import math
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.host.team import Team
from nerfkit.kernels.hash_types import (
    LEASE,
    LEVELS,
    SURFACE_WEIGHT,
    Draw,
    HashNet,
    Ledger,
    Marching,
    Shots,
    Source,
    count_work,
)
from nerfkit.kernels.reference.compositing import middle
from nerfkit.kernels.reference.hashgrid import network
from nerfkit.kernels.reference.hashgrid.compositing import composite, spread, thin
from nerfkit.kernels.reference.hashgrid.descent import Descent, Gradient
from nerfkit.kernels.reference.hashgrid.encoding import blend, locate
from nerfkit.kernels.reference.hashgrid.marching import forces, march, plan
from nerfkit.kernels.reference.hashgrid.rays import draw_rays, steady_shots
from nerfkit.kernels.room import Room
from nerfkit.kernels.types import Work, stretches

_FIRST_ROUND = 6  # samples of each ray that are evaluated before asking which rays have stopped


class Kept(NamedTuple):
    """The samples that count."""

    rays: Tensor  # [N]
    points: Tensor  # [N, 3]
    thickness: Tensor  # [N]
    steps: Tensor  # [N]


class TorchTracer(Descent):
    def __init__(
        self, net: HashNet, room: Room, team: Team | None = None, most_rays: int = sys.maxsize
    ) -> None:
        super().__init__(net, team or Team())
        self._live, self._room, self._most_rays = net, room, most_rays

    @property
    def _rays_in_flight(self) -> int:
        return min(self._room.rays, self._most_rays)

    def enter(self, cells: Tensor, marching: Marching) -> None:
        self._cells, self._marching = cells, marching

    def logits(self, points: Tensor, work: Work) -> Tensor:
        net, parts = self._net, points.split(self._room.samples)
        count_work(work, len(points), 0)
        return torch.cat(
            [network.density(net.weights, blend(net.table, *locate(net, part)))[0] for part in parts]
        )

    def render(self, rays: Rays, background: float, work: Work) -> Tensor:
        """Differentiable in the network and the rays."""
        net, seen = self._live, [rays.origins.new_zeros(0, 5)]
        for start in range(0, len(rays.origins), self._rays_in_flight):
            shots = steady_shots(rays.take(slice(start, start + self._rays_in_flight)), background)
            with torch.no_grad():
                kept = self.choose(shots, work)
            points = kept.points
            if any(part.requires_grad for part in rays):
                points = plan(shots, self._cells, self._marching).at(kept.rays, kept.steps)
            shown = shade(net.weights, blend(net.table, *locate(net, points)), kept, shots)
            count_work(work, 0, len(kept.rays))
            opacity, step = shown.weights.sum(dim=1), middle(shown.weights, shown.steps)
            seen.append(torch.column_stack([shown.colours, opacity, step]))
        return torch.cat(seen)

    def _gradients(
        self, source: Source, ledger: Ledger, draw: Draw, rays: range, levels: int, work: Work
    ) -> list[Gradient]:
        def attempt() -> tuple[list[Gradient], Tensor]:
            trial = ledger._replace(forces=ledger.forces.clone())
            parts = stretches(rays, max(draw.parts, math.ceil(len(rays) / self._rays_in_flight))) or [rays]
            return [self._gradient(source, trial, draw, part, levels, work) for part in parts], trial.forces

        gradients, pushed = self._room.retrying(attempt)
        ledger.forces.copy_(pushed)
        return gradients

    def _gradient(
        self, source: Source, ledger: Ledger, draw: Draw, rays: range, levels: int, work: Work
    ) -> Gradient:
        net, deck, device = self._net, source.deck, self._cells.device
        shots, targets = draw_rays(source, draw, rays)
        shots = Shots(*(part.to(device) for part in shots))
        kept = self.choose(shots, work)

        points = kept.points.detach().requires_grad_(len(ledger.forces) > 0)
        corners, shares = locate(net, points)
        entries, places = corners.unique(return_inverse=True)
        rows, weights = net.table[entries].requires_grad_(), net.weights.clone().requires_grad_()
        shown = shade(weights, blend(rows, places, shares), kept, shots)
        errors = (shown.colours - targets.colours.to(device)).square().mean(dim=1) * targets.counted.to(
            device
        )
        losses = errors + draw.tighten * spread(shown.weights, shown.steps)
        for_rows, for_weights, *for_points = torch.autograd.grad(
            (losses * deck.weights[targets.tiles].to(device)).sum() / draw.rays,
            (rows, weights, points)[: 2 + points.requires_grad],
        )
        if for_points:
            images = source.pictures.tiles[targets.tiles, 0][kept.rays.cpu()]
            each = forces(
                kept.points, for_points[0], points.new_tensor(self._marching.low), self._marching.radius
            )
            ledger.forces.index_add_(0, images, each.cpu().double())
        if levels < LEVELS:
            coarse = entries < net.hashing[levels, 4]
            entries, for_rows = entries[coarse], for_rows[coarse]
        count_work(work, 0, len(kept.rays), backward=True)

        cells = (kept.points[shown.weights[shown.places] > SURFACE_WEIGHT] * (1 / self._marching.side)).long()
        ledger.life[
            tuple(cells[:, axis].clamp(0, size - 1) for axis, size in enumerate(ledger.life.shape))
        ] = LEASE
        count = torch.tensor([len(kept.rays)])
        return Gradient(entries, for_rows, for_weights, targets.tiles, errors.detach().cpu(), count)

    def choose(self, shots: Shots, work: Work) -> Kept:
        """March, and find densities in ever longer rounds, for the rays that still have light."""
        marching = self._marching
        rays, ranks, points, steps = march(shots, self._cells, marching)
        thickness = points.new_zeros(len(shots.origins), int(ranks.max()) + 1 if len(ranks) else 1)
        start = 0
        while start < thickness.shape[1]:
            end = 2 * start + _FIRST_ROUND
            lit = torch.exp(-thickness[:, :start].sum(dim=1)) > marching.least_light
            turn = ((ranks >= start) & (ranks < end) & lit[rays]).nonzero()[:, 0]
            thickness[rays[turn], ranks[turn]] = self.logits(points[turn], work).exp() * marching.fog
            start = end
        thinned = thin(thickness, shots.dice[:, 1], marching)[rays, ranks]
        counted = thinned.nonzero()[:, 0]
        return Kept(rays[counted], points[counted], thinned[counted], steps[counted])


class Shown(NamedTuple):
    colours: Tensor  # [R, 3]
    weights: Tensor  # [R, S]
    steps: Tensor  # [R, S]
    places: tuple[Tensor, Tensor]  # [N] each sample's ray and rank


def shade(weights: Tensor, features: Tensor, kept: Kept, shots: Shots) -> Shown:
    logits, geometry = network.density(weights, features)
    thickness = kept.thickness * (logits - logits.detach()).exp()  # equal to it, and with its gradient
    colours = network.colour(weights, geometry, network.encode_view(shots.directions)[kept.rays])
    ranks = torch.arange(len(logits), device=logits.device) - torch.searchsorted(kept.rays, kept.rays)
    shape, places = (len(shots.origins), int(ranks.max()) + 1 if len(ranks) else 1), (kept.rays, ranks)
    shown, seen = composite(
        logits.new_zeros(shape).index_put(places, thickness),
        logits.new_zeros(*shape, 3).index_put(places, colours),
        shots.backgrounds,
    )
    return Shown(shown, seen, logits.new_zeros(shape).index_put(places, kept.steps), places)
