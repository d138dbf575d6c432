"""Findings as a pure function of the recorded samples: when each starts, and when it clears."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nerfkit.watch import causes, evidence
from nerfkit.watch.evidence import History, is_busy
from nerfkit.watch.findings import CRITICAL, WARNING, Finding, finding, rate, title
from nerfkit.watch.leaks import Leak
from nerfkit.watch.published import Comparison
from nerfkit.watch.ranks import Stragglers
from nerfkit.watch.records import Sample, Session
from nerfkit.watch.slowdown import Slowdown

Key = tuple[str, int | None]  # a cause and its device, or _RANK and the slow rank
_RANK = "rank"

_RECENT_S, _RECENT_SAMPLES = 10.0, 3  # the stretch over which a card's flags are judged
_SLOW_STEP_S = 3.0
_CLEAR_S = 15.0
# A fault waits this long for the speed to show its cost, so that one message can tell both.
_PATIENCE_S = 18.0
_HARMLESS = frozenset(("gpu_idle", "sw_power_cap", "applications_clocks_setting"))


@dataclass(frozen=True)
class Event:
    finding: Finding
    cleared: bool
    text: str


@dataclass
class _Track:
    first: Sample  # in which the cause was seen
    last: Sample
    count: int = 0
    place: int | None = None  # in `Diagnosis.findings`, once it has started

    @property
    def confirmed(self) -> bool:
        """Three samples in a row agree, or two where steps are so slow that a third is long in coming."""
        return self.count >= 3 or (self.count == 2 and self.last.t - self.first.t >= _SLOW_STEP_S)


class Diagnosis:
    """Feed it one session's samples in order. Its memory grows only with the number of findings."""

    def __init__(self, session: Session) -> None:
        self.findings: list[Finding] = []
        self._session, self._slowdown = session, Slowdown(session)
        self._recent: deque[Sample] = deque()
        self._stragglers = Stragglers()
        self._tracks: dict[Key, _Track] = {}
        self._leaks: dict[int | None, Leak] = {}
        self._top_clocks: dict[int, float] = {}  # the best that each card has sustained under load
        self._totals = [0.0, 0.0, 0.0]  # steps, seconds and FLOP
        self._peak_gb: dict[bool, float] = {}  # by whether the run was paused

    def add(self, sample: Sample) -> list[Event]:
        self._recent.append(sample)
        while len(self._recent) > _RECENT_SAMPLES and sample.t - self._recent[1].t >= _RECENT_S:
            self._recent.popleft()
        # Steps that a suspension cut into say nothing about speed.
        stepped = sample.steps > 0 and sample.busy_s > 0 and "suspended" not in sample.pauses
        if stepped:
            self._slowdown.add(sample)
            self._totals = [
                a + b for a, b in zip(self._totals, (sample.steps, sample.busy_s, sample.flops), strict=True)
            ]
        if sample.allocator and sample.allocator.reserved_mib is not None:
            testing, used = "render" in sample.pauses, sample.allocator.reserved_mib * 2**20 / 1e9
            self._peak_gb[testing] = max(used, self._peak_gb.get(testing, 0))

        self._stragglers.add(sample)
        cards = self._session.cards(sample)
        leaks = list(self._leaking(sample, cards))
        by_sensors = {
            _key(found): found
            for found in (*self._faults(sample, cards), *leaks, *self._stragglers.findings())
        }
        answering = [index for index in cards if not sample.gpus[index].lost]
        by_speed = {
            _key(found): found for found in self._slowdown.findings(answering, next(iter(leaks), None))
        }
        return [
            *self._clear(sample, by_sensors | by_speed),
            *self._start(sample, stepped, by_sensors, by_speed),
        ]

    @property
    def settled(self) -> bool:
        """Whether enough steps have been seen to judge the speed."""
        return self._slowdown.pace is not None

    def comparison(self) -> Comparison | None:
        """The session's mean speed against the published one, if it runs that workload."""
        steps, seconds, flops = self._totals
        if self._session.differences != () or not steps:
            return None
        return Comparison(
            steps / seconds, flops / seconds / 1e12, self._peak_gb.get(False), self._peak_gb.get(True)
        )

    def _faults(self, sample: Sample, cards: list[int]) -> Iterator[Finding]:
        recent, healthy = self._recent, self._slowdown.healthy
        for index in cards:
            if sample.gpus[index].lost:
                yield finding("gpu_lost", CRITICAL, index, evidence.lost_text(index))
            elif len(recent) >= _RECENT_SAMPLES and (sample.step is None or not self._quiet(index)):
                usual = (
                    History(healthy.samples, index).typical("sm_clock_mhz")
                    if healthy
                    else self._top_clocks.get(index)
                )
                yield from causes.faults(recent, index, 0.5, usual)
                if sample.step is None:
                    yield from self._without_steps(index, usual)

    def _quiet(self, index: int) -> bool:
        """A shortcut for the usual case: no flag worth a look, and no counter moving."""
        readings = [sample.gpus[index] for sample in self._recent if index < len(sample.gpus)]
        first, last = readings[0], readings[-1]
        still = (first.thermal_s, first.power_brake_s) == (last.thermal_s, last.power_brake_s)
        return still and all(_HARMLESS.issuperset(gpu.throttle_reasons or ()) for gpu in readings)

    def _without_steps(self, index: int, usual_clock: float | None) -> Iterator[Finding]:
        """Beside another program there is no speed, so the clock of a busy card stands in for it."""
        card = History(self._recent, index)
        if not all(map(is_busy, card.readings)):
            return
        if clock := card.typical("sm_clock_mhz"):
            self._top_clocks[index] = max(clock, usual_clock or 0)
        # Heavier work lowers a capped card's clock a little, so only a deep fall counts.
        if usual_clock and clock and clock < 0.8 * usual_clock:
            yield from causes.capped(self._recent, index, usual_clock)
        if all(map(evidence.nearly_full, card.readings)):
            yield finding("memory_pressure", WARNING, index, evidence.memory_text(index, card.readings[-1]))

    def _leaking(self, sample: Sample, cards: list[int]) -> Iterator[Finding]:
        levels: list[tuple[int | None, str, float | None, float | None]] = []
        if sample.step is not None:
            levels.append(
                (None, "This process's memory", sample.host.memory_own_mib, sample.host.memory_available_mib)
            )
        for index in cards:
            gpu = sample.gpus[index]
            used = (
                sample.allocator.allocated_mib
                if sample.allocator and len(cards) == 1
                else gpu.memory_used_mib
            )
            levels.append((index, f"The memory in use on GPU {index}", used, gpu.memory_free_mib))
        for device, what, used, free in levels:
            if used is not None:
                leak = self._leaks.get(device) or self._leaks.setdefault(device, Leak(what))
                if text := leak.update(sample.t, used, free):
                    yield finding("memory_leak", WARNING, device, text)

    def _start(
        self, sample: Sample, stepped: bool, by_sensors: dict[Key, Finding], by_speed: dict[Key, Finding]
    ) -> Iterator[Event]:
        pace = self._slowdown.pace
        for key, found in (by_sensors | by_speed).items():
            track = self._tracks.setdefault(key, _Track(self._first_sign(found), sample))
            track.last = sample
            track.count += stepped or key in by_sensors
            if track.place is not None:
                slowest = self.findings[track.place].slowest_iters_per_s
                if pace and (slowest is None or 1 / pace.step_s < slowest):
                    self.findings[track.place] = replace(
                        self.findings[track.place], slowest_iters_per_s=1 / pace.step_s
                    )
                continue
            if not track.confirmed or (key not in by_sensors and self._explained(key[0])):
                continue
            if key not in by_speed:
                found = replace(found, since_step=track.first.step, since_s=track.first.t)
                if key[0] not in ("gpu_lost", "memory_leak", _RANK):
                    if sample.step is not None and sample.t - track.first.t < _PATIENCE_S:
                        continue
                    found = self._slowdown.with_speed(found)
            track.place = len(self.findings)
            self.findings.append(found)
            yield Event(found, False, str(found))

    def _first_sign(self, found: Finding) -> Sample:
        """The earliest recent sample in which the card showed a flag, for a fault that is dated by them."""
        for sample in self._recent:
            gpus = () if found.device is None else sample.gpus[found.device :]
            if gpus and not _HARMLESS.issuperset(gpus[0].throttle_reasons or ()):
                return sample
        return self._recent[-1]

    def _explained(self, cause: str) -> bool:
        """Whether a slowdown already has a cause. It keeps that one until it clears, however the evidence flickers.

        That also covers the time after a cause has gone, in which the window is still slow.
        """
        told = {key[0] for key, track in self._tracks.items() if track.place is not None}
        weak = (
            {"more_work"}
            if cause == "unknown"
            else {"more_work", "memory_leak", "unknown", "below_reference"}
        )
        return cause != "more_work" and bool(told - weak)

    def _clear(self, sample: Sample, present: dict[Key, Finding]) -> Iterator[Event]:
        for key, track in list(self._tracks.items()):
            if key in present:
                continue
            if track.place is None:
                del self._tracks[key]
            elif sample.t - track.last.t >= _CLEAR_S and (sample.steps or sample.step is None):
                del self._tracks[key]
                found = replace(self.findings[track.place], until_step=track.last.step, until_s=track.last.t)
                self.findings[track.place] = found
                pace = self._slowdown.pace
                speed = f" Speed is {rate(1 / pace.step_s)} it/s at step {sample.step:,}." if pace else ""
                yield Event(found, True, f"Cleared: {title(found)}.{speed}")


def _key(found: Finding) -> Key:
    return (found.cause, found.device) if found.rank is None else (_RANK, found.rank)
