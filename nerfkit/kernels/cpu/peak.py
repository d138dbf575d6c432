"""The register tile on dense data in the cache: the most that the CPU kernels can reach."""

import numpy as np
import torch

from nerfkit.host.jit import kernel
from nerfkit.host.threads import on_every_thread, thread_count
from nerfkit.kernels.cpu.tiles import PANEL, ROWS, forward_tile

_UNITS, _REPEATS = 256, 40_000


def tile_product() -> int:
    """Keep every thread multiplying for a moment, and return the count of operations."""

    def share(thread: int) -> None:
        rows, panel = torch.ones(ROWS, _UNITS + PANEL), torch.ones(_UNITS, PANEL)  # torch aligns them
        _repeat(rows.numpy(), np.arange(_UNITS, dtype=np.int32), panel.numpy())

    return len(on_every_thread(share, thread_count())) * _REPEATS * 2 * ROWS * _UNITS * PANEL


@kernel
def _repeat(rows: np.ndarray, units: np.ndarray, panel: np.ndarray) -> None:
    x, listed, weights = np.int64(rows.ctypes.data), np.int64(units.ctypes.data), np.int64(panel.ctypes.data)
    for _ in range(_REPEATS):
        forward_tile(x, rows.shape[1], listed, len(units), weights, weights, 1, x + 4 * len(units))
