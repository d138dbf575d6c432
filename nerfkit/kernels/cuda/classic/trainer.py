"""The classic model's step on a card.

It is a graph for each part of the batch, between one that copies the weights and two that update them. The networks
run on every row of a buffer, so its capacity is chosen from a few, by what recent steps needed.

R  rays      S  samples on each
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.host.team import Team
from nerfkit.kernels.chain import POSITION, VIEW
from nerfkit.kernels.classic_types import Album, Batch, Course, Grid, Lesson, Moments
from nerfkit.kernels.cuda.adam import Adam, Group, Recipe
from nerfkit.kernels.cuda.classic import compositing, rays, sampling
from nerfkit.kernels.cuda.classic.encoding import encode_into
from nerfkit.kernels.cuda.classic.networks import Networks
from nerfkit.kernels.cuda.replay import Dials, Late, Replayer, Stopwatch, rung
from nerfkit.kernels.cuda.residence import moved_in
from nerfkit.kernels.reference.random import half_bits
from nerfkit.kernels.reference.sampling import jittered
from nerfkit.kernels.room import Room
from nerfkit.kernels.types import FIRST_LOSS_SCALE, Work, stretches

RECIPE = Recipe((0.9, 0.999), 1e-8, 0.0, corrects_bias=True)  # torch's
# Over the most samples a ray of late, which is forgotten at this rate.
_HEADROOM, _FADE = 1.15, 0.998
_GRAIN = 256  # divides every capacity
_RATE, _CLIP, _SHARE = range(3)  # dials. The last is each squared error's share of the loss.
_SQUARES, _COUNTED, _DENSE, _ASKED = range(4)  # each level's sums over all the ranks
_NEED = 2  # in its own figures, after the samples evaluated and the rays dropped


class CardTrainer:
    def __init__(
        self,
        course: Course,
        album: Album | None,
        dtype: torch.dtype,
        room: Room,
        team: Team,
        on_failure: Callable[[str], None],
        loss_scale: float = FIRST_LOSS_SCALE,
    ) -> None:
        """Without `album`, or if it does not fit, every batch must come with its rays."""
        self._course, self._room, self._team, device = course, room, team, course.even.device
        self._networks, self.replayer = Networks(course.networks, dtype), Replayer(device, on_failure)
        self._adam = Adam(RECIPE, loss_scale if dtype == torch.float16 else None, device, team)
        self._whole, self._real = Dials(device, torch.int64, rays.DIALS), Dials(device, torch.float32, 3)
        zeros, values = functools.partial(torch.zeros, device=device), self._networks.values
        self._owned = team.share(len(values)) if course.is_sharded else range(len(values))
        means, squares = (zeros(len(self._owned), 8) for _ in range(2))
        self._group = Group(values, self._networks.gradient, means, squares, self._real[_RATE])
        self._counts = [len(course.even), len(course.even) + course.added][: len(course.networks)]
        self._needs: list[float] = []  # samples a ray, for each level
        levels = len(self._counts)
        self._sums, self._own, self._figures = zeros(levels, 4), zeros(levels, 3), zeros(1 + 7 * levels)
        self._late, self._batch = Late(self._figures), zeros(0, 9)
        self._grid: Grid | None = None
        self._no_grid = Grid(zeros(1, 1, 1, dtype=torch.bool), zeros(3), 1.0, course.even[None])
        self._album: Album | None = album and moved_in(album, device)

    @property
    def draws_rays(self) -> bool:
        return self._album is not None

    def enter(self, grid: Grid) -> None:
        if self._grid is None:
            self._grid = grid._replace(cells=grid.cells.clone(memory_format=torch.contiguous_format))
            self.replayer.clear()
        self._grid.cells.copy_(grid.cells)

    def moments(self) -> Moments:
        count, adam = len(self._group.values), self._adam
        both = (self._team.whole(own, count) if len(own) < count else own for own in self._group[2:4])
        means, squares = map(self._networks.views, both)
        return Moments(means, squares, int(adam.steps), float(adam.scale), int(adam.calm))

    def restore(self, moments: Moments) -> None:
        for own, tensors in zip(self._group[2:4], moments[:2], strict=True):
            own.copy_(Networks.flat(tensors)[self._owned.start : self._owned.stop])
        self._adam.steps.fill_(moments.steps)
        self._adam.calm.fill_(moments.calm)
        if self._networks.products[0].dtype == torch.float16:
            self._adam.scale.fill_(moments.loss_scale)

    def learn(self, batches: Sequence[Batch], step: int, rate: float, clip: float, work: Work) -> Lesson:
        self._whole.set((rays.STEP, step))
        self._real.set((_RATE, rate), (_CLIP, clip), (_SHARE, 1 / (3 * len(batches) * self._course.rays)))
        with Stopwatch(self._figures.device) as watch:
            self._room.retrying(lambda: self._trace_share(batches), self.replayer.clear)
        self._adam.add_ranks([self._group])
        self._team.sum_(self._sums)
        self.replayer.run("update", self._update)
        self._adam.share_out([self._group])

        (taken, *figures), note, is_new = self._late.exchange(self._figures, watch=watch)
        work.card_s += note["watch"].seconds()
        levels = [figures[7 * level :][:7] for level in range(len(self._counts))]
        for (*_, samples, dropped, _), products in zip(levels, self._networks.products, strict=True):
            work.forward(int(samples), products.chain.flops)
            work.backward(int(samples), products.chain.flops)
            work.dropped += int(dropped) * is_new
        needs = [level[-1] for level in levels]
        self._needs = [max(new, _FADE * old) for new, old in zip(needs, self._needs or needs, strict=True)]
        errors = [level[_SQUARES] / (3 * max(1, level[_COUNTED])) for level in levels]
        return Lesson(
            errors, {n: level[_DENSE] > 0 for n, level in enumerate(levels) if level[_ASKED]}, bool(taken)
        )

    def _trace_share(self, batches: Sequence[Batch]) -> None:
        share = self._team.share(self._course.rays)
        each = [
            min(n, max(1.0, _HEADROOM * need))
            for n, need in zip(self._counts, self._needs or self._counts, strict=True)
        ]
        parts = max(
            1, math.ceil(len(share) / max(1, min(self._room.rays, int(self._room.samples / max(each)))))
        )
        size = math.ceil(len(share) / parts)
        # Few rays vary more than the headroom allows for.
        capacities = tuple(
            rung(min(size * n, size * mean + 2 * n), _GRAIN)
            for n, mean in zip(self._counts, each, strict=True)
        )
        if size > len(self._batch):
            self._batch = self._batch.new_ones(size, 9)
            self.replayer.clear()
        self.replayer.run("begin", self._begin)
        for batch in batches:
            numbers = *batch.window, half_bits(batch.window.size)
            self._whole.set(*enumerate(numbers), (rays.JITTER, batch.keys[0]), (rays.NOISE, batch.keys[1]))
            for part in stretches(share, parts):
                self._whole.set((rays.FIRST, part.start), (rays.COUNT, len(part)))
                if batch.table is not None:
                    self._batch[: len(part)] = batch.table[part.start : part.stop]
                self.replayer.run(
                    (size, capacities), functools.partial(self._trace, self._batch[:size], capacities)
                )
        self.replayer.run("collect", self._networks.collect)

    def _begin(self) -> None:
        self._networks.refresh()
        self._sums.zero_()
        self._own.zero_()

    @torch.no_grad()
    def _trace(self, batch: Tensor, capacities: Sequence[int]) -> None:
        course, dials, (count, coarse) = self._course, self._whole.values, (len(batch), self._counts[0])
        if self._album:
            rays.draw(self._album, dials, batch)
        sampled, views = course.warp(Rays(batch[:, :3], batch[:, 3:6]))
        sampled, views = Rays(*(part.contiguous() for part in sampled)), views.contiguous()
        index = torch.arange(count, device=batch.device)
        counted = index < self._whole[rays.COUNT]
        wishes = torch.full_like(index, int(sampling.IF_HELD if self._grid else sampling.ALWAYS))
        if course.scout_every:
            wishes += (index + self._whole[rays.FIRST] + self._whole[rays.STEP]) % course.scout_every == 0

        depths, uniform = course.even.expand(count, -1), course.steady.expand(count, -1)
        if course.perturbs:
            drawn = rays.random_numbers(dials, batch.new_empty(count, coarse + course.added), is_normal=False)
            depths, uniform = jittered(course.even, drawn[:, :coarse]), drawn[:, coarse:]
        noise = batch.new_zeros(count, 2 * coarse + course.added)
        if course.noise:
            noise = rays.random_numbers(dials, noise, is_normal=True) * course.noise

        grid = self._grid or self._no_grid
        probes, depths = grid.probes.expand(count, -1, -1), depths.contiguous()
        for level, capacity in enumerate(capacities):
            kept, counts = sampling.select(sampled, probes, grid, (wishes * counted).byte())
            ends = counts.cumsum(0, dtype=torch.int32)
            fits = (ends <= capacity) | (counts == 0)
            packed = sampling.pack(sampled, views, depths, kept, ends, course.frame, capacity)
            own_noise = noise[:, level * coarse :][:, : depths.shape[1]].contiguous()
            counted = counted & fits
            weights, density = self._descend(level, packed, sampled, depths, own_noise, batch[:, 6:], counted)
            self._own[level, :_NEED] += torch.stack([counts * fits, ~fits]).sum(dim=1)
            self._own[level, _NEED:].clamp_(min=ends[-1] / self._whole[rays.COUNT])
            if course.observe:
                course.observe(sampled, depths, density)
            if level + 1 < len(capacities):
                depths = torch.cat([depths, sampling.resample(depths, weights, uniform)], dim=1).sort().values
                probes, wishes = depths[:, None], wishes * (counts > 0)

    def _descend(
        self,
        level: int,
        packed: sampling.Packed,
        sampled: Rays,
        depths: Tensor,
        noise: Tensor,
        truth: Tensor,
        counted: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """One network, forward and backward. Returns its [R, S] weights and densities."""
        course, products = self._course, self._networks.products[level]
        chain, coordinates = products.chain, course.networks[level].coordinates
        block = products.store(
            depths.new_empty(len(packed.points) * products.row_length, dtype=products.dtype)
        )
        encode_into(block.sides[POSITION], packed.points[:, :coordinates], chain.position_octaves)
        encode_into(block.sides[VIEW], packed.views, chain.view_octaves, offset=1)
        outputs = products.forward(block), block.outputs[-1]
        shot = compositing.Shot(
            packed.rows, depths, sampled.directions, noise, *outputs, course.scale, course.background
        )
        shown, weights, density = compositing.forward(shot)

        miss = torch.where(counted[:, None], shown - truth, 0)
        upstream = compositing.backward(shot, miss * (2 * self._real[_SHARE] * self._adam.scale))
        products.backward(block, upstream, self._networks.sums[level])
        self._sums[level] += torch.stack(
            [miss.square().sum(), counted.sum(), density.any(), (packed.rows >= 0).any()]
        )
        return weights, density

    def _update(self) -> None:
        taken = self._adam.step([self._group], self._real[_CLIP], self._sums[:, _SQUARES].sum())
        torch.cat([taken.float(), torch.cat([self._sums, self._own], dim=1).flatten()], out=self._figures)
