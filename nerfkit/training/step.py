"""One training step, for every model and backend, and any number of ranks.

What is done once for a ray is here or in the model, in plain torch. What is done for each sample is in the kernels
behind the model's `get_outputs`. On a GPU, the same code is captured in CUDA graphs.
"""

import copy
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from nerfkit.config.settings import TrainSettings
from nerfkit.data.pixels import PixelStore
from nerfkit.errors import InputError
from nerfkit.host.process_group import ProcessGroup
from nerfkit.host.signals import Abandoned
from nerfkit.kernels import Work, key_of
from nerfkit.kernels.graphs import DeviceScalars, GpuTimer, GraphCache
from nerfkit.kernels.pixel_types import BATCH_COLUMNS
from nerfkit.kernels.types import split_evenly
from nerfkit.models.base import Model
from nerfkit.models.schedule import JITTER, NOISE, Plan, Restart, StepResult
from nerfkit.rendering.batch import RayBatch, checked_output
from nerfkit.training import exposure
from nerfkit.training.losses import ExtraLoss, StepTotals, loss_terms, terms_seen
from nerfkit.training.optimizer import Optimizer
from nerfkit.training.pixels import PixelSampler
from nerfkit.training.poses import PoseRefiner

log = logging.getLogger(__name__)

MOST_SKIPS = 25  # steps in a row that are not finite. The loss scale may have to halve 16 times.
_NO_POSES, _NO_GAINS = torch.zeros(0, 6), torch.zeros(0, 3)


def may_fuse(train: TrainSettings, world: ProcessGroup, extra_loss: ExtraLoss | None = None) -> bool:
    """Whether a step needs nothing that a model's fused kernel lacks."""
    return not (extra_loss or train.grad_clip or train.accumulate > 1 or world.size > 1)


class Trainer:
    """Trains a model that has been prepared. `state` is from an earlier Trainer, or empty."""

    def __init__(
        self,
        model: Model,
        store: PixelStore,
        state: Mapping[str, Tensor],
        extra_loss: ExtraLoss | None = None,
    ) -> None:
        self.model, self.backend, self.extra_loss = model, model.backend, extra_loss
        backend, self._store, self._train = self.backend, store, model.settings.train
        try:
            self.schedule = model.new_schedule(store, state)
            self.optimizer = Optimizer(self.schedule.optimizers, backend, self._train.grad_clip, state)
            self.pixels = PixelSampler(store, self._train, self.schedule, backend, state)
            has_poses = self._train.refine_poses or "poses.refined" in state
            self.poses = self._new_poses(state) if has_poses else None
            self.exposure = self._new_exposure(state)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            if not state or isinstance(error, InputError):
                raise
            raise InputError(f"the checkpoint's training state is damaged ({error})") from None
        self.loss_terms: dict[str, bool] = {}  # each name so far, and whether the loss has always had it
        self.is_fused = self.schedule.can_fuse and may_fuse(self._train, backend.world, extra_loss)
        # A graph runs no Python, and a user's loss may do anything.
        self._graphs = None if extra_loss else backend.graphs
        if backend.graphs and backend.budget:
            backend.graphs.clear()
            backend.budget.is_exact = not self._graphs
        self._totals = StepTotals(backend.device, self.schedule.samples_by_error, bool(self._graphs))
        self._keys = DeviceScalars(backend.device, torch.int64, 3)
        self._table = torch.zeros(0, BATCH_COLUMNS)  # the graphs' input
        # In float16 an overflow now and then is how the loss scale is found.
        self._skips, self._has_warned = 0, backend.precision == "fp16"
        self.phase: Callable[[str], AbstractContextManager[object]] = nullcontext  # times a part of the step
        # It is called between the parts of a batch. If it raises Abandoned, the step changes nothing.
        self.between: Callable[[], None] = lambda: None

    def step(self, step: int, elapsed: float) -> StepResult:
        """Take the step that follows `step` earlier ones, at `elapsed` seconds on the run's clock."""
        plan = self.schedule.plan(step, elapsed)
        result = self._fused_step(step, plan) if self.is_fused else self._general_step(step, plan)
        self.backend.work.rays += len(self.backend.world.share(plan.rays))
        try:
            if result.is_skip:
                self._note_skip(step)
            else:
                self._after_step(step, elapsed, plan, result)
        except Restart:
            self.optimizer.reset()
            self.pixels.reset()
            self.poses = self.poses and self._new_poses({})
            self.exposure = self._new_exposure({})
        return result

    def _general_step(self, step: int, plan: Plan) -> StepResult:
        """Add up the gradient over the parts of the batch and over the ranks, and then update the parameters."""
        backend, optimizer, totals = self.backend, self.optimizer, self._totals
        if not self.model.training:
            self.model.train()
        jitter, noise = (key_of(self._train.seed, stream, step) for stream in (JITTER, NOISE))
        self._keys.set(*enumerate((jitter, noise, step)))
        optimizer.set_rates(plan.rates)
        if totals.begin(plan.rays) and self._graphs:
            self._graphs.clear()
        with GpuTimer(backend.device) as timer:
            try:
                backend.chunks.retrying(lambda: self._accumulate(step, plan), self._discard_gradients)
            except Abandoned:  # a large step can take minutes. The other ranks must hear of it.
                totals.abandon()
        with self.phase("optimiser"):
            optimizer.all_reduce()
            if totals.all_reduce(backend.world):
                self._discard_gradients()
                raise Abandoned
            if self._graphs and optimizer.is_capturable:
                self._graphs.run(("update", plan.rays), self._update)
            else:
                self._update()
            optimizer.all_gather()
            if backend.budget:
                backend.budget.finish_step()
            return totals.read(timer, backend.work)

    def _accumulate(self, step: int, plan: Plan) -> None:
        for rays in split_evenly(self.backend.world.share(plan.rays), self._train.accumulate):
            with self.phase("input"):
                table = self.pixels.sample(step, rays, plan)
            for part in self.model.split_batch(RayBatch.of(table, self._keys.values)):
                rows = table[part.start : part.stop]
                if self._graphs:
                    self._replay_backward(self._graphs, rows, plan.rays)
                else:
                    self.between()
                    self._backward(rows, plan.rays, self.phase)

    def _backward(self, table: Tensor, all_rays: int, phase: Callable = nullcontext) -> None:
        """Render some of the step's rays, and add the gradient of their losses to the optimiser's."""
        with phase("forward"):
            batch = RayBatch.of(table, self._keys.values)
            if self.poses and self._train.refine_poses:
                batch = self.poses.correct(batch)
            output = checked_output(self.model.get_outputs(batch), batch)
            if output.valid is not None:
                batch = batch.only(output.valid)
            if self.exposure:
                self.exposure.correct(output, batch)
            losses = loss_terms(self.model, output, batch, self.extra_loss)
            self.loss_terms = terms_seen(self.loss_terms, dict.fromkeys(losses, True))
        with phase("backward"):
            share = len(batch) / all_rays
            self.optimizer.backward(sum(losses.values()) * share)
            self._totals.add(batch, output, losses, share)

    def _update(self) -> None:
        scale = self.optimizer.scale.clone()
        is_finite = self.optimizer.step(self._totals.checksum())
        for correction in (self.poses, self.exposure):
            if correction:
                correction.keep_gradient(scale, is_finite)
        if self.pixels.error_map:
            self.pixels.error_map.record(*self._totals.ray_errors(), is_finite)
        self._totals.finish(is_finite)

    def _fused_step(self, step: int, plan: Plan) -> StepResult:
        """This only accelerates `_general_step`, and a test holds it to that."""
        gradient = self.poses.gradient if self.poses and self._train.refine_poses else _NO_POSES
        gains = (self.exposure.gains, self.exposure.gradient) if self.exposure else (_NO_GAINS, _NO_GAINS)
        with self.phase("learning"):
            result = self.schedule.fused_step(self.pixels.unsampled(step, plan, gradient, *gains), plan)
        self.loss_terms = self.loss_terms or dict.fromkeys(result.losses, True)
        return result

    def _after_step(self, step: int, elapsed: float, plan: Plan, result: StepResult) -> None:
        schedule, self._skips = self.schedule, 0
        with self.phase("occupancy"):
            if schedule.after_step(step, elapsed, plan, result) and self.pixels.error_map:
                self.pixels.error_map.rebuild()
        if self.poses and self._train.refine_poses and schedule.age % schedule.poses_every == 0:
            with self.phase("poses"):
                gradient = self.poses.take_gradient()
                if schedule.age > schedule.poses_after:
                    self.poses.step(gradient, self._train.progress(step, elapsed))
                    self.pixels.set_poses(self.poses.poses)
        if self.exposure and schedule.age % exposure.EVERY == 0:
            with self.phase("optimiser"):
                self.exposure.step(schedule.age, self._train.progress(step, elapsed))

    def state(self) -> dict[str, Tensor]:
        """Return what only resuming needs. Every rank must call it."""
        parts = self.schedule, self.optimizer, self.pixels.error_map, self.poses, self.exposure
        return {key: tensor for part in parts if part for key, tensor in part.state().items()}

    def _replay_backward(self, graphs: GraphCache, rows: Tensor, all_rays: int) -> None:
        """Run `_backward` as a graph, of which there is one for each size of its rays and their samples."""
        if len(rows) > len(self._table):
            self._table = rows.new_zeros(2 * len(rows), BATCH_COLUMNS)
            graphs.clear()
        allowances = self.backend.budget.allowances.values() if self.backend.budget else ()
        with self.phase("learning"):
            table = self._table[: len(rows)].copy_(rows)
            graphs.run((len(rows), all_rays, *allowances), lambda: self._backward(table, all_rays))

    def _new_poses(self, state: Mapping[str, Tensor]) -> PoseRefiner:
        poses = PoseRefiner(
            self._store.cameras, self.model.subject.distance, self.schedule.pivot, self.backend, state
        )
        self.pixels.set_poses(poses.poses)
        if self.backend.graphs:
            self.backend.graphs.clear()
        return poses

    def _new_exposure(self, state: Mapping[str, Tensor]) -> exposure.Exposure | None:
        if not self._train.exposure:
            return None
        if self.backend.graphs:
            self.backend.graphs.clear()
        return exposure.Exposure(self._store.cameras, self.model.subject.distance, self.backend, state)

    def _discard_gradients(self) -> None:
        for part in (
            self.optimizer,
            self._totals,
            self.poses,
            self.exposure,
            self.backend.budget,
            self._graphs,
        ):
            if part:
                part.clear()

    def _note_skip(self, step: int) -> None:
        self._skips += 1
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Step %d is not finite, and is skipped. %d in a row would end the run.", step + 1, MOST_SKIPS
            )
        if self._skips % MOST_SKIPS == 0:
            self.schedule.diverged(step, MOST_SKIPS)


def timed_step(trainer: Trainer, step: int, elapsed: float) -> tuple[StepResult, float, Work]:
    """Take a step, and return its result, its seconds, and the work that was done in it."""
    work = trainer.backend.work
    before, start = copy.copy(work), time.perf_counter()
    result = trainer.step(step, elapsed)
    done = Work(**{name: now - getattr(before, name) for name, now in vars(work).items()})
    return result, time.perf_counter() - start, done
