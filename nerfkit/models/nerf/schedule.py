"""The classic model's schedule, which also revives a network that has lost all its density."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from nerfkit.compute.optimizers import DenseAdam
from nerfkit.data.pixels import PixelStore
from nerfkit.models.field_model import Model
from nerfkit.models.field_schedule import FieldSchedule
from nerfkit.models.schedule import StepPlan, StepResult

from .field import LEVEL_NAMES, NerfField

log = logging.getLogger(__name__)

_DEAD_STEPS = 20  # steps in which a network has no density anywhere before it is given some
_HULL_THICKNESS = 4.0  # optical, across a cube of the hull's volume, before the first step


class NerfSchedule(FieldSchedule):
    """The density is a ReLU, so a network in which it is zero everywhere gets no gradient."""

    def __init__(
        self,
        model: Model,
        fields: Sequence[NerfField],
        store: PixelStore,
        state: Mapping[str, Tensor],
        adam: type[DenseAdam],
    ) -> None:
        had_grid = model.occupancy is not None
        super().__init__(model, model.ray_sampler, store, state, adam)
        self._fields = fields
        self._dead_for = state["dead_for"].tolist() if "dead_for" in state else [0] * len(fields)
        if model.occupancy and not had_grid and not model.ray_sampler.updater:
            side = model.occupancy.volume ** (1 / 3)
            for field in fields:
                if field.is_uniform:  # most of a hull is the object, and density is slow to grow from nothing
                    field.reset_density(_HULL_THICKNESS / side / model.space.scale)

    def after_step(self, plan: StepPlan, result: StepResult) -> None:
        for level, field in enumerate(self._fields):
            has_samples, has_density = result.statistics[2 * level : 2 * level + 2]
            self._dead_for[level] = 0 if has_density else self._dead_for[level] + bool(has_samples)
            if self._dead_for[level] >= _DEAD_STEPS:
                words = "By step %d the %s network had lost all its density, so it gets some back."
                log.warning(words, plan.step + 1, LEVEL_NAMES[level])
                field.reset_density()
                self._dead_for[level] = 0
        super().after_step(plan, result)

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"dead_for": torch.tensor(self._dead_for)}
