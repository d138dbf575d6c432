"""The trainer's side of the watchdog: a tally of steps, phases and pauses that the sampler empties."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from nerfkit.watch.records import Rank


class StepTally:
    """Only reads the host's clock, so it never waits for a GPU."""

    def __init__(self, step: int | None) -> None:
        self._lock = threading.Lock()
        self._step = step
        self._began = time.perf_counter()  # the step under way, moved on by its pauses
        self._phases: dict[str, float] = defaultdict(float)  # of the step under way
        self._pause: tuple[str, float] | None = None  # its reason, and up to when it has been counted
        self._suspended = False
        self._ranks: tuple[Rank, ...] = ()
        self._reset()

    def step(self, samples: float, flops: float) -> None:
        now = time.perf_counter()
        with self._lock:
            self._step = (self._step or 0) + 1
            self._steps += 1
            for key, value in (("busy_s", now - self._began), ("samples", samples), ("flops", flops)):
                self._sums[key] += value
            for name, seconds in self._phases.items():
                self._done_phases[name] += seconds
            if self._suspended:
                self._pauses["suspended"] += 0
            self._began, self._phases, self._suspended = now, defaultdict(float), False

    def ranks(self, reports: tuple[Rank, ...]) -> None:
        with self._lock:
            self._ranks = reports

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._phases[name] += time.perf_counter() - start

    @contextlib.contextmanager
    def pause(self, reason: str) -> Iterator[None]:
        if self._pause is not None:  # the outer pause covers this one
            yield
            return
        start = time.perf_counter()
        self._pause = reason, start
        try:
            yield
        finally:
            with self._lock:
                self._count_pause()
                self._pause = None
                self._began += time.perf_counter() - start

    def take(self, suspended_s: float) -> dict[str, Any]:
        """The fields of a Sample. `suspended_s` is how long the whole process has just stood still."""
        with self._lock:
            self._count_pause()
            if suspended_s:
                self._pauses["suspended"] += suspended_s
                self._suspended = True  # the step that it cut into may not have ended yet
            fields = {"step": self._step, "steps": self._steps, **_rounded(self._sums)}
            fields |= {
                "phases": _rounded(self._done_phases),
                "pauses": _rounded(self._pauses),
                "ranks": self._ranks,
            }
            self._reset()
        return fields

    def _count_pause(self) -> None:
        if self._pause is not None:
            (reason, since), now = self._pause, time.perf_counter()
            self._pauses[reason] += now - since
            self._pause = reason, now

    def _reset(self) -> None:
        self._steps = 0
        self._ranks = ()
        self._sums: dict[str, float] = defaultdict(float)
        self._done_phases: dict[str, float] = defaultdict(float)
        self._pauses: dict[str, float] = defaultdict(float)


def _rounded(values: dict[str, float]) -> dict[str, Any]:
    return {key: round(value, 6) for key, value in values.items()}
