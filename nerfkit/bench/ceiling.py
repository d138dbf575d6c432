"""This machine's peak rate for dense matrix products, which bounds the classic NeRF's speed."""

import time
from collections.abc import Callable

import torch

from nerfkit.compute.devices import DTYPES, has_precision, synchronize
from nerfkit.models.nerf.kernels.cpu.tiles import tile_product

_SECONDS = 1.0


def ceilings(device: torch.device) -> dict[str, float]:
    """Return the GFLOP/s of torch's matmul in each native precision, and on a CPU of our own float32 tile."""
    on_cpu = device.type == "cpu"
    shapes = [(4096, 256, 256), (2048,) * 3] if on_cpu else [(65_536, 256, 256), (8192,) * 3]
    results = {
        f"torch_{precision}": max(_torch_rate(device, dtype, *shape) for shape in shapes)
        for precision, dtype in DTYPES.items()
        if has_precision(device, precision)
    }
    if on_cpu:
        results["numba_fp32"] = _best_rate(tile_product)
    return results


def _torch_rate(device: torch.device, dtype: torch.dtype, rows: int, inner: int, columns: int) -> float:
    a, b = (torch.randn(shape, device=device).to(dtype) for shape in ((rows, inner), (inner, columns)))
    out = a.new_empty(rows, columns)

    def product() -> int:
        torch.mm(a, b, out=out)
        synchronize(device)
        return 2 * rows * inner * columns

    return _best_rate(product)


def _best_rate(work: Callable[[], int]) -> float:
    """Return the best GFLOP/s of `work`, which returns its FLOPs. The first call may compile, and is not timed."""
    work()
    best = 0.0
    end = time.perf_counter() + _SECONDS
    while (start := time.perf_counter()) < end:
        flops = work()
        best = max(best, flops / (time.perf_counter() - start) / 1e9)
    return best
