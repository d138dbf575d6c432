"""What a running torch knows about its card. The module is handed in, and never imported here."""

from collections.abc import Callable
from typing import Any

from nerfkit.watch.records import Allocator


def gpu_uuid(torch: Any, device: Any) -> str:
    """As NVML spells it."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def allocator_reader(torch: Any, device: Any) -> Callable[[], Allocator]:
    """The counters live on the host, so reading them does not wait for the card."""

    def read() -> Allocator:
        stats = torch.cuda.memory_stats(device)
        allocated, reserved = (stats.get(f"{kind}_bytes.all.current") for kind in ("allocated", "reserved"))
        return Allocator(
            allocated and allocated >> 20, reserved and reserved >> 20, stats.get("num_alloc_retries")
        )

    return read
