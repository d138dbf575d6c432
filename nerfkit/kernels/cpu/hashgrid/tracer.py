"""Running the kernels on every thread, in memory that lasts from step to step."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.host.team import Team
from nerfkit.host.threads import on_every_thread, thread_count
from nerfkit.kernels.buffers import aligned
from nerfkit.kernels.cpu.hashgrid import adam, layout, learning, network, tracing
from nerfkit.kernels.cpu.hashgrid.encoding import scatter
from nerfkit.kernels.cpu.hashgrid.marching import pack_grids
from nerfkit.kernels.hash_types import (
    WEIGHTS,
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
from nerfkit.kernels.reference.hashgrid.descent import Descent, Gradient
from nerfkit.kernels.types import Work

T = TypeVar("T")

_FIRST_ROWS = 16 * layout.BLOCK  # they double whenever samples do not fit, and the work is done again
_TRAIL_PER_ROW = 32
# Of each thread's tasks. They shrink so that the threads finish together. Each task has a gradient of the
# networks to be added up, so many threads get fewer.
_TASK_SIZES, _FEWER_SIZES, _MANY_THREADS = (8, 4, 2, 1), (3, 1), 8
_NAP_S = 1e-4


class CpuTracer(Descent):
    def __init__(self, net: HashNet, team: Team | None = None) -> None:
        super().__init__(net, team or Team())
        self._arrays, self._threads = as_arrays(net), thread_count()
        self._scratch = [layout.new_scratch(_FIRST_ROWS) for _ in range(self._threads)]
        self._lists: list[layout.Lists] = []
        self._job: learning.Job | None = None
        self._job_for: tuple[object, ...] = ()

    def enter(self, cells: Tensor, marching: Marching) -> None:
        self._grids, self._marching = pack_grids(cells.contiguous().numpy(), marching), marching
        self._job_for = ()

    def logits(self, points: Tensor, work: Work) -> Tensor:
        where, out = _floats(points), np.empty(len(points), np.float32)
        self._run(lambda scratch, tickets: tracing.find_logits(self._arrays, where, out, scratch, tickets))
        count_work(work, len(points), 0)
        return torch.from_numpy(out)

    def render(self, rays: Rays, background: float, work: Work) -> Tensor:
        count = len(rays.origins)
        dice, behind = np.full((count, 2), 0.5, np.float32), np.full((count, 3), background, np.float32)
        shots = Shots(_floats(rays.origins), _floats(rays.directions), dice, behind)
        out = np.empty((count, 5), np.float32)
        arguments = self._arrays, self._grids, self._marching, shots, out
        while min(counts := self._run(lambda *own: tracing.render(*arguments, *own)))[0] < 0:
            self._grow()
        kept, evaluated = map(sum, zip(*counts, strict=True))
        count_work(work, evaluated, kept)
        return torch.from_numpy(out)

    def learn(self, source: Source, ledger: Ledger, draw: Draw, rates: Rates, work: Work) -> Outcome:
        """In one call on each thread, unless the whole gradient is needed before any of it is applied."""
        if self._team.size > 1 or rates.clip < math.inf:
            return super().learn(source, ledger, draw, rates, work)
        job = self._trace(source, ledger, draw, range(draw.rays), rates, work)
        kept, _, failed = job.trail.counts[:, :3].sum(axis=0).tolist()
        return Outcome(math.nan if failed else float(job.errors[draw.rays]), kept, draw.rays)

    def _trace(
        self, source: Source, ledger: Ledger, draw: Draw, rays: range, rates: Rates | None, work: Work
    ) -> learning.Job:
        """Without `rates`, the gradients are left in the job's trail."""
        job = self._current_job(source, ledger, draw.rays)
        step = job, draw, rates or Rates(0.0, 0.0), rates is not None

        def share(thread: int) -> None:
            while not learning.learn(*step, self._scratch[thread], self._lists[thread]):
                time.sleep(_NAP_S)  # gives this core to whichever thread was kept from one

        job.counters.fill(0)
        job.span[:] = rays.start, len(rays)
        on_every_thread(share, self._threads)
        kept, evaluated = job.trail.counts[:, :2].T.tolist()
        if min(kept) < 0:
            self._grow()
            return self._trace(source, ledger, draw, rays, rates, work)
        count_work(work, sum(evaluated), sum(kept), backward=True)
        return job

    def _gradients(
        self, source: Source, ledger: Ledger, draw: Draw, rays: range, levels: int, work: Work
    ) -> list[Gradient]:
        if self._job:
            self._job.transposed[:] = self._arrays.weights[network.TRANSPOSING]
        job = self._trace(source, ledger, draw, rays, None, work)
        levels = min(levels, len(self._arrays.scales))

        def listed(thread: int) -> list[tuple[np.ndarray, np.ndarray]]:
            lists, found = self._lists[thread], []
            for level in range(thread, levels, self._threads):
                count = scatter(self._arrays, level, job.trail, self._scratch[thread], lists)
                entries, sums = lists.entries[:count].astype(np.int64), lists.sums[:count].copy()
                lists.slots[entries], lists.sums[:count] = -1, 0
                found.append((entries + self._arrays.hashing[level, 4], sums))
            return found

        found = [pair for pairs in on_every_thread(listed, self._threads) for pair in pairs]
        mine = slice(rays.start, rays.stop)
        arrays = (
            *map(np.concatenate, zip(*found, strict=True)),
            job.trail.network.sum(axis=0)[network.SUM_OF],
            job.targets.tiles[mine],
            job.errors[mine],
            job.trail.counts[:, :1].sum(axis=0),
        )
        return [Gradient(*map(torch.from_numpy, arrays))]

    def _step_entries(
        self, table: Tensor, moments: Tensor, entries: Tensor, rows: Tensor, rate: float
    ) -> None:
        listed = np.pad(entries.numpy().astype(np.int32), (0, 1 + layout.AHEAD))
        lists = layout.Lists(self._empty_slots().numpy(), listed, rows.numpy())
        adam.step_entries(table.numpy(), moments.numpy(), lists, len(entries), rate)

    def _current_job(self, source: Source, ledger: Ledger, rays: int) -> learning.Job:
        """Python runs on one core while the others wait, so a job is used for as many steps as it fits."""
        job, wanted = self._job, (source, ledger)
        if job and rays < len(job.errors) and list(map(id, self._job_for)) == list(map(id, wanted)):
            return job
        sizes = np.repeat(_TASK_SIZES if self._threads < _MANY_THREADS else _FEWER_SIZES, self._threads)
        shares = np.cumsum([0, *sizes]) / sizes.sum()
        trail = job.trail if job else layout.new_trail(shares, _TRAIL_PER_ROW * len(self._scratch[0].rows))
        transposed = aligned((WEIGHTS,), np.float32)
        transposed[:] = self._arrays.weights[network.TRANSPOSING]
        largest = 1 << 32 - int(self._arrays.hashing[:, 3].min())
        self._lists = self._lists or [layout.new_lists(largest) for _ in range(self._threads)]
        state = self._arrays, transposed, self._grids, self._marching, as_arrays(source), as_arrays(ledger)
        self._job = learning.Job(
            *state,
            *layout.new_batch(2 * rays),
            np.zeros((2 * rays, 6)),
            shares,
            np.zeros(2, np.int64),
            trail,
            aligned((3, 8), np.int64),
        )
        self._job_for = wanted
        return self._job

    def _run(self, work: Callable[[layout.Scratch, np.ndarray], T]) -> list[T]:
        tickets = np.zeros(1, np.int64)
        return on_every_thread(lambda thread: work(self._scratch[thread], tickets), self._threads)

    def _grow(self) -> None:
        self._scratch = [layout.new_scratch(2 * len(scratch.rows)) for scratch in self._scratch]
        self._job = None


def as_arrays(value: Any) -> Any:
    """The same named tuples, with NumPy views for their tensors."""
    if hasattr(value, "_fields"):
        return type(value)(*map(as_arrays, value))
    return value.detach().numpy() if isinstance(value, Tensor) else value


def _floats(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy(), np.float32)
