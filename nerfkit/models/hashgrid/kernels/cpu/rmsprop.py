"""RMSprop for the entries that a step touched."""

import numpy as np
import torch
from torch import Tensor

from nerfkit.compute.buffers import aligned
from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import Code, Memory, Value, emitted, fetch_add
from nerfkit.host.process_group import ProcessGroup
from nerfkit.host.threads import on_every_thread, thread_count

from ..optimizers import SparseRmsprop
from ..types import BETA, EPSILON, FEATURES
from .layout import AHEAD, STRIPE_BITS, Lists

_MAX_PARTS = 8


@emitted
def _step_listed(
    code: Code,
    table: Memory,
    moments: Memory,
    entries: Memory,
    sums: Memory,
    count: Value,
    rate: Value,
    factor: Value,
) -> None:
    with code.loop(count) as slot:
        entry, later = entries[slot], entries[slot + AHEAD]
        table.prefetch(later * FEATURES)
        moments.prefetch(later)
        gradient = sums.vector(slot * FEATURES, FEATURES) * factor
        own = (gradient * gradient).sum() * (1 / FEATURES)
        moments[entry] = square = moments[entry] * BETA + own * (1 - BETA)
        move = (gradient * rate).over_root((square + EPSILON**2).broadcast(FEATURES))
        table[entry * FEATURES] = table.vector(entry * FEATURES, FEATURES) - move
        sums[slot * FEATURES] = code.floats([0] * FEATURES)


@stage
def step_entries(table: Array, moments: Array, lists: Lists, count: int, rate: float, factor: float) -> None:
    """Apply what `scatter` listed for a part of a level, and leave its sums at zero."""
    _step_listed(table, moments, lists.entries, lists.sums, count, rate, factor)


@stage
def set_slots(lists: Lists, count: int, is_open: bool) -> None:
    """Make `slots` point at the listed entries, so that more can be added, or leave it all -1 again."""
    for slot in range(count):
        lists.slots[lists.entries[slot]] = slot if is_open else -1


@stage
def _add_rows(lists: Lists, count: int, entries: Array, rows: Array) -> int:
    set_slots(lists, count, True)
    for index in range(len(entries)):
        if lists.slots[entries[index]] < 0:
            lists.slots[entries[index]], lists.entries[count] = count, entries[index]
            count += 1
        for feature in range(FEATURES):
            lists.sums[lists.slots[entries[index]], feature] += rows[index, feature]
    set_slots(lists, count, False)
    return count


@stage
def sum_of_squares(values: Array) -> float:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return float(total)


@stage
def _step_lists(arrays: tuple, listed: tuple, rate: float, factor: float, counter: Array) -> None:
    table, moments, starts = arrays
    entries, sums, counts = listed
    while True:
        index = len(counts) - 1 - fetch_add(counter)  # the largest first
        if index < 0:
            break
        first = starts[index]
        _step_listed(table[first:], moments[first:], entries[index], sums[index], counts[index], rate, factor)


class CpuSparseRmsprop(SparseRmsprop):
    """Keeps the gradient as a list for each part of a level. Lists stay in the cache, and ranks exchange only them."""

    def __init__(self, table: Tensor, hashing: Array, world: ProcessGroup, is_sharded: bool) -> None:
        # A part is one thread's task. Each has to locate every sample again, so they are as few as possible.
        self._parts = world.all_gather_json(min(1 << max(thread_count().bit_length() - 2, 0), _MAX_PARTS))[0]
        self._starts = hashing[:, 4].astype(np.int64).repeat(self._parts)
        self._size = 1 << 32 - int(hashing[:, 3].min())  # of the largest level
        super().__init__(table, world, is_sharded)

    def _allocate_gradient(self) -> None:
        lists = len(self._starts)
        size = max(self._size // self._parts, 1 << STRIPE_BITS)
        self.entries = aligned((lists, size + 2 * AHEAD), np.int32)  # within their level
        self.sums = aligned((lists, size, FEATURES), np.float32)
        self.counts = np.zeros(lists, np.int64)
        self.slots = aligned((thread_count(), self._size), np.int32)  # each thread's own
        self.slots.fill(-1)

    def zero_grad(self) -> None:
        for _, rows in self._lists():
            rows.fill(0)
        self.counts.fill(0)

    def all_reduce(self) -> None:
        ranks = self.world.gather([torch.from_numpy(part) for each in self._lists() for part in each])
        self.zero_grad()
        for index in range(len(self.counts)):
            lists = Lists(self.slots[0], self.entries[index], self.sums[index])
            for theirs in ranks:  # in order, so that every rank gets the same bits
                entries, rows = theirs[2 * index].numpy(), theirs[2 * index + 1].numpy()
                self.counts[index] = _add_rows(lists, self.counts[index], entries, rows)

    def grad_norm(self) -> Tensor:
        return torch.tensor(sum(sum_of_squares(rows.ravel()) for _, rows in self._lists()) ** 0.5)

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        if self.is_sharded:
            self._keep_owned()
        if not is_finite:
            self.zero_grad()
            return
        starts = np.zeros_like(self._starts) if self.is_sharded else self._starts
        arrays = self.values[self.owned].numpy(), self.moments.numpy(), starts
        listed = self.entries, self.sums, self.counts
        arguments = arrays, listed, float(rate), float(factor), np.zeros(1, int)
        on_every_thread(lambda _: _step_lists(*arguments), len(self.slots))
        self.counts.fill(0)

    def all_gather(self) -> None:
        for entries, values in self.world.gather([self._updated, self.values[self._updated]]):
            self.values.index_copy_(0, entries, values)

    def _lists(self) -> list[tuple[Array, Array]]:
        return [(self.entries[index, :n], self.sums[index, :n]) for index, n in enumerate(self.counts)]

    def _keep_owned(self) -> None:
        """Drop the other ranks' entries, and count the rest from the start of this rank's share."""
        for index, (entries, rows) in enumerate(self._lists()):
            places = entries + (self._starts[index] - self.owned.start)
            mine = np.flatnonzero((places >= 0) & (places < len(self.moments)))
            entries[: len(mine)], rows[: len(mine)] = places[mine], rows[mine]
            self.counts[index] = len(mine)
            rows[len(mine) :] = 0
        updated = np.concatenate([entries for entries, _ in self._lists()])
        self._updated = torch.from_numpy(updated).long() + self.owned.start
