"""One step of the classic model's training: all but the way that the gradient is found and applied."""

import abc
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.errors import InputError, RunError
from nerfkit.kernels import Backend
from nerfkit.kernels.classic_types import Lesson, Moments
from nerfkit.kernels.types import FIRST_LOSS_SCALE
from nerfkit.render.classic import ClassicModel
from nerfkit.train.classic.batches import Batches
from nerfkit.train.classic.skipping import set_up_skipping
from nerfkit.train.poses import PoseRefiner
from nerfkit.train.schedule import Schedule
from nerfkit.train.step import MOST_SKIPS, SKIPPED, Errors, Skips

log = logging.getLogger(__name__)

_DEAD_STEPS = 20  # steps in which a network has no density anywhere before it is given some


class ClassicStepper(abc.ABC):
    """The batches and the occupancy of a model that is being trained."""

    def __init__(self, model: ClassicModel, backend: Backend, store: PixelStore, settings: Settings) -> None:
        self.model, self.backend = model, backend
        self.refiner: PoseRefiner | None = None
        self._store, self._train, self._batches = store, settings.train, Batches(store, settings.train)
        self._is_sharded = settings.compute.shard_optimizer and backend.team.size > 1
        self._dead_for, self._skips = [0] * len(model.fields), Skips(backend)
        self.phase: Callable[[str], AbstractContextManager[object]] = nullcontext
        self.between: Callable[[], None] = lambda: None

    @abc.abstractmethod
    def _begin(self, moments: Moments | None) -> None: ...

    @abc.abstractmethod
    def _moments(self) -> Moments: ...

    @abc.abstractmethod
    def _learn(self, step: int, rate: float, cropped: bool) -> Lesson: ...

    def start(self, state: dict[str, Tensor]) -> None:
        if "dead_for" in state:
            self._dead_for = state["dead_for"].tolist()
        if self._train.refine_poses or "poses.refined" in state:
            self.refiner = PoseRefiner(self._store.cameras, self.model.subject.distance, state)
            self.refiner.write_into(self._batches.cameras)
        self._pruner = set_up_skipping(self.model, self._store, self.backend, state.get("quiet"))
        self._begin(self._stored_moments(state) if "adam.steps" in state else None)

    def state(self) -> dict[str, Tensor]:
        moments, names = self._moments(), [name for name, _ in self.model.named_parameters()]
        state = {"adam.steps": torch.tensor(moments.steps), "dead_for": torch.tensor(self._dead_for)}
        for part, tensors in (("mean", moments.means), ("square", moments.squares)):
            state |= {f"adam.{name}.{part}": tensor for name, tensor in zip(names, tensors, strict=True)}
        if self.backend.precision == "fp16":
            state["loss_scale"] = torch.tensor([moments.loss_scale, moments.calm])
        if self._pruner:
            self._pruner.pool(self.backend.team)
            state["quiet"] = self._pruner.quiet
        return state | (self.refiner.state() if self.refiner else {})

    def _stored_moments(self, state: dict[str, Tensor]) -> Moments:
        parameters = dict(self.model.named_parameters())
        try:
            means, squares = (
                [state[f"adam.{name}.{part}"].view_as(each).to(each) for name, each in parameters.items()]
                for part in ("mean", "square")
            )
            scale, calm = state["loss_scale"].tolist() if "loss_scale" in state else (FIRST_LOSS_SCALE, 0)
            return Moments(means, squares, int(state["adam.steps"]), scale, int(calm))
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the checkpoint's training state is damaged ({error})") from None

    def step(self, step: int, elapsed: float) -> Errors:
        schedule = Schedule(self._train)
        return self.descend(step, schedule.learning_rate(step, elapsed), schedule.cropped(step, elapsed))

    def descend(self, step: int, rate: float, cropped: bool) -> Errors:
        train, team = self._train, self.backend.team
        self.backend.work.rays += len(team.share(train.N_rand)) * train.accumulate
        errors, alive, taken = self._learn(step, rate, cropped)
        if self._skips.too_many(step, not taken):
            raise RunError(
                f"the {MOST_SKIPS} steps up to {step + 1} were not finite. Earlier checkpoints are intact. "
                "Try a lower --lrate, or --grad_clip"
            )
        if not taken:
            return SKIPPED
        with self.phase("optimiser"):
            for level, has_density in alive.items():
                self._revive(level, has_density, step + 1)
            if self._pruner and not cropped:
                self._pruner.finish_step(step + 1, train.N_rand * train.accumulate, team)
        return Errors(sum(errors), errors[-1])

    def _revive(self, level: int, has_density: bool, step: int) -> None:
        """A ReLU density that is zero everywhere has no gradient, and would stay so for ever."""
        self._dead_for[level] = 0 if has_density else self._dead_for[level] + 1
        if self._dead_for[level] >= _DEAD_STEPS:
            name = ("coarse", "fine")[level]
            log.warning(
                "By step %d the %s network had lost all its density, so it gets fresh fog.", step, name
            )
            self.model.fields[level].reset_density()
            self._dead_for[level] = 0
