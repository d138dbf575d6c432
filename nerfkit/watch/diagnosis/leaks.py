"""Detect memory that grows steadily."""

import itertools
from collections import deque

from nerfkit.watch.findings import duration

_SCALES_S = (20, 600)  # one for a fast leak, one for a slow
_BLOCKS = 7
_LEAST_GROWTH_MIB, _LEAST_GROWTH_SHARE = 64, 0.03


class Leak:
    """Follows the minimum of a memory reading in each block of time, which temporary buffers do not move."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._floors = {scale: deque[tuple[float, float]](maxlen=_BLOCKS) for scale in _SCALES_S}
        self._open: dict[int, tuple[float, float]] = {}  # each scale's unfinished block: its start and floor
        self._evidence: dict[int, str | None] = {}

    def update(self, t: float, used_mib: float, free_mib: float | None) -> str | None:
        """Take a reading, and return the evidence while there is a leak."""
        for scale, floors in self._floors.items():
            start, floor = self._open.get(scale, (t, used_mib))
            if t - start >= scale:
                floors.append((start, floor))
                self._evidence[scale] = self._judge(floors, free_mib, bool(self._evidence.get(scale)))
                start, floor = t, used_mib
            self._open[scale] = start, min(floor, used_mib)
        return next(filter(None, self._evidence.values()), None)

    def _judge(self, floors: deque[tuple[float, float]], free_mib: float | None, known: bool) -> str | None:
        (start, first), (end, last) = floors[0], floors[-1]
        growth = last - first
        least_growth = max(_LEAST_GROWTH_MIB, 0 if known else _LEAST_GROWTH_SHARE * first)
        if len(floors) < _BLOCKS or growth < least_growth:
            return None
        # A cache fills and levels off, or jumps once. A leak adds its share in every block.
        rises = [after - before for (_, before), (_, after) in itertools.pairwise(floors)]
        if (max(rises[-2:]) if known else min(rises)) < 0.3 * growth / len(rises):
            return None
        text = f"{self._what} grew steadily from {first:,.0f} to {last:,.0f} MiB in {duration(end - start)}."
        if free_mib is not None:
            text += f" At that rate it runs out in {duration(free_mib / growth * (end - start))}."
        return text
