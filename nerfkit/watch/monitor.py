"""The background sampler: it reads the sensors, writes the telemetry, and reports findings."""

import contextlib
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from nerfkit.files import append
from nerfkit.watch.diagnosis import Diagnosis
from nerfkit.watch.findings import INFO, warnings_text
from nerfkit.watch.records import Rank, Sample, Session
from nerfkit.watch.sensors import Sensors
from nerfkit.watch.telemetry import encode

INTERVAL_S = 1.0
_SUSPENDED_S = 2.0  # a sampler that wakes this late was not running, and so neither was the trainer


class StepTally:
    """Counts steps, phases and pauses between samples. It reads only the host's clock, so it never waits for a GPU."""

    def __init__(self, step: int | None) -> None:
        self._lock = threading.Lock()
        self._step = step
        self._total: int | None = None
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

    def report(self, step: int, steps: int, seconds: float, total: int | None) -> None:
        """Count steps that another program has timed. `step` is the last of them, in a run of `total`."""
        with self._lock:
            self._step, self._total = step, total
            self._steps += steps
            self._sums["busy_s"] += seconds
            if self._suspended:
                self._pauses["suspended"] += 0
            self._suspended = False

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
        """Return a Sample's fields, and reset. `suspended_s` is how long the whole process was just suspended."""
        with self._lock:
            self._count_pause()
            if suspended_s:
                self._pauses["suspended"] += suspended_s
                self._suspended = True  # the step that it cut into may not have ended yet
            fields = {"step": self._step, "steps": self._steps, "ranks": self._ranks, **_rounded(self._sums)}
            fields |= {"phases": _rounded(self._done_phases), "pauses": _rounded(self._pauses)}
            fields["total_steps"] = self._total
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


class Monitor:
    """Samples on a background thread. An error in it is reported once, and never reaches the trainer."""

    def __init__(
        self,
        session: Session,
        sensors: Sensors,
        first_step: int | None,
        telemetry: Path | None,
        say: Callable[[int, str], None],
    ) -> None:
        """`first_step` is the count of steps already done, or None if none will be reported.

        `say` takes a logging level and a message, on the background thread.
        """
        self.session = replace(session, started=round(time.time(), 3))
        self.sensors, self.tally, self.diagnosis = sensors, StepTally(first_step), Diagnosis(self.session)
        self.latest: Sample | None = None
        self.recent: tuple[Sample, ...] = ()
        self._telemetry, self._say = telemetry, say
        self._zero, self._said, self._stop = time.monotonic(), set[str](), threading.Event()
        self._thread = threading.Thread(target=self._run, name="nerfkit-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Take a last sample and stop."""
        self._stop.set()
        self._thread.join(timeout=3 * INTERVAL_S)

    def found(self) -> str | None:
        """Return a sentence that names the warnings so far, if there are any."""
        return warnings_text(self.diagnosis.findings)

    def summary(self) -> list[str]:
        """Return the lines to print at the end of one of our own runs."""
        found, comparison = self.found(), self.diagnosis.comparison()
        lines = [f"{found} Run `nerfkit doctor` on the run's folder."] if found else []
        return [*lines, str(comparison)] if comparison else lines

    def _run(self) -> None:
        self._write(self.session)
        self.sensors.read(INTERVAL_S / 2)  # rates need a reading before them
        before, stopping = time.monotonic(), False
        while not stopping:
            stopping = self._stop.wait(max(0.0, before + INTERVAL_S - time.monotonic()))
            now = time.monotonic()
            late, before = now - before - INTERVAL_S, now
            try:
                self._sample(now - self._zero, late if late > _SUSPENDED_S else 0.0)
            except Exception as error:
                text = f"The watchdog failed, and training goes on: {error!r}"
                self._say_once("error", text, logging.WARNING)

    def _sample(self, t: float, suspended_s: float) -> None:
        steps = self.tally.take(suspended_s)
        sample = Sample(round(t, 3), **steps, **self.sensors.read(INTERVAL_S / 2)._asdict())
        if self.latest is None or not self._stop.is_set():  # by the last sample the load has gone
            self.latest, self.recent = sample, (*self.recent[-2:], sample)
        self._write(sample)
        if self.sensors.driver and self.sensors.driver.problem and self.session.on_gpu is not False:
            self._say_once("nvml", f"The watchdog watches only the host: {self.sensors.driver.problem}.")
        for index in self.session.gpu_indices(sample):
            if (gpu := sample.gpus[index]).failed and not gpu.lost:
                self._say_once(f"gpu {index}", f"Sensors of GPU {index} failed: {', '.join(gpu.failed)}.")
        for event in self.diagnosis.add(sample):
            is_warning = not event.cleared and event.finding.severity != INFO
            self._say(logging.WARNING if is_warning else logging.INFO, event.text)
        if self.diagnosis.settled and not self._stop.is_set() and (comparison := self.diagnosis.comparison()):
            self._say_once("published", str(comparison))

    def _write(self, record: Session | Sample) -> None:
        if self._telemetry is None:
            return
        line = encode(record).encode()
        # A crash may have left a line unfinished.
        with contextlib.suppress(OSError), self._telemetry.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            line = b"\n" * (file.read(1) != b"\n") + line
        try:
            append(self._telemetry, line)
        except OSError as error:
            self._say_once("write", f"{error}.", logging.WARNING)

    def _say_once(self, topic: str, message: str, level: int = logging.INFO) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(level, message)
