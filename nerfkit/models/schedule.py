"""The interface of a schedule, which decides a model's batches, its learning rates, and what follows each step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from nerfkit.compute.optimizers import ParameterGroup
from nerfkit.errors import RunError
from nerfkit.rays.batch import Batch
from nerfkit.rays.output import RayOutput


class StepPlan(NamedTuple):
    """What a step is to do."""

    step: int  # how many came before it
    elapsed: float  # on the run's clock, in seconds
    rays: int  # or the pixels of whole photos, over all its batches and ranks
    rates: Sequence[float]  # one for each of the schedule's `optimizers`
    cropped: bool = False  # whether the rays come from the centres of the photos only


class StepResult(NamedTuple):
    """What a step found, over all the ranks. A GPU reports that of a few steps ago."""

    mse: float  # of the colours. It is NaN if the step was skipped because it was not finite.
    losses: Mapping[str, float] = {}  # this rank's share of each term
    statistics: Sequence[float] = ()  # the sums of `RayOutput.statistics`
    rays: int = 0

    @property
    def is_skip(self) -> bool:
        return not np.isfinite(self.mse)


ExtraBackward = Callable[[Batch], bool]
"""Runs `get_outputs`, a user's loss and its backward pass, within a fused step. Returns whether they were finite."""


class Restart(Exception):
    """A model has started afresh, so the optimiser, the poses and the exposure must too."""


class Schedule:
    """All that changes as one model trains. The trainer calls these methods in the order in which they stand."""

    optimizers: Sequence[ParameterGroup]
    age = 0  # steps since the model was fresh
    poses_after, poses_every = 200, 1  # steps. Refining the poses needs a rough scene to compare them with.
    pivot = np.zeros(3)  # the point about which a checkpoint's pose gradients turn
    grows = False  # whether its steps get heavier by design
    refines_poses = True  # whether its batches give the poses a gradient
    is_capturable = True  # whether CUDA graphs can replay its steps, where it has Triton kernels
    can_fuse = False  # whether it has a `fused_step` on this backend
    fused_terms: Sequence[str] = ()  # the names of that step's own losses

    def set_poses(self, poses: np.ndarray) -> None:
        """Give batches these [images, 3, 4] poses from now on."""
        raise NotImplementedError

    def plan(self, step: int, elapsed: float) -> StepPlan:
        raise NotImplementedError

    def fused_step(
        self,
        plan: StepPlan,
        pose_gradient: Tensor,
        gains: Tensor,
        gain_gradient: Tensor,
        extra_backward: ExtraBackward | None = None,
    ) -> StepResult:
        """Do all that `train_step` would in one kernel. The tensors have a row for each photo, or else none.

        Only a model that `fuses_extra_loss` is given `extra_backward`.
        """
        raise NotImplementedError

    def batches(self, plan: StepPlan) -> Iterator[Batch]:
        """Yield this rank's batches of a step. If memory runs out it is called again, and must yield the same."""
        raise NotImplementedError

    def static_batch(self, batch: Any) -> Batch:
        """Copy a batch into memory that CUDA graphs can read. Only a model with Triton kernels needs it."""
        raise NotImplementedError

    # These four are for a schedule that gathers figures from a step's batches. They must not wait for a GPU.

    def record(self, batch: Any, output: RayOutput, errors: Tensor) -> None:
        """Take note of a batch after its backward pass, given the squared error of each of its rays."""

    def all_reduce(self) -> None:
        """Take in what the other ranks have recorded."""

    def finish_step(self, is_finite: Tensor) -> None:
        """Use up what was recorded, as the parameters are updated."""

    def discard_step(self) -> None:
        """Forget what was recorded, since the step is being repeated or abandoned."""

    def after_step(self, plan: StepPlan, result: StepResult) -> None:
        """Follow up a step that was not skipped."""
        self.age = plan.step + 1

    def diverged(self, step: int, count: int) -> NoReturn:
        """Raise RunError or Restart, after `count` steps in a row that were not finite."""
        raise RunError(
            f"the {count} steps up to {step + 1} were not finite. Earlier checkpoints are intact. "
            "Try a lower --lrate, or --grad_clip"
        )

    def state(self) -> dict[str, Tensor]:
        """Return what resuming needs, under its keys in a checkpoint. Every rank must call it."""
        return {}
