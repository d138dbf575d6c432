"""Large buffers that outlive a step, so that their pages are touched for the first time only once."""

import weakref

import numpy as np
import torch
from torch import Tensor

_LINE = 64  # bytes in a cache line, and in the widest vector


class Lease:
    """A loan of `tensor`, which goes back to its pool when this object dies."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class BufferPool:
    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def lease(self, count: int, dtype: torch.dtype, device: torch.device) -> Lease:
        """`count` uninitialised elements."""
        if device.type != "cpu":  # torch's allocator for the device is such a pool already
            return Lease(torch.empty(count, dtype=dtype, device=device))
        size = count * dtype.itemsize
        try:
            raw = self._free.pop()
        except IndexError:
            raw = None
        if raw is None or len(raw) < size:
            del raw  # freed first, so that the old and the new never add up
            raw = _allocate(size + size // 4)
        lease = Lease(raw[:size].view(dtype))
        weakref.finalize(lease, self._free.append, raw)
        return lease


def _allocate(size: int) -> Tensor:
    # Through NumPy, which asks the kernel for huge pages.
    memory = np.empty(size + 2 * _LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _LINE :])
