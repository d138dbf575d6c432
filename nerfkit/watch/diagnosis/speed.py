"""Measure a run's speed, learn its healthy speed, and detect a fall below that."""

import functools
import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from nerfkit.watch.records import Pace, Sample

WINDOW_S, WINDOW_SAMPLES = 20.0, 7
"""A speed is judged over this much stepping, and at least this many samples that have a step."""
_FIRST_S, _FIRST_SAMPLES = 8.0, 5  # the first baseline comes sooner
_BLOCK_SAMPLES = 20  # later ones rest on more, because the best of many noisy figures is too good
_WARM_UP_S, _WARM_UP_STEPS = 2.0, 2
# A pause that nobody announced is not a slowdown, so a window drops a few samples that are far too slow.
_OUTLIERS, _FAR_TOO_SLOW = 3, 1.6
_BUCKETS_PER_DOUBLING = 2

FALLEN, RECOVERED, _ALWAYS_REPORTED = 0.81, 0.9, 0.6
"""These are shares of the healthy speed."""


def work_of(sample: Sample) -> float:
    return sample.flops or sample.samples or sample.steps


def _unit_cost(sample: Sample) -> float:
    return sample.busy_s / work_of(sample)


def pace_of(samples: Sequence[Sample]) -> Pace:
    """Return the mean pace of samples that each have a step, without the outliers."""
    kept = sorted(samples, key=_unit_cost)
    limit = _FAR_TOO_SLOW * _unit_cost(kept[len(kept) // 2])
    kept[-_OUTLIERS:] = [sample for sample in kept[-_OUTLIERS:] if _unit_cost(sample) <= limit]
    work = sum(map(work_of, samples)) / sum(sample.steps for sample in samples)
    return Pace(work * sum(sample.busy_s for sample in kept) / sum(map(work_of, kept)), work)


def seconds_allowed(known: Pace, work: float) -> float:
    """Return the longest that a step of `work` may take on hardware that managed `known`.

    Part of a step is overhead, so less work need not be quicker, and more is at worst slower in proportion.
    """
    return known.step_s * max(1.0, work / known.work)


@dataclass(frozen=True)
class Healthy:
    pace: Pace
    samples: tuple[Sample, ...]  # what the sensors read then

    @functools.cached_property
    def scatter(self) -> float:
        """Return the standard deviation of a step's work from sample to sample, as a share of that work."""
        return statistics.stdev(work_of(sample) / sample.steps for sample in self.samples) / self.pace.work


class Baseline:
    """Keeps the best sustained pace at each amount of work per step. It never gets worse, so a slow decline shows."""

    def __init__(self) -> None:
        self.window: deque[Sample] = deque()
        self.warm = False
        self._seconds = self._warming_s = 0.0
        self._warming_steps = 0
        self._block: list[Sample] = []
        self._blocks: deque[Healthy] = deque(maxlen=3)
        self._best: dict[int, Healthy] = {}

    def add(self, sample: Sample) -> None:
        """Take a sample that has a step."""
        if not self.warm:
            self._warming_s += sample.busy_s
            self._warming_steps += sample.steps
            self.warm = self._warming_s >= _WARM_UP_S and self._warming_steps >= _WARM_UP_STEPS
            return
        self.window.append(sample)
        self._seconds += sample.busy_s
        while len(self.window) > WINDOW_SAMPLES and self._seconds - self.window[0].busy_s >= WINDOW_S:
            self._seconds -= self.window.popleft().busy_s

        self._block.append(sample)
        seconds, count = (WINDOW_S, _BLOCK_SAMPLES) if self._blocks else (_FIRST_S, _FIRST_SAMPLES)
        if len(self._block) >= count and sum(each.busy_s for each in self._block) >= seconds:
            self._learn(Healthy(pace_of(self._block), tuple(self._block)))
            self._block = []

    def known(self) -> list[Healthy]:
        """Return the baselines. Until there are three blocks to take a median of, the blocks stand in."""
        return list(self._best.values() or self._blocks)

    def _learn(self, block: Healthy) -> None:
        pace = block.pace
        if any(seconds_allowed(known.pace, pace.work) < FALLEN * pace.step_s for known in self.known()):
            return
        self._blocks.append(block)
        if len(self._blocks) == 3:  # the median keeps one lucky block from setting the standard
            typical = sorted(self._blocks, key=_cost)[1]
            bucket = round(_BUCKETS_PER_DOUBLING * math.log2(typical.pace.work))
            self._best[bucket] = min(typical, self._best.get(bucket, typical), key=_cost)


def _cost(healthy: Healthy) -> float:
    return healthy.pace.step_s / healthy.pace.work


class Fall:
    """Tracks whether the speed, as a share of the healthy one, is low, with hysteresis, and since when."""

    def __init__(self, fallen: float = FALLEN, recovered: float = RECOVERED) -> None:
        self.low = False
        self.onset: Sample | None = None
        self.lost_s = 0.0  # since then
        self._limits = fallen, recovered
        self._deficit = 0.0

    def update(self, sample: Sample, share: float, sample_share: float) -> None:
        """Take the share of the healthy speed over the window, and `sample_share` for this sample alone."""
        fallen, recovered = self._limits
        was_low, self.low = self.low, share < (recovered if self.low else fallen)
        # A cumulative sum dates the fall to where the deficit began, not to where the window noticed it.
        clipped = min(max(sample_share, 2 * recovered - 1.1), 1.1)
        self._deficit = 0.0 if was_low and not self.low else max(0.0, self._deficit + recovered - clipped)
        if self._deficit == 0 and not self.low:
            self.onset = None
        elif self.onset is None:
            self.onset = sample
        self.lost_s = self.lost_s + sample.busy_s * (1 - sample_share) if self.onset else 0.0


class Fluctuation:
    """Limits repeated reports on a shared machine, whose speed comes and goes for reasons that no sensor shows."""

    def __init__(self) -> None:
        self._limit = FALLEN
        self._deepest: float | None = None  # of the fall under way, once it has been reported
        self._explained = False

    def worth_reporting(self, share: float, explained: bool) -> bool:
        self._explained |= explained
        if self._deepest is not None or share < self._limit:
            self._deepest = min(share, self._deepest or 1.0)
        return explained or self._deepest is not None

    def recovered(self) -> None:
        if self._deepest is not None and not self._explained:
            self._limit = max(_ALWAYS_REPORTED, RECOVERED * self._deepest)
        self._deepest, self._explained = None, False
