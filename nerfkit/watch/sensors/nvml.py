"""Read NVIDIA GPUs through NVML. Nothing here changes a setting or touches CUDA.

A driver that lacks a call says so only when it is made, so each sensor lists its calls, newest first.
"""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from nerfkit.watch.records import Gpu, reason_names

_MIB = 2**20
_GPU_MAX, _SLOWDOWN = 3, 1  # nvmlTemperatureThresholds_t
_POWER, _THERMAL = 0, 1  # nvmlPerfPolicyType_t
_MEMORY_TEMPERATURE, _POWER_CAP_NS, _THERMAL_NS = 82, 74, 75  # field IDs
# The field IDs of the SW thermal, HW thermal and power brake counters changed, and the old ones were reused.
# That was between nvidia-ml-py 13.580.65 and 13.580.82, so a driver between those two is not asked for them.
_OLD_COUNTERS, _NEW_COUNTERS = (251, 252, 253), (269, 270, 271)
_FIRST_OLD_DRIVER, _LAST_OLD_DRIVER, _FIRST_NEW_DRIVER = (575, 0), (580, 65), (580, 82)
# A MIG device answers the calls that start with these. Its parent GPU answers the rest.
_MIG_CALLS = "Name", "UUID", "MemoryInfo", "UtilizationRates", "ComputeRunning", "GraphicsRunning"
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by valueType


@dataclass(frozen=True)
class Driver:
    gpus: tuple["NvmlDevice", ...] = ()
    version: str | None = None
    cuda_major: int | None = None  # the newest CUDA that it runs
    problem: str | None = None  # why NVML cannot be used
    broken: bool = False  # there is a driver, and it does not work
    first_index: int = 0  # of the first GPU, as nvidia-smi numbers them


def open_driver(uuid: str | None = None) -> Driver:
    """Open every GPU, or the one with this UUID. NVML's indices need not be CUDA's, so they are never matched."""
    try:
        import pynvml
    except ImportError:
        return Driver(problem="the package nvidia-ml-py is not installed")
    try:
        pynvml.nvmlInit()
        version = pynvml.nvmlSystemGetDriverVersion()
        keys = [uuid] if uuid else range(pynvml.nvmlDeviceGetCount())
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Driver(problem="no NVIDIA driver is loaded")
    except pynvml.NVMLError as error:
        return Driver(problem=f"NVML fails to start: {error}", broken=True)
    cuda_major = None
    with contextlib.suppress(pynvml.NVMLError):
        cuda_major = pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    gpus = tuple(NvmlDevice(pynvml, key, release) for key in keys)
    first_index = gpus[0].index() if uuid else 0
    return Driver(gpus, version, cuda_major, first_index=first_index)


class NvmlDevice:
    def __init__(self, nvml: Any, key: str | int, driver: tuple[int, ...]) -> None:
        self._nvml = nvml
        self._key = key  # an index or a UUID
        self._handle: Any = None  # of the whole GPU
        self._mig_handle: Any = None  # the same, unless this is a MIG device
        self._fixed: dict[str, Any] = {}  # readings that never change
        new_counters = _NEW_COUNTERS if driver >= _FIRST_NEW_DRIVER else ()
        self._counters = _OLD_COUNTERS if _FIRST_OLD_DRIVER <= driver <= _LAST_OLD_DRIVER else new_counters
        self._failed: list[str] = []
        self._lost = self._answered = False  # in the current reading
        self._worked = False  # it has answered at some time

    def unreadable(self, reason: str) -> Gpu:
        return Gpu(self._fixed.get("name"), self._fixed.get("uuid"), failed=(f"all ({reason})",))

    def read(self) -> Gpu:
        nvml = self._nvml
        get = self._getter
        self._failed = []
        self._lost = self._answered = False
        if self._find_handle() is None:
            return Gpu(lost=self._lost, failed=("handle",))

        for key, calls in {
            "name": [get("Name")],
            "uuid": [get("UUID")],
            "max_sm_clock_mhz": [get("MaxClockInfo", nvml.NVML_CLOCK_SM)],
            "hottest": [get("TemperatureThreshold", _GPU_MAX), get("TemperatureThreshold", _SLOWDOWN)],
        }.items():
            if self._fixed.get(key) is None:
                self._fixed[key] = self._sensor(key, *calls)

        # A virtual GPU answers 0 for what it does not know.
        temperature = self._sensor("temperature_c", get("TemperatureV", 0), get("Temperature", 0)) or None
        headroom = self._sensor("headroom_c", get("MarginTemperature"))
        limit_c = self._fixed["hottest"] or 0
        if headroom is None and temperature and 40 < limit_c < 150:  # some GPUs give a margin as the limit
            headroom = limit_c - temperature
        max_clock = self._fixed["max_sm_clock_mhz"]
        clock = self._sensor("sm_clock_mhz", get("ClockInfo", nvml.NVML_CLOCK_SM))
        reasons = get("CurrentClocksEventReasons"), get("CurrentClocksThrottleReasons")
        mask = self._sensor("throttle_reasons", *reasons)
        memory = self._sensor("memory", get("MemoryInfo", nvml.nvmlMemory_v2), get("MemoryInfo"))
        busy = self._sensor("utilization_percent", get("UtilizationRates"))
        fields = self._fields([_MEMORY_TEMPERATURE, _POWER_CAP_NS, _THERMAL_NS, *self._counters])
        sw_ns, hw_ns, brake_ns = (fields.get(key) for key in self._counters or (None, None, None))

        def throttled_ns(name: str, policy: int, field: int) -> int | None:
            status = None if field in fields else self._sensor(name, get("ViolationStatus", policy))
            return fields.get(field) if status is None else status.violationTime

        thermal = throttled_ns("thermal_s", _THERMAL, _THERMAL_NS) if sw_ns is None else sw_ns + (hw_ns or 0)
        values = {
            "temperature_c": temperature,
            "headroom_c": headroom,
            "memory_temperature_c": fields.get(_MEMORY_TEMPERATURE) or None,
            "sm_clock_mhz": None if max_clock == 0 else clock,
            "max_sm_clock_mhz": max_clock or None,
            "throttle_reasons": None if mask is None else reason_names(mask),
            "thermal_s": _scaled(thermal, 1e9),
            "power_cap_s": _scaled(throttled_ns("power_cap_s", _POWER, _POWER_CAP_NS), 1e9),
            "power_brake_s": _scaled(brake_ns, 1e9),
            "fan_percent": self._sensor("fan_percent", get("FanSpeed")),
            "power_w": _scaled(self._sensor("power_w", get("PowerUsage")), 1e3),
            "power_limit_w": _scaled(self._sensor("power_limit_w", get("EnforcedPowerLimit")), 1e3),
            "utilization_percent": None if busy is None else busy.gpu,
            "processes": self._count_processes(),
        }
        if memory is not None:
            for part in ("used", "free", "total"):
                values[f"memory_{part}_mib"] = getattr(memory, part) // _MIB
        # A container that loses its GPU gets "Unknown Error" from every call, not "GPU is lost".
        lost = self._lost or (self._worked and not self._answered)
        self._worked |= self._answered
        return Gpu(self._fixed["name"], self._fixed["uuid"], **values, lost=lost, failed=tuple(self._failed))

    def capability(self) -> tuple[int, int] | None:
        """Return the CUDA compute capability, as (major, minor)."""
        return self._find_handle() and self._sensor("capability", self._getter("CudaComputeCapability"))

    def index(self) -> int:
        """Return the GPU's number in nvidia-smi, or 0 if that is not known."""
        return (self._find_handle() and self._sensor("index", self._getter("Index"))) or 0

    def _find_handle(self) -> Any:
        if self._handle is not None:
            return self._handle
        nvml = self._nvml
        if isinstance(self._key, int):
            calls = [partial(nvml.nvmlDeviceGetHandleByIndex, self._key)]
        else:  # torch gives a UUID without its prefix, and does not say whether it is a MIG device's
            uuids = self._key, self._key.replace("GPU-", "MIG-", 1)
            calls = [partial(nvml.nvmlDeviceGetHandleByUUID, uuid) for uuid in uuids]
        self._handle = self._mig_handle = self._sensor("handle", *calls)
        if self._handle is not None and isinstance(self._key, str):
            with contextlib.suppress(nvml.NVMLError):
                if nvml.nvmlDeviceIsMigDeviceHandle(self._mig_handle):
                    self._handle = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._mig_handle)
        return self._handle

    def _count_processes(self) -> int | None:
        """Count the compute processes. Windows lists desktop programs too, so graphics processes are left out."""
        calls = "ComputeRunningProcesses", "GraphicsRunningProcesses"
        get = self._getter
        compute, graphics = (self._sensor("processes", get(call), get(f"{call}_v2")) for call in calls)
        drawing = {process.pid for process in graphics or ()}
        return None if compute is None else sum(process.pid not in drawing for process in compute)

    def _sensor(self, name: str, *calls: Callable[[], Any]) -> Any:
        """Return the first answer of `calls`, or None. A sensor that fails, and is not just unsupported, is noted."""
        nvml = self._nvml
        unsupported = (
            nvml.NVML_ERROR_NOT_SUPPORTED,
            nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            nvml.NVML_ERROR_NO_PERMISSION,
            nvml.NVML_ERROR_INVALID_ARGUMENT,
            nvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
        )
        failed = False
        for call in calls:
            try:
                value = call()
            except nvml.NVMLError as error:
                self._lost |= error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)
                failed |= error.value not in unsupported
            except nvml.NVMLLibraryMismatchError:  # the driver is older than the call. Not an NVMLError.
                pass
            except Exception:  # such as a name that is not UTF-8. The other sensors are still read.
                failed = True
            else:
                self._answered = True
                return value
        if failed:
            self._failed.append(name)
        return None

    def _getter(self, name: str, *arguments: Any) -> Callable[[], Any]:
        handle = self._mig_handle if name.startswith(_MIG_CALLS) else self._handle
        return lambda: getattr(self._nvml, f"nvmlDeviceGet{name}")(handle, *arguments)

    def _fields(self, ids: list[int]) -> dict[int | None, int]:
        # The call succeeds even where single fields fail.
        fields = self._sensor("fields", self._getter("FieldValues", ids)) or ()
        good = [field for field in fields if field.nvmlReturn == 0 and field.valueType < len(_VALUE_MEMBERS)]
        return {field.fieldId: getattr(field.value, _VALUE_MEMBERS[field.valueType]) for field in good}


def _scaled(value: float | None, unit: float) -> float | None:
    return None if value is None else round(value / unit, 3)
