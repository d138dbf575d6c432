"""Process-wide tuning, and facts about the machine."""

import contextlib
import ctypes
import platform
import re
import sys
from pathlib import Path

import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # malloc.h


def tune_process() -> None:
    """Apply settings that help every backend. They affect the whole process, so only commands call this."""
    # Adam's state for a dead unit decays into denormals, which many CPUs handle slowly.
    # Threads inherit the flag, so it is set before any start.
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands large buffers back to the kernel, which clears them again every step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"(?m)^model name[^:\n]*:(.*)", info.read_text()) if info.exists() else None
    return found[1].strip() if found else platform.processor() or platform.machine()


def peak_memory_bytes() -> int:
    """Return the most resident memory that this process has held."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_memory_bytes() -> int:
    """Return the memory that this process could still allocate, within its container's limit."""
    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limit = int(Path("/sys/fs/cgroup", name).read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
    return max(free, 0)
