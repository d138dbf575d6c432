"""Large buffers that are reused from step to step, to avoid page faults."""

import math
import weakref

import numpy as np
import torch
from torch import Tensor

_LINE = 64  # bytes in a cache line, and in the widest vector


class BufferPool:
    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def lease(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return `count` uninitialised elements, which go back to the pool when the last view of them dies."""
        if device.type != "cpu":  # torch's allocator for the device is such a pool already
            return torch.empty(count, dtype=dtype, device=device)
        size = count * dtype.itemsize
        try:
            raw = self._free.pop()
        except IndexError:
            raw = None
        if raw is None or len(raw) < size:
            del raw  # freed first, so that the old and the new never add up
            raw = aligned((size + size // 4 + _LINE,), np.uint8)
        loan = raw[: max(size, _LINE)]  # a new array, which the tensor's storage keeps alive
        weakref.finalize(loan, self._free.append, raw)
        return torch.from_numpy(loan).view(dtype)[:count]


def aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Return zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _LINE, np.uint8)  # on huge pages, and not touched until it is used
    return memory[-memory.ctypes.data % _LINE :][:size].view(dtype).reshape(shape)


def huge_zeros(*shape: int) -> Tensor:
    """Return float32 zeros on huge pages, for tables that are read at random."""
    return torch.from_numpy(aligned(shape, np.float32))
