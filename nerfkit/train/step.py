"""What the loop needs from either model's training."""

import copy
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from nerfkit.kernels import Backend, Work
from nerfkit.train.poses import PoseRefiner

PIXELS, ORDER, SAMPLES, PROBES, SWAPS = range(5)  # separate streams of random numbers


def step_random(seed: int, stream: int, step: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, step])


class Errors(NamedTuple):
    loss: float  # the sum of the networks' mean squared errors
    final: float  # that of the last network


class Stepper(Protocol):
    backend: Backend
    refiner: PoseRefiner | None  # once started
    phase: Callable[[str], AbstractContextManager[object]]  # times a part of the step

    def start(self, state: dict[str, Tensor]) -> None:
        """Take up an earlier `state()`, which may be empty, and carve if that is still to do."""

    def state(self) -> dict[str, Tensor]:
        """What only resuming needs."""

    def step(self, step: int, elapsed: float) -> Errors:
        """Take the step that follows `step` earlier ones, at `elapsed` seconds on the run's clock."""


def timed_step(stepper: Stepper, step: int, elapsed: float) -> tuple[Errors, float, Work]:
    """Take a step, and return its errors, its seconds, and the work that was done in it."""
    work = stepper.backend.work
    before, start = copy.copy(work), time.perf_counter()
    errors = stepper.step(step, elapsed)
    done = Work(work.samples - before.samples, work.flops - before.flops, work.rays - before.rays)
    return errors, time.perf_counter() - start, done
