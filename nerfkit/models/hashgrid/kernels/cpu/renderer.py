"""Running the hash model's kernels on every thread, in memory that lasts from step to step."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from nerfkit.compute.buffers import aligned, as_arrays
from nerfkit.compute.jit import compiling_meanwhile
from nerfkit.compute.work import Work
from nerfkit.host.process_group import ProcessGroup
from nerfkit.host.threads import on_every_thread, thread_count
from nerfkit.rays.kernels.cpu import one_pixel
from nerfkit.rays.kernels.types import BATCH_COLUMNS, RAY_COLUMNS

from .. import types
from ..optimizers import SparseRmsprop
from ..renderer import HashRenderer
from ..types import FLOPS, LEVELS, RENDERED_COLUMNS, WEIGHTS, FusedInputs, HashNet, Marching, count_work
from . import fused, layout, network, tracing, training
from .marching import pack_grids
from .rmsprop import CpuSparseRmsprop
from .training import StepJob

T = TypeVar("T")

_FIRST_ROWS = 16 * layout.BLOCK  # they double whenever samples do not fit, and the work is done again
_SAVED_PER_ROW = 32
# Relative sizes of each thread's tasks. They shrink so that threads finish together. Each has a gradient of the
# networks to be added up, so many threads get fewer.
_TASK_SIZES, _FEWER_SIZES = (8, 4, 2, 1), (3, 1)
_MANY_THREADS = 8
_NAP_S = 1e-4


class CpuHashRenderer(HashRenderer):
    can_fuse = True

    def __init__(self, net: HashNet, work: Work) -> None:
        super().__init__(net, work)
        self._arrays = as_arrays(self.net)
        self._threads = thread_count()
        self._scratch = [layout.new_scratch(_FIRST_ROWS) for _ in range(self._threads)]
        self._job: StepJob | None = None
        self._views: tuple[Any, ...] = (None,)

    def set_grid(self, cells: Tensor, marching: Marching, time_to_live: Tensor | None = None) -> None:
        super().set_grid(cells, marching, time_to_live)
        self._grids = pack_grids(cells.contiguous().numpy(), marching)
        if self._job:
            self._job = self._new_job(self._job.saved)

    def table_optimizer(self, world: ProcessGroup, is_sharded: bool) -> SparseRmsprop:
        self.optimizer = CpuSparseRmsprop(self.net.table, self._arrays.hashing, world, is_sharded)
        return self.optimizer

    def log_density(self, points: Tensor) -> Tensor:
        where = _floats(points)
        out = np.empty(len(points), np.float32)
        self._run(lambda scratch, counter: tracing.find_logits(self._arrays, where, out, scratch, counter))
        count_work(self.work, len(points), 0)
        return torch.from_numpy(out)

    def render(self, rays: Tensor) -> Tensor:
        out = np.empty((len(rays), RENDERED_COLUMNS), np.float32)
        arguments = self._arrays, self._grids, self.marching, _floats(rays), out
        while min(counts := self._run(lambda *own: tracing.render(*arguments, *own)))[0] < 0:
            self._grow()
        kept, evaluated = map(sum, zip(*counts, strict=True))
        count_work(self.work, evaluated, kept)
        return torch.from_numpy(out)

    def forward(self, rays: Tensor) -> tuple[Tensor, Any]:
        table = _floats(rays)
        out = np.empty((len(rays), RENDERED_COLUMNS), np.float32)
        kept = self._trace(lambda job, thread: training.forward(job, table, out, self._scratch[thread]))
        return torch.from_numpy(out), (table, out, kept)

    def backward(self, saved: Any, upstream: Tensor, for_rays: bool) -> tuple[Tensor, Tensor | None]:
        rays, rendered, kept = saved
        job = self._job
        assert job is not None
        job.transposed[:] = self._arrays.weights[network.TRANSPOSING]
        rigid = np.zeros((len(rays) if for_rays else 0, 6), np.float32)
        arguments = rays, rendered, _floats(upstream), rigid, self.trained_levels
        scratch, slots = self._scratch, self.optimizer.slots
        self._on_threads(job, lambda job, n: training.backward(job, *arguments, scratch[n], slots[n]))
        self.work.backward(kept, FLOPS)
        for_weights = torch.from_numpy(job.saved.network.sum(axis=0)[network.SUM_OF])
        return for_weights, torch.from_numpy(rigid) if for_rays else None

    def fused_step(
        self, batch: FusedInputs, network_moments: Tensor, numbers: tuple[float, float, float]
    ) -> tuple[list[float], int]:
        # Python runs on one core while the others wait, so the NumPy views are kept.
        if self._views[0] is not batch.tiles:
            changed = self.optimizer.moments.numpy(), network_moments.numpy(), batch.errors.numpy()
            self._views = batch.tiles, (as_arrays(batch.images), as_arrays(batch.tiles)), changed
        count = batch.rays
        lists = self._lists
        means = np.full(2, math.nan)
        table = np.empty((count, BATCH_COLUMNS), np.float32)
        sampled = np.empty(count, np.int64), np.empty(count, np.int32), np.empty(count, np.float32), table
        rigid = np.empty((count if len(batch.pose_gradient) else 0, 6), np.float32)
        given = *self._views[1], batch.key, self.trained_levels, rigid, sampled
        corrections = batch.pose_gradient.numpy(), batch.gains.numpy(), batch.gain_gradient.numpy()
        update = fused.Update._make([*given, *self._views[2], *corrections, means])
        out = np.empty((count, RENDERED_COLUMNS), np.float32)

        kept = self._trace(lambda job, n: fused.step(job, update, out, numbers, self._scratch[n], lists[n]))
        self.work.backward(kept, FLOPS)
        return means.tolist(), kept

    def _trace(self, share: Callable[[StepJob, int], bool | None]) -> int:
        """Run a pass that marches, again with larger buffers if need be, and return the count of samples kept."""
        while True:
            self._job = job = self._job or self._new_job(None)
            self._on_threads(job, share)
            kept, evaluated = job.saved.counts[:, : layout.NOT_FINITE].T.tolist()
            if min(kept) >= 0:
                count_work(self.work, sum(evaluated), sum(evaluated))
                return sum(kept)
            self._grow()

    def _on_threads(self, job: StepJob, share: Callable[[StepJob, int], bool | None]) -> None:
        def run(thread: int) -> None:
            while share(job, thread) is False:
                time.sleep(_NAP_S)  # yields this core to a thread that is waiting for one

        job.counters.fill(0)
        on_every_thread(run, self._threads)

    def _new_job(self, saved: layout.SavedSamples | None) -> StepJob:
        sizes = np.repeat(_TASK_SIZES if self._threads < _MANY_THREADS else _FEWER_SIZES, self._threads)
        shares = np.cumsum([0, *sizes]) / sizes.sum()
        transposed = aligned((WEIGHTS,), np.float32)
        transposed[:] = self._arrays.weights[network.TRANSPOSING]
        saved = saved or layout.new_saved_samples(shares, _SAVED_PER_ROW * len(self._scratch[0].rows))
        grid = self._grids, self.marching, self.time_to_live.numpy()
        gradient = self.optimizer.entries, self.optimizer.sums, self.optimizer.counts
        counters = aligned((3, 8), np.int64)
        return StepJob(self._arrays, transposed, *grid, shares, saved, *gradient, counters)

    @functools.cached_property
    def _lists(self) -> list[layout.Lists]:
        """Return each thread's own lists, which the fused step uses for one part of the table after another."""
        like = self.optimizer.entries[0], self.optimizer.sums[0]
        return [layout.Lists(own, *(aligned(x.shape, x.dtype) for x in like)) for own in self.optimizer.slots]

    def _run(self, work: Callable[[layout.Scratch, np.ndarray], T]) -> list[T]:
        counter = np.zeros(1, np.int64)
        return on_every_thread(lambda thread: work(self._scratch[thread], counter), self._threads)

    def _grow(self) -> None:
        self._scratch = [layout.new_scratch(2 * len(scratch.rows)) for scratch in self._scratch]
        self._job = None


def warm_up(training: bool, fused: bool) -> None:
    """Compile or load the kernels that will be used, by running them on a model of one cell."""
    if training:
        with compiling_meanwhile(_warm_up_queries):
            renderer = _one_cell()
            one = torch.ones(1)
            optimizer = renderer.table_optimizer(ProcessGroup(), is_sharded=False)
            if fused:
                inputs = FusedInputs(*one_pixel(), one, 0, 1, torch.ones(1, 6), *torch.ones(2, 1, 3))
                renderer.fused_step(inputs, torch.ones(WEIGHTS), (1.0, 1.0, 0.0))
            else:
                upstream = torch.ones(1, types.GRADIENT_COLUMNS)
                renderer.backward(renderer.forward(torch.ones(1, RAY_COLUMNS))[1], upstream, for_rays=False)
                optimizer.all_reduce()
                optimizer.step(one, optimizer.grad_norm(), one > 0)
    _warm_up_queries()


def _warm_up_queries() -> None:
    renderer = _one_cell()
    renderer.render(torch.ones(1, RAY_COLUMNS))
    renderer.log_density(torch.ones(1, 3))


def _one_cell() -> CpuHashRenderer:
    hashing = torch.full((LEVELS, 5), 31, dtype=torch.int32)
    net = HashNet(torch.ones(33, types.FEATURES), torch.ones(WEIGHTS), torch.ones(LEVELS), hashing)
    renderer = CpuHashRenderer(net, Work())
    marching = Marching((0.0, 0.0, 0.0), 2.0, 0.0, 1.0, 1.0, 1.0, 0.1, 0.1)
    renderer.set_grid(torch.ones(1, 1, 1, dtype=torch.bool), marching)
    return renderer


def _floats(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy(), np.float32)
