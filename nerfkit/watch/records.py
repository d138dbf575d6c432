"""What the watchdog records. The diagnosis sees nothing else, so a replay finds what the live run found.

A sensor gives a reading, is not supported (None), or failed (None, and named in `failed`).
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

REASON_BITS = {
    0x1: "gpu_idle",
    0x2: "applications_clocks_setting",
    0x4: "sw_power_cap",
    0x8: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal_slowdown",
    0x40: "hw_thermal_slowdown",
    0x80: "hw_power_brake_slowdown",
    0x100: "display_clock_setting",
    0x200: "board_limit",
    0x400: "reliability",
}


class WatchError(ValueError):
    """A file cannot be diagnosed. The message names it and the cause."""


def reason_names(mask: int) -> tuple[str, ...]:
    bits = [1 << place for place in range(mask.bit_length()) if mask >> place & 1]
    return tuple(REASON_BITS.get(bit, f"unknown_{bit:#x}") for bit in bits)


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str | None = None
    uuid: str | None = None
    temperature_c: float | None = None
    headroom_c: float | None = None  # below the highest operating temperature; falls as the GPU heats
    memory_temperature_c: float | None = None
    sm_clock_mhz: float | None = None
    max_sm_clock_mhz: float | None = None
    throttle_reasons: tuple[str, ...] | None = None
    # Seconds throttled since the driver loaded. Only differences mean much.
    thermal_s: float | None = None
    power_cap_s: float | None = None
    power_brake_s: float | None = None
    fan_percent: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    utilization_percent: float | None = None
    memory_used_mib: float | None = None
    memory_free_mib: float | None = None
    memory_total_mib: float | None = None
    processes: int | None = None  # that compute. Counted, because a container's PIDs are not the driver's
    lost: bool = False
    failed: tuple[str, ...] = ()
    performance_state: int | None = None  # from 0 at full speed to 8 or more at rest. Only a table needs it.


@dataclass(frozen=True, slots=True)
class Host:
    """Holds the host's readings. Rates are since the sample before, and count cores: 2.0 is two cores kept busy."""

    cores: int | None = None  # that this process may use
    own_cores: float | None = None  # used by this process and its children
    other_cores: float | None = None
    steal_cores: float | None = None  # taken by the hypervisor
    waiting_cores: float | None = None  # this process's threads that were ready and had no core
    quota_cores: float | None = None
    quota_share: float | None = None  # of the scheduler's periods in which the quota ran out
    thermal_share: float | None = None  # of the time that the processor was throttled for heat
    cpu_pressure: float | None = None  # the share of time in which some task stalled on each
    memory_pressure: float | None = None
    io_pressure: float | None = None
    memory_own_mib: float | None = None
    memory_available_mib: float | None = None
    memory_total_mib: float | None = None
    failed: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Allocator:
    """Holds the counters of torch's CUDA allocator."""

    allocated_mib: float | None = None
    reserved_mib: float | None = None
    retries: int | None = None
    failed: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Rank:
    """Holds what one of several ranks reports of its recent steps."""

    host: str
    own_s: float  # of a step, less the time spent waiting for the others
    samples: float  # in a step
    # What its own sensors would blame.
    cause: str | None = None
    evidence: str | None = None
    advice: str | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    t: float  # seconds since the session began
    step: int | None = None  # the last one done; None where no trainer reports steps
    # The steps that ended since the sample before, with their seconds and their work.
    steps: int = 0
    busy_s: float = 0.0
    samples: float = 0.0
    flops: float = 0.0
    phases: Mapping[str, float] = field(default_factory=dict)  # seconds of `busy_s`
    pauses: Mapping[str, float] = field(default_factory=dict)  # seconds since the sample before, by reason
    gpus: tuple[Gpu, ...] = ()
    host: Host = Host()
    allocator: Allocator | None = None
    ranks: tuple[Rank, ...] = ()  # if they have reported since the sample before
    total_steps: int | None = None  # of the run, where only its output says


@dataclass(frozen=True, slots=True)
class Pace:
    """Describes a speed by the seconds and the work of one step."""

    step_s: float
    work: float  # FLOP where they are counted, else samples, else 1


@dataclass(frozen=True, slots=True)
class Session:
    """Holds what is known before the first sample. A resumed run begins a new session."""

    started: float = 0.0  # Unix time
    total_steps: int | None = None
    seconds_allowed: float | None = None
    on_gpu: bool | None = None  # False keeps the GPUs from being blamed; None if it is not known
    # The settings that make a step cost other than the Easyship workload's. None for another trainer.
    differences: tuple[str, ...] | None = None
    saved: Pace | None = None  # this machine's saved benchmark, if it is of the same workload
    grows: bool = False  # its steps get heavier by design, which is therefore no finding
    fallback: str | None = None  # the warning, if the run's GPU could not use the Triton kernels
    device: str | None = None  # its name, in one of our own runs

    def gpu_indices(self, sample: Sample) -> list[int]:
        """Return the indices of the sample's GPUs that can slow this run. A run's own GPU is the last."""
        indices = list(range(len(sample.gpus)))
        return indices if self.on_gpu is None else indices[-1:] if self.on_gpu else []
