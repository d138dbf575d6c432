"""RMSprop for the entries that a step touched.

The table's gradient is kept as that for the samples' features, which is much smaller, and is what ranks exchange. Only
the update scatters it, to a list of entries for one part of a level at a time, which stays in the cache.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nerfkit.compute.buffers import aligned
from nerfkit.compute.jit import Array, stage
from nerfkit.compute.structs import by_pointer
from nerfkit.compute.vectors import NATIVE, Code, Packet, Value, Variable, emitted, fetch_add
from nerfkit.host.process_group import ProcessGroup
from nerfkit.host.threads import on_every_thread, thread_count

from ..optimizers import SparseRmsprop
from ..types import BETA, CORNERS, EPSILON, FEATURES, LEVELS, HashNet
from .encoding import tetrahedron
from .layout import BLOCK, SampleGradients

_MAX_PARTS = 8
_AHEAD = 24  # entries are prefetched this far ahead
# A level is divided in stripes of 2^this entries, so that no two threads write to one cache line.
_STRIPE_BITS = 4


class Table(NamedTuple):
    net: HashNet
    moments: Array  # of the entries that this rank updates
    first: int  # of those entries
    parts: int  # of each level, a power of two


class Lists(NamedTuple):
    """A thread's list of the entries that a step touched in a part of a level."""

    slots: Array  # [entries of a level] each one's place in the list, or -1
    entries: Array  # within their level
    sums: Array  # [entries, FEATURES] their gradients, and 0 beyond
    corners: Array  # [CORNERS, BLOCK] the entries of a block of samples
    shares: Array  # their weights
    picked: Array  # the places of those that are in the part


@emitted
def _scatter(code: Code, table: Any, gradients: Any, level: Value, part: Value, lists: Any) -> Value:
    """List the entries of a part of a level with their gradients, and return their count."""
    capacity = gradients.points.shape[1]
    corners, shares, picked = lists.corners, lists.shares, lists.picked
    slots, entries, sums = lists.slots, lists.entries, lists.sums
    filled = Variable(level * 0)
    with code.loop(gradients.counts.shape[0]) as run, code.loop(gradients.counts[run], BLOCK) as done:
        first, count = gradients.starts[run] + done, (gradients.counts[run] - done).at_most(BLOCK)
        hits = Variable(level * 0)
        with code.loop(count, NATIVE) as offset:
            points = Packet(gradients.points + (first + offset), capacity).rows(0)
            found, weights, _ = tetrahedron(table.net, level, points)
            Packet(corners + offset, BLOCK).set_rows(0, found)
            Packet(shares + offset, BLOCK).set_rows(0, weights)
            for corner, entry in enumerate(found):
                is_own = ((entry >> _STRIPE_BITS) - part & table.parts - 1) < 1
                order, added = code.compaction(is_own & (code.lanes() + offset < count))
                picked[hits.get()] = order + (offset + corner * BLOCK)
                hits.set(hits.get() + added)
        with code.loop(hits.get()) as index:
            slots.prefetch(corners[picked[index]])
        upstream = gradients.features + (level * capacity + first) * FEATURES
        with code.loop(hits.get()) as index:  # without a branch, which could not be predicted
            place, end = picked[index], filled.get()
            entry = corners[place]
            known = slots[entry]
            corners[place] = slots[entry] = slot = (known < 0).choose(end, known)
            entries[end] = entry
            filled.set(end + (known >> 63))
            sums.prefetch(slot * FEATURES)
        with code.loop(hits.get()) as index:
            place = picked[index]
            gradient = upstream.vector((place & BLOCK - 1) * FEATURES, FEATURES)
            total = sums + corners[place] * FEATURES
            total[0] = total.vector(0, FEATURES) + gradient * shares[place]
    return filled.get()


@emitted
def _step_listed(
    code: Code, table: Any, level: Value, lists: Any, count: Value, rate: Value, factor: Value
) -> None:
    """Update the listed entries that are this rank's, and empty the list."""
    start = table.net.hashing[level * 5 + 4]
    values, moments = table.net.table + start * FEATURES, table.moments + (start - table.first)
    entries, sums = lists.entries, lists.sums
    with code.loop(count) as slot:
        entry, later = entries[slot], entries[slot + _AHEAD]
        values.prefetch(later * FEATURES)
        moments.prefetch(later)
        place = entry + start - table.first
        with code.when((place > -1) & (place < table.moments.shape[0])):
            gradient = sums.vector(slot * FEATURES, FEATURES) * factor
            own = (gradient * gradient).sum() * (1 / FEATURES)
            moments[entry] = square = moments[entry] * BETA + own * (1 - BETA)
            move = (gradient * rate).over_root((square + EPSILON**2).broadcast(FEATURES))
            values[entry * FEATURES] = values.vector(entry * FEATURES, FEATURES) - move
        sums[slot * FEATURES] = code.floats([0] * FEATURES)
        lists.slots[entry] = slot * 0 - 1


@stage
def step_part(
    table: Table, gradients: SampleGradients, index: int, lists: Lists, rate: float, factor: float
) -> int:
    """Update a part of a level, which `index` counts through the table. Returns the count of `lists.entries`."""
    level = index // table.parts
    count = _scatter(table, gradients, level, index % table.parts, lists)
    _step_listed(table, level, lists, count, rate, factor)
    return count


@stage
def _step_parts(
    table: Table,
    gradients: SampleGradients,
    levels: int,
    lists: Lists,
    rate: float,
    factor: float,
    counter: Array,
) -> None:
    while True:
        index = levels * table.parts - 1 - fetch_add(counter)  # the largest first
        if index < 0:
            return
        step_part(table, gradients, index, lists, rate, factor)


@stage
def _sum_of_squares(table: Table, gradients: SampleGradients, index: int, lists: Lists) -> float:
    total = 0.0
    for slot in range(_scatter(table, gradients, index // table.parts, index % table.parts, lists)):
        lists.slots[lists.entries[slot]] = -1
        for feature in range(FEATURES):
            total += lists.sums[slot, feature] * lists.sums[slot, feature]
            lists.sums[slot, feature] = 0
    return total


def _runs(gradients: SampleGradients) -> list[tuple[Array, Array]]:
    """Return views of each run's [3, N] points and [LEVELS, N, FEATURES] gradients."""
    ends = gradients.starts + gradients.counts
    runs = map(slice, gradients.starts.tolist(), ends.tolist())
    return [(gradients.points[:, run], gradients.features[:, run]) for run in runs]


def _joined(runs: list[tuple[Array, Array]]) -> SampleGradients:
    padding = np.zeros((3, NATIVE), np.float32), np.zeros((LEVELS, NATIVE, FEATURES), np.float32)
    points, features = (np.concatenate(parts, axis=1) for parts in zip(*runs, padding, strict=True))
    return by_pointer(
        SampleGradients(points, features, np.zeros(1, np.int64), np.array([points.shape[1] - NATIVE]))
    )


class CpuSparseRmsprop(SparseRmsprop):
    _pending: SampleGradients

    def __init__(self, net: HashNet, world: ProcessGroup, is_sharded: bool) -> None:
        self._size = 1 << 32 - int(net.hashing[:, 3].min())  # of the largest level
        # A part is one thread's task. Each has to locate every sample again, so they are as few as possible.
        self._parts = min(1 << max(thread_count().bit_length() - 2, 0), _MAX_PARTS)
        super().__init__(net.table, world, is_sharded)
        self.table = by_pointer(Table(net, self.moments.numpy(), self.owned.start, self._parts))
        self.trained_levels = LEVELS
        self._nothing = _joined([])
        self.zero_grad()

    def _allocate_gradient(self) -> None:
        size = max(self._size // self._parts, 1 << _STRIPE_BITS)
        self.lists = []
        for _ in range(thread_count()):
            corners, picked = aligned((2, CORNERS + 1, BLOCK), np.int32)
            slots, entries = aligned((self._size,), np.int32), aligned((size + 2 * _AHEAD,), np.int32)
            slots.fill(-1)
            sums, shares = aligned((size, FEATURES), np.float32), aligned((CORNERS, BLOCK), np.float32)
            self.lists.append(by_pointer(Lists(slots, entries, sums, corners, shares, picked)))

    def add(self, gradients: SampleGradients) -> None:
        """Add to the gradient. The caller's memory may be read until the step, or until `release`."""
        self._is_borrowed = self._pending is self._nothing
        self._pending = (
            gradients if self._is_borrowed else _joined([*_runs(self._pending), *_runs(gradients)])
        )

    def release(self) -> None:
        """Copy what `add` was given, so that its memory can be used again."""
        if self._is_borrowed:
            self._pending, self._is_borrowed = _joined(_runs(self._pending)), False

    def zero_grad(self) -> None:
        self._pending, self._is_borrowed = self._nothing, False

    def all_reduce(self) -> None:
        points, features = (
            np.concatenate(parts, axis=1) for parts in zip(*_runs(self._pending), strict=True)
        )
        messages = self.world.exchange(torch.from_numpy(np.concatenate([points.ravel(), features.ravel()])))
        runs = []
        for message in (each.numpy() for each in messages):  # in order, so that every rank gets the same bits
            count = len(message) // (3 + LEVELS * FEATURES)
            runs.append(
                (
                    message[: 3 * count].reshape(3, count),
                    message[3 * count :].reshape(LEVELS, count, FEATURES),
                )
            )
        self._pending, self._is_borrowed = _joined(runs), False

    def checksum(self) -> Tensor:
        """The first layer's gradient has every feature's as a factor, so the networks' checksum covers this one."""
        return torch.zeros(())

    def grad_norm(self) -> Tensor:
        parts, threads = range(self.trained_levels * self._parts), len(self.lists)

        def share(thread: int) -> list[float]:
            return [
                _sum_of_squares(self.table, self._pending, n, self.lists[thread])
                for n in parts[thread::threads]
            ]

        return torch.tensor(math.fsum(itertools.chain(*on_every_thread(share, threads))) ** 0.5)

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        table, gradients = self.table, self._pending if is_finite else self._nothing
        numbers = float(rate), float(factor)
        self.zero_grad()
        if self.is_sharded:
            lists, touched = self.lists[0], []
            for index in range(self.trained_levels * self._parts):
                count = step_part(table, gradients, index, lists, *numbers)
                touched.append(lists.entries[:count] + table.net.hashing[index // self._parts, 4])
            entries = torch.from_numpy(np.concatenate(touched)).long()
            self._updated = entries[(entries >= self.owned.start) & (entries < self.owned.stop)]
            return
        levels, counter = self.trained_levels, np.zeros(1, np.int64)
        on_every_thread(
            lambda thread: _step_parts(table, gradients, levels, self.lists[thread], *numbers, counter),
            len(self.lists),
        )

    def all_gather(self) -> None:
        for entries, values in self.world.gather([self._updated, self.values[self._updated]]):
            self.values.index_copy_(0, entries, values)
