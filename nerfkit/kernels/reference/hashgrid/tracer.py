"""The operations put together: rays to colours, and a training step.

R  rays      S  samples on each      N  samples, packed
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.kernels.hash_types import (
    LEASE,
    LEVELS,
    SURFACE_WEIGHT,
    Draw,
    HashNet,
    Ledger,
    Marching,
    Outcome,
    Rates,
    Shots,
    Source,
    count_work,
)
from nerfkit.kernels.reference.hashgrid import adam, network
from nerfkit.kernels.reference.hashgrid.compositing import composite, spread, thin
from nerfkit.kernels.reference.hashgrid.encoding import blend, locate
from nerfkit.kernels.reference.hashgrid.marching import forces, march
from nerfkit.kernels.reference.hashgrid.rays import draw_rays, record_errors
from nerfkit.kernels.types import Work

_FIRST_ROUND = 6  # samples of each ray that are evaluated before asking which rays have stopped


class Kept(NamedTuple):
    """The samples that count."""

    rays: Tensor  # [N]
    points: Tensor  # [N, 3]
    thickness: Tensor  # [N]
    steps: Tensor  # [N]


class TorchTracer:
    def __init__(self, net: HashNet, rays_in_flight: int, samples_in_flight: int) -> None:
        self._net = net._replace(table=net.table.detach(), weights=net.weights.detach())
        self._rays_in_flight, self._samples_in_flight = rays_in_flight, samples_in_flight

    def enter(self, cells: Tensor, marching: Marching) -> None:
        self._cells, self._marching = cells, marching

    def logits(self, points: Tensor, work: Work) -> Tensor:
        net, parts = self._net, points.split(self._samples_in_flight)
        count_work(work, len(points), 0)
        return torch.cat(
            [network.density(net.weights, blend(net.table, *locate(net, part)))[0] for part in parts]
        )

    def render(self, rays: Rays, background: float, work: Work) -> Tensor:
        net, colours = self._net, [rays.origins[:0]]
        halves, behind = torch.full_like(rays.origins[:, :2], 0.5), torch.full_like(rays.origins, background)
        for shots in self._chunks(Shots(rays.origins, rays.directions, halves, behind)):
            kept = self.choose(shots, work)
            colours.append(shade(net.weights, blend(net.table, *locate(net, kept.points)), kept, shots)[0])
            count_work(work, 0, len(kept.rays))
        return torch.cat(colours)

    def learn(self, source: Source, ledger: Ledger, draw: Draw, rates: Rates, work: Work) -> Outcome:
        net, deck, device = self._net, source.deck, self._cells.device
        shots, targets = draw_rays(source, draw)
        shots = Shots(*(part.to(device) for part in shots))
        chunks = [self.choose(chunk, work) for chunk in self._chunks(shots)]
        chunks = [kept._replace(rays=kept.rays + n * self._rays_in_flight) for n, kept in enumerate(chunks)]
        kept = Kept(*map(torch.cat, zip(*chunks, strict=True)))

        points = kept.points.detach().requires_grad_(len(ledger.forces) > 0)
        corners, shares = locate(net, points)
        entries, places = corners.unique(return_inverse=True)
        rows, weights = net.table[entries].requires_grad_(), net.weights.clone().requires_grad_()
        colours, seen, spreads = shade(weights, blend(rows, places, shares), kept, shots)
        errors = (colours - targets.colours.to(device)).square().mean(dim=1) * targets.counted.to(device)
        loss = ((errors + draw.tighten * spreads) * deck.weights[targets.tiles].to(device)).mean()
        for_rows, for_weights, *for_points = torch.autograd.grad(
            loss, (rows, weights, points)[: 2 + points.requires_grad]
        )
        if for_points:
            images = source.pictures.tiles[targets.tiles, 0][kept.rays.cpu()]
            ledger.forces.index_add_(
                0, images, forces(kept.points, for_points[0], self._marching).cpu().double()
            )
        if rates.levels < LEVELS:
            coarse = entries < net.hashing[rates.levels, 4]
            entries, for_rows = entries[coarse], for_rows[coarse]
        count_work(work, 0, len(kept.rays), backward=True)

        adam.step_entries(net.table, ledger.table, entries, for_rows, rates.table)
        adam.step(net.weights, ledger.weights[0], ledger.weights[1], for_weights, rates.weights)
        cells = (kept.points[seen > SURFACE_WEIGHT] * (1 / self._marching.side)).long()
        ledger.life[
            tuple(cells[:, axis].clamp(0, size - 1) for axis, size in enumerate(ledger.life.shape))
        ] = LEASE
        return Outcome(record_errors(deck, targets.tiles, errors.detach().cpu()), len(kept.rays))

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

    def _chunks(self, shots: Shots) -> Iterator[Shots]:
        for start in range(0, len(shots.origins), self._rays_in_flight):
            yield Shots(*(part[start : start + self._rays_in_flight] for part in shots))


def shade(weights: Tensor, features: Tensor, kept: Kept, shots: Shots) -> tuple[Tensor, Tensor, Tensor]:
    """The rays' [R, 3] colours, the samples' [N] weights, which get no gradient, and the rays' [R] spreads."""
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
    return shown, seen.detach()[places], spread(seen, logits.new_zeros(shape).index_put(places, kept.steps))
