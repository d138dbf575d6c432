"""Choosing the splat model's kernels for a backend. Triton is imported only once a GPU has passed its self-test."""

import torch

from nerfkit.compute.backend import Backend, Requirements
from nerfkit.compute.self_test.checks import SelfTestConfig

from .cpu import rasteriser as cpu
from .rasteriser import Rasteriser
from .reference import TorchRasteriser

SELF_TEST = SelfTestConfig(f"{__package__}.cuda.self_test", ())


def requirements() -> Requirements:
    def kernel_name(device: torch.device, precision: str, uses_triton: bool) -> str:
        if uses_triton:
            return "Triton kernels"
        return "Numba kernels" if device.type == "cpu" else "plain torch (far slower than the CPU's kernels)"

    return Requirements(kernel_name=kernel_name, self_test=SELF_TEST, is_float32=True)


def new_rasteriser(backend: Backend) -> Rasteriser:
    if backend.uses_triton:
        from .cuda.rasteriser import TritonRasteriser

        return TritonRasteriser(backend.work)
    return (cpu.CpuRasteriser if _uses_numba(backend) else TorchRasteriser)(backend.work)


def warm_up(backend: Backend, fused: bool) -> None:
    """Compile or load the kernels now, so that no clock counts it. The self-test has compiled Triton's."""
    if _uses_numba(backend):
        cpu.warm_up(backend.is_training, fused)


def _uses_numba(backend: Backend) -> bool:
    return backend.device.type == "cpu" and not (backend.is_reference or backend.uses_triton)
