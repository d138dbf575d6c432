"""Process-wide tuning, and facts about the machine."""

import ctypes
import logging
import platform
import re
import sys
from pathlib import Path

import psutil
import torch

from nerfkit.host.threads import thread_count

log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # malloc.h


def tune_process() -> None:
    """Apply settings that help every backend. They affect the whole process, so only commands call this."""
    # Adam's state for a dead unit decays into denormals, which many CPUs handle slowly.
    # Threads inherit the flag, so it is set before any start.
    torch.set_flush_denormal(True)
    if (threads := thread_count()) < torch.get_num_threads():
        log.info("Using %d of %d cores, because of a CPU quota.", threads, torch.get_num_threads())
        torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands large buffers back to the kernel, which clears them again every step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def trim_heap() -> None:
    """Hand back the freed memory that `tune_process` has glibc keep. Buffers of over 32 MB could not use it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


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
