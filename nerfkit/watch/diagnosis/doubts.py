"""Gaps in the evidence. With any of them, a verdict without a fault is UNKNOWN rather than OK."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nerfkit.watch.diagnosis.readings import WARM_C, is_busy
from nerfkit.watch.records import Gpu, Sample

COLLECT = "While it trains, save `nvidia-smi -q` and give that to `nerfkit doctor`, or use `nerfkit watch -- COMMAND`."
_FULL_POWER = 0.8  # a share of the power limit
_FULL_CLOCK, _LOW_CLOCK = 0.7, 0.5  # shares of the max clock


class Doubt(NamedTuple):
    gap: str  # what the evidence does not show
    advice: str  # what to collect

    def __str__(self) -> str:
        return f"{self.gap} {self.advice}"


def gpu_doubts(samples: Sequence[Sample], indices: Sequence[int], advice: str = COLLECT) -> Iterator[Doubt]:
    """Yield the reasons why these samples do not show that the GPUs are healthy under load."""
    readings = {
        index: {each.gpus[index] for each in samples if index < len(each.gpus)} - {Gpu()} for index in indices
    }
    busy = {index: list(filter(is_busy, gpus)) for index, gpus in readings.items()}
    if not any(readings.values()):
        yield Doubt("There are no readings of the GPU.", advice)
    elif not any(busy.values()):
        yield Doubt("No GPU was busy, and throttling shows only under load.", advice)
    for index, gpus in busy.items():
        if gpus and sum(map(_shows_health, gpus)) < len(gpus) / 2:
            lacks = "throttle reasons" if any(gpu.throttle_reasons is None for gpu in gpus) else "full clock"
            gap = f"GPU {index} shows no {lacks}, and its other readings do not rule throttling out."
            yield Doubt(gap, advice)


def _shows_health(gpu: Gpu) -> bool:
    clock = gpu.sm_clock_mhz / gpu.max_sm_clock_mhz if gpu.sm_clock_mhz and gpu.max_sm_clock_mhz else None
    is_at_limit = bool(gpu.power_w and gpu.power_limit_w and gpu.power_w >= _FULL_POWER * gpu.power_limit_w)
    if gpu.throttle_reasons is not None:
        return clock is None or clock >= _LOW_CLOCK or is_at_limit
    if clock is not None:
        return clock >= _FULL_CLOCK
    return is_at_limit and gpu.temperature_c is not None and gpu.temperature_c < WARM_C
