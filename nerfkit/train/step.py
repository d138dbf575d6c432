"""What the loop needs from either model's training."""

import copy
import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from nerfkit.kernels import Backend, Work
from nerfkit.render.models import Model
from nerfkit.train.poses import PoseRefiner

log = logging.getLogger(__name__)

PIXELS, ORDER, JITTER, PROBES, SWAPS, NOISE = range(6)  # separate streams of random numbers
MOST_SKIPS = 25  # in a row. The loss scale may have to halve 16 times.


def step_random(seed: int, stream: int, step: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, step])


class Errors(NamedTuple):
    loss: float  # the sum of the networks' mean squared errors
    final: float  # that of the last network

    @property
    def is_skip(self) -> bool:
        return not math.isfinite(self.loss)


SKIPPED = Errors(math.nan, math.nan)


class Skips:
    """Counts the steps in a row that were skipped because they were not finite."""

    def __init__(self, backend: Backend) -> None:
        # In float16 an overflow now and then is how the loss scale is found.
        self._count, self._told = 0, backend.precision == "fp16"

    def too_many(self, step: int, skipped: bool) -> bool:
        self._count = self._count + 1 if skipped else 0
        if skipped and not self._told:
            self._told = True
            log.warning(
                "Step %d is not finite, and is skipped. %d in a row would end the run.", step + 1, MOST_SKIPS
            )
        return skipped and self._count % MOST_SKIPS == 0


class Stepper(Protocol):
    @property
    def model(self) -> Model: ...

    backend: Backend
    refiner: PoseRefiner | None  # once started
    phase: Callable[[str], AbstractContextManager[object]]  # times a part of the step
    between: Callable[[], None]  # may raise Abandoned within a long step, which then changes nothing

    def start(self, state: dict[str, Tensor]) -> None:
        """Take up an earlier `state()`, which may be empty, and carve if that is still to do."""

    def state(self) -> dict[str, Tensor]:
        """What only resuming needs. Every rank must call it, and the first gets it whole."""

    def step(self, step: int, elapsed: float) -> Errors:
        """Take the step that follows `step` earlier ones, at `elapsed` seconds on the run's clock."""


def timed_step(stepper: Stepper, step: int, elapsed: float) -> tuple[Errors, float, Work]:
    """Take a step, and return its errors, its seconds, and the work that was done in it."""
    work = stepper.backend.work
    before, start = copy.copy(work), time.perf_counter()
    errors = stepper.step(step, elapsed)
    done = Work(**{name: now - getattr(before, name) for name, now in vars(work).items()})
    return errors, time.perf_counter() - start, done
