"""Summarise sensor readings over some samples, and put them into words."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from nerfkit.watch.records import Gpu, Sample

# Groups of NVML's throttle reasons.
THERMAL, HW_THERMAL = ("sw_thermal_slowdown", "hw_thermal_slowdown"), ("hw_thermal_slowdown",)
BRAKE, CAP, SLOWDOWN = ("hw_power_brake_slowdown",), ("sw_power_cap",), ("hw_slowdown",)

_BUSY_PERCENT, _SATURATED_PERCENT = 30, 80
# GPUs hold themselves to between 75 and 93 °C, most of them to 83 or more.
COOL_C, WARM_C, _HOT_C, _TOO_HOT_C = 60, 80, 83, 88
# Under their power limit, small server GPUs and laptops sustain as little as 40% of their top clock.
_FAR_BELOW, _BELOW, _IDLE_MHZ, _IDLE_STATE = 0.35, 0.5, 500, 5


def median_of(records: Iterable[object], name: str) -> float | None:
    """Return the median of a sensor's readings, or None if it gave none."""
    values = [value for record in records if (value := getattr(record, name, None)) is not None]
    return statistics.median(values) if values else None


def is_busy(gpu: Gpu) -> bool:
    """Return whether a GPU is busy. One that reports no utilisation counts as busy unless it says that it is idle."""
    if gpu.utilization_percent is None:
        return "gpu_idle" not in (gpu.throttle_reasons or ()) and (gpu.performance_state or 0) < _IDLE_STATE
    return gpu.utilization_percent >= _BUSY_PERCENT


def _has_power_to_spare(gpu: Gpu) -> bool:
    is_saturated = (gpu.utilization_percent or 0) >= _SATURATED_PERCENT
    return is_saturated and gpu.power_w is not None and gpu.power_w < 0.7 * (gpu.power_limit_w or 0)


def looks_throttled_by_heat(gpu: Gpu) -> bool:
    """Return whether a busy GPU's temperature shows throttling. Flags that deny it need more to outweigh them."""
    if gpu.temperature_c is None or not is_busy(gpu):
        return False
    if gpu.throttle_reasons is None and gpu.headroom_c is not None:
        return gpu.headroom_c <= 1
    is_straining = (gpu.fan_percent or 0) >= 90 or _has_power_to_spare(gpu)
    if gpu.throttle_reasons is None:
        return gpu.temperature_c >= (_HOT_C if is_straining else _TOO_HOT_C)
    return gpu.temperature_c >= _TOO_HOT_C and _has_power_to_spare(gpu)


def has_low_clock(gpu: Gpu) -> bool:
    """Return whether a GPU that has all the work it can do runs far below its clock. With less, that saves power."""
    if gpu.utilization_percent is None or gpu.utilization_percent < _SATURATED_PERCENT:
        return False
    if gpu.sm_clock_mhz is None:
        return (gpu.performance_state or 0) >= _IDLE_STATE
    if not gpu.max_sm_clock_mhz:
        return gpu.sm_clock_mhz < _IDLE_MHZ
    return gpu.sm_clock_mhz < (_BELOW if _has_power_to_spare(gpu) else _FAR_BELOW) * gpu.max_sm_clock_mhz


def is_unsound(gpu: Gpu) -> bool:
    """Return whether the readings show a fault, whatever the flags say."""
    return looks_throttled_by_heat(gpu) or has_low_clock(gpu)


def has_impossible_power(gpu: Gpu) -> bool:
    return bool(gpu.power_w and gpu.power_limit_w and gpu.power_w > 1.5 * gpu.power_limit_w + 50)


def is_cool(gpu: Gpu) -> bool:
    return (
        gpu.temperature_c is not None
        and gpu.temperature_c < COOL_C
        and (gpu.memory_temperature_c or 0) < WARM_C
    )


def free_share(gpu: Gpu) -> float | None:
    """Return the share of memory that is free. What is used would mislead: old drivers count their own reservation."""
    total, free = gpu.memory_total_mib, gpu.memory_free_mib
    if free is None and total and gpu.memory_used_mib is not None:
        free = total - gpu.memory_used_mib
    return free / total if total and free is not None else None


def nearly_full(gpu: Gpu) -> bool:
    free = free_share(gpu)
    return free is not None and free < 0.01


class History:
    """Holds the readings of one GPU over some samples."""

    def __init__(self, samples: Sequence[Sample], index: int) -> None:
        having = [sample for sample in samples if index < len(sample.gpus)]
        self.readings = [sample.gpus[index] for sample in having]
        self._times = [sample.t for sample in having]

    def median(self, name: str) -> float | None:
        return median_of(self.readings, name)

    def showing(self, reasons: tuple[str, ...]) -> list[Gpu]:
        return [gpu for gpu in self.readings if set(reasons) & set(gpu.throttle_reasons or ())]

    def mostly(self, test: Callable[[Gpu], bool], least: float) -> Gpu | None:
        """Return the latest reading that passes a test, if this share of them do."""
        passing = list(filter(test, self.readings))
        return passing[-1] if passing and len(passing) >= least * len(self.readings) else None

    def throttled_share(self, reasons: tuple[str, ...], counter: str | None = None) -> float:
        """Return the share of the time that the GPU was throttled. A counter sees what falls between samples."""
        share = len(self.showing(reasons)) / max(1, len(self.readings))
        if counter and len(self.readings) > 1 and self._times[-1] > self._times[0]:
            first, last = getattr(self.readings[0], counter), getattr(self.readings[-1], counter)
            if first is not None and last is not None:
                share = max(share, (last - first) / (self._times[-1] - self._times[0]))
        return share

    def example(self, reasons: tuple[str, ...]) -> Gpu:
        """Return the latest reading that shows one of `reasons`, or else the latest."""
        return (self.showing(reasons) or self.readings)[-1]


def _listed(*parts: str | bool | None) -> str:
    known = [part for part in parts if isinstance(part, str)]
    return f": {', '.join(known)}." if known else "."


def _clock(gpu: Gpu, usual: float | None) -> str | None:
    if gpu.sm_clock_mhz is None:
        return None
    top = usual if usual and usual > gpu.sm_clock_mhz else gpu.max_sm_clock_mhz
    return f"clock {gpu.sm_clock_mhz:,.0f}{f' of {top:,.0f}' if top else ''} MHz"


def _power(gpu: Gpu) -> str | None:
    if gpu.power_w is None:
        return None
    return f"{gpu.power_w:.0f}{f' of {gpu.power_limit_w:.0f}' if gpu.power_limit_w else ''} W"


def _temperature(gpu: Gpu) -> str | None:
    return None if gpu.temperature_c is None else f"{gpu.temperature_c:.0f} °C"


def thermal_text(index: int, gpu: Gpu, usual_mhz: float | None) -> str:
    memory = gpu.memory_temperature_c is not None and f"memory {gpu.memory_temperature_c:.0f} °C"
    fan = gpu.fan_percent is not None and f"fan {gpu.fan_percent:.0f}%"
    readings = _listed(_temperature(gpu), memory, fan, _clock(gpu, usual_mhz))
    text = f"GPU {index} is thermally throttled{readings}{_impossible(gpu)}"
    if gpu.headroom_c is not None and gpu.headroom_c > 10 and not memory:
        text += f" The core is {gpu.headroom_c:.0f} °C below its limit, so the memory may be what is hot."
    return text


def heat_text(index: int, gpu: Gpu, usual_mhz: float | None) -> str:
    fan = gpu.fan_percent is not None and f"fan {gpu.fan_percent:.0f}%"
    readings = _listed(_temperature(gpu), fan, _power(gpu), _clock(gpu, usual_mhz))
    return f"GPU {index} is busy, and hot enough to be thermally throttled{readings}"


def low_clock_text(index: int, gpu: Gpu, usual_mhz: float | None) -> str:
    state = gpu.sm_clock_mhz is None and f"performance state P{gpu.performance_state}"
    readings = _listed(_clock(gpu, usual_mhz), state, _power(gpu), _temperature(gpu))
    return f"GPU {index} is {gpu.utilization_percent:.0f}% busy, and far below its clock{readings}{_impossible(gpu)}"


def _impossible(gpu: Gpu) -> str:
    return f" {_power(gpu)} is impossible, so the power sensor is wrong." if has_impossible_power(gpu) else ""


def brake_text(index: int, gpu: Gpu, usual_mhz: float | None) -> str:
    readings = _listed(_clock(gpu, usual_mhz), _power(gpu), _temperature(gpu))
    return f"GPU {index} is held by an external power brake{readings}"


def slowdown_text(index: int, gpu: Gpu, usual_mhz: float | None) -> str:
    readings = _listed(_clock(gpu, usual_mhz), _power(gpu), _temperature(gpu))
    return f"GPU {index}'s hardware has cut its clock{readings}"


def cap_text(index: int, gpu: Gpu, usual_mhz: float | None = None) -> str:
    return (
        f"GPU {index} is held to its power limit"
        + _listed(_power(gpu), _clock(gpu, usual_mhz))
        + _impossible(gpu)
    )


def memory_text(index: int, gpu: Gpu) -> str:
    total = gpu.memory_total_mib or 0
    return f"GPU {index} has {(free_share(gpu) or 0) * total:,.0f} of {total:,.0f} MiB free."


def lost_text(index: int) -> str:
    return f"GPU {index} no longer answers the driver."
