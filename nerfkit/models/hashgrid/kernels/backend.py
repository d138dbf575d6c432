"""Choosing the hash model's kernels for a backend. Triton is imported only once a GPU has passed its self-test."""

import torch

from nerfkit.compute.backend import Backend, Requirements
from nerfkit.compute.devices import DTYPES
from nerfkit.compute.self_test.checks import SelfTestConfig
from nerfkit.compute.vectors import HAS_INT16
from nerfkit.rays.kernels import cpu as cpu_pixels
from nerfkit.rays.kernels.types import PIXELS_CHECK

from .cpu.renderer import CpuHashRenderer
from .cpu.warm_up import warm_up_queries, warm_up_step
from .reference.renderer import TorchHashRenderer
from .renderer import HashRenderer
from .types import NETWORK_CHECK, RMSPROP_CHECK, TUNED, HashNet, HashShape

SELF_TEST = SelfTestConfig(f"{__package__}.cuda.self_test", (PIXELS_CHECK, NETWORK_CHECK, RMSPROP_CHECK))
_RAY_BYTES, _SAMPLE_FLOATS = 32_768, 512  # of plain torch, which needs the most


def requirements(shape: HashShape) -> Requirements:
    def kernel_name(device: torch.device, precision: str, uses_triton: bool) -> str:
        if shape != TUNED:
            tuned = f"{TUNED.levels} levels of {TUNED.features} features, and a width of {TUNED.width}"
            return f"plain torch (far slower: the tuned kernels take only {tuned})"
        if uses_triton:
            return "Triton kernels"
        return "Numba kernels" if device.type == "cpu" else "plain torch"

    floats = max(_SAMPLE_FLOATS, shape.levels * (5 * shape.features + 24) + 2 * shape.width)
    return Requirements(
        _RAY_BYTES,
        floats,
        kernel_name,
        SELF_TEST if shape == TUNED else None,
        has_int16=shape == TUNED and HAS_INT16,
    )


def is_tuned(backend: Backend, shape: HashShape) -> bool:
    """Tell whether a model of this shape gets compiled kernels, where the device has any."""
    return shape == TUNED and not backend.is_reference


def uses_numba(backend: Backend, shape: HashShape) -> bool:
    return is_tuned(backend, shape) and backend.device.type == "cpu" and not backend.uses_triton


def new_renderer(backend: Backend, net: HashNet, differentiable: bool = False) -> HashRenderer:
    """Bind the backend's kernels to `net`. Only the plain ones render `differentiable` images."""
    if backend.budget and backend.graphs and not differentiable:
        from .cuda.renderer import TritonHashRenderer

        parts = backend.chunks, backend.budget, backend.graphs, backend.replaced
        return TritonHashRenderer(net, DTYPES[backend.precision], *parts)
    if uses_numba(backend, net.shape) and not differentiable:
        return CpuHashRenderer(net, backend.work, is_int16=backend.precision == "int16")
    return TorchHashRenderer(net, backend.work, backend.chunks)


def warm_up(backend: Backend, shape: HashShape, fused: bool, refines_poses: bool) -> None:
    """Compile or load the kernels now, so that no clock counts it. The self-test has compiled Triton's."""
    if backend.is_training and is_tuned(backend, shape) and not fused:
        cpu_pixels.warm_up()
    if uses_numba(backend, shape):
        is_int16 = backend.precision == "int16"
        if backend.is_training:
            warm_up_step(is_int16, fused, refines_poses)
        warm_up_queries(is_int16)
