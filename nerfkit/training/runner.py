"""Running the parts of `train_step`: within the memory, over the ranks, and on a GPU as CUDA graphs."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from nerfkit.compute.graphs import GpuTimer
from nerfkit.host.signals import Abandoned
from nerfkit.models.base import Representation
from nerfkit.models.schedule import Schedule, StepPlan, StepResult
from nerfkit.rays.batch import Batch
from nerfkit.training.corrections import Corrections
from nerfkit.training.losses import StepTotals
from nerfkit.training.optimizer import Optimizer

Phase = Callable[[str], AbstractContextManager[object]]


@dataclass
class StepRunner:
    model: Representation
    schedule: Schedule
    corrections: Corrections
    optimizer: Optimizer
    use_graphs: bool
    phase: Phase = nullcontext  # times a part of the step, for the watchdog
    # It is called between the parts of a batch. If it raises Abandoned, the step changes nothing.
    check_interrupt: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._backend = backend = self.model.backend
        self._graphs = backend.graphs if self.use_graphs else None
        if backend.graphs and backend.budget:
            backend.graphs.clear()
            backend.budget.is_exact = not self.use_graphs
        self.totals = StepTotals(backend.device, is_delayed=bool(self._graphs))

    @property
    def inner_phase(self) -> Phase:
        """`phase`, for code that a graph may replay. A replay runs no Python, so it is timed as a whole."""
        return nullcontext if self._graphs else self.phase

    def for_each_batch(self, plan: StepPlan, job: Callable[[Batch], None]) -> None:
        """Call `job` on each part of this rank's batches. If memory runs out, start again with smaller parts."""
        if not self.model.training:
            self.model.train()
        self.optimizer.set_rates(plan.rates)
        with GpuTimer(self._backend.device) as self._timer:
            try:
                self._backend.chunks.retrying(lambda: self._accumulate(plan, job), self._discard_step)
            except Abandoned:  # a large step can take minutes. The other ranks must hear of it.
                self.totals.abandon()

    def all_reduce_and_update(self, plan: StepPlan, update: Callable[[], None]) -> StepResult:
        with self.phase("optimiser"):
            self.totals.all_reduce(self._backend.world)
            self.schedule.all_reduce()
            self.optimizer.all_reduce()
            if self.totals.is_abandoned:
                self._discard_step()
                raise Abandoned
            if self._graphs and self.optimizer.is_capturable:
                self._graphs.run(("update", plan.rays), update)
            else:
                update()
            self.optimizer.all_gather()
            if self._backend.budget:
                self._backend.budget.finish_step()
            return self.totals.read(plan.rays, self._timer, self._backend.work)

    def _accumulate(self, plan: StepPlan, job: Callable[[Batch], None]) -> None:
        batches = self.schedule.batches(plan)
        while True:
            with self.phase("input"):
                if (batch := next(batches, None)) is None:
                    return
            for part in self.model.split_batch(batch):
                if self._graphs and self._backend.budget:
                    # There is a graph for each size of a part's rays and of their samples.
                    key = len(part), plan.rays, *self._backend.budget.allowances.values()
                    with self.phase("learning"):
                        self._graphs.run(key, functools.partial(job, self.schedule.static_batch(part)))
                else:
                    self.check_interrupt()
                    job(part)

    def _discard_step(self) -> None:
        self.schedule.discard_step()
        for part in (self.optimizer, self.totals, self.corrections, self._backend.budget, self._graphs):
            if part:
                part.clear()
