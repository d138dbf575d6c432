"""The memory and the cores that this process may use, which can be far less than the machine has."""

import contextlib
import functools
import math

import psutil

from nerfkit.errors import InputError
from nerfkit.watch.sensors.cgroups import Cgroups

_UNREADABLE = OSError, ValueError, LookupError, ZeroDivisionError
# cuBLAS, Triton, MPS, OpenCV, C++ and the CPU's allocator each word this error differently.
_OUT_OF_MEMORY = (
    *("out of memory", "cublas_status_alloc_failed", "allocate memory", "not enough memory"),
    *("insufficient memory", "bad_alloc"),
)


def free_memory_bytes() -> int:
    """Return the memory that this process could still allocate, within its cgroups and its `ulimit`."""
    machine = psutil.virtual_memory()
    free: float = machine.available
    with contextlib.suppress(*_UNREADABLE):
        free = Cgroups().memory(free, machine.total)[0]
    return int(max(min(free, free_address_space()), 0))


def free_address_space() -> float:
    """Return the bytes that `ulimit -v` and `ulimit -d` still allow. The first counts mapped files too."""
    free = math.inf
    for name, used in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")) if psutil.LINUX else ():
        if (limit := psutil.Process().rlimit(getattr(psutil, name))[0]) >= 0:
            free = min(free, limit - getattr(psutil.Process().memory_info(), used))
    return free


def require_memory(size: float, purpose: str, advice: str) -> None:
    """Refuse to allocate more than is free. Linux would grant it, and kill the process once it was used."""
    if size > (free := free_memory_bytes()):
        raise InputError(
            f"{purpose} needs {size / 1e9:.3g} GB of memory, and {free / 1e9:.3g} GB is free. {advice}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    has_known_message = any(words in str(error).lower() for words in _OUT_OF_MEMORY)
    return has_known_message or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


@functools.cache
def quota_cores() -> int | None:
    """Return the count of threads that a CPU quota keeps busy, or None if there is no quota."""
    with contextlib.suppress(*_UNREADABLE):
        if quota := Cgroups().quota_cores():
            return math.ceil(quota)
    return None
