"""Detect memory that grows steadily."""

import itertools
from collections import deque

from nerfkit.watch.findings import duration

_BLOCK_LENGTHS_S = (20, 600)  # one for a fast leak, one for a slow
_BLOCKS = 7
_MIN_GROWTH_MIB = 64
_MIN_GROWTH_SHARE = 0.03


class Leak:
    """Follows the minimum of a memory reading in each block of time, which temporary buffers do not move."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._minima = {length: deque[tuple[float, float]](maxlen=_BLOCKS) for length in _BLOCK_LENGTHS_S}
        self._open: dict[int, tuple[float, float]] = {}  # the current block's start and minimum
        self._evidence: dict[int, str | None] = {}

    def update(self, t: float, used_mib: float, free_mib: float | None) -> str | None:
        """Take a reading, and return the evidence while there is a leak."""
        for length, minima in self._minima.items():
            start, minimum = self._open.get(length, (t, used_mib))
            if t - start >= length:
                minima.append((start, minimum))
                self._evidence[length] = self._judge(minima, free_mib, bool(self._evidence.get(length)))
                self._open[length] = t, used_mib
            else:
                self._open[length] = start, min(minimum, used_mib)
        return next(filter(None, self._evidence.values()), None)

    def _judge(self, minima: deque[tuple[float, float]], free_mib: float | None, leaking: bool) -> str | None:
        start, first = minima[0]
        end, last = minima[-1]
        growth = last - first
        min_growth = max(_MIN_GROWTH_MIB, 0 if leaking else _MIN_GROWTH_SHARE * first)
        if len(minima) < _BLOCKS or growth < min_growth:
            return None
        # A cache fills and levels off, or jumps once. A leak adds its share in every block.
        rises = [after - before for (_, before), (_, after) in itertools.pairwise(minima)]
        if (max(rises[-2:]) if leaking else min(rises)) < 0.3 * growth / len(rises):
            return None
        text = f"{self._what} grew steadily from {first:,.0f} to {last:,.0f} MiB in {duration(end - start)}."
        if free_mib is not None:
            text += f" At that rate it runs out in {duration(free_mib / growth * (end - start))}."
        return text
