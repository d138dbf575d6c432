"""Read what a running torch knows about its GPU. The torch module is passed in, and never imported here."""

from collections.abc import Callable
from typing import Any

from nerfkit.watch.records import Allocator


def gpu_uuid(torch: Any, device: Any) -> str:
    """Return the device's UUID as NVML spells it."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def allocator_reader(torch: Any, device: Any) -> Callable[[], Allocator]:
    """Return a function that reads the CUDA allocator's counters, which does not synchronise the GPU."""

    def read() -> Allocator:
        stats = torch.cuda.memory_stats(device)
        allocated, reserved = (stats.get(f"{kind}_bytes.all.current") for kind in ("allocated", "reserved"))
        retries = stats.get("num_alloc_retries")
        return Allocator(allocated and allocated >> 20, reserved and reserved >> 20, retries)

    return read
