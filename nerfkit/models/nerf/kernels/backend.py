"""Choosing the classic model's kernels for a backend. Triton is imported only once a GPU has passed its self-test."""

import functools
import math

import torch

from nerfkit.cameras.rays import Rays
from nerfkit.compute import cpu_adam, devices
from nerfkit.compute.backend import Backend, Requirements
from nerfkit.compute.cpu_adam import CpuAdam
from nerfkit.compute.devices import DTYPES, has_precision
from nerfkit.compute.optimizers import DenseAdam
from nerfkit.compute.self_test.checks import SelfTestConfig
from nerfkit.rays.kernels.types import PIXELS_CHECK
from nerfkit.rays.sampler import SAMPLE_BYTES, plain_max_samples
from nerfkit.rays.samples import RaySamples

from . import blocked, reference, types
from .autotune import speed_ratio
from .cpu import network as cpu
from .cpu.renderer import CpuNerfRenderer
from .renderer import NerfRenderer
from .types import Kernel, Network

OPAQUE = -math.log(1e-4)
"""The tuned kernels stop a ray at this optical thickness, where its transmittance is 1e-4."""
SELF_TEST = SelfTestConfig(f"{__package__}.cuda.self_test", (PIXELS_CHECK, *types.REPLACEABLE))
_CPU_BLOCK, _GPU_BLOCK = 4096, 65_536


def requirements(
    network: Network, counts: tuple[int, int], training: bool, refines_poses: bool
) -> Requirements:
    """`network` is the model's largest, on the CPU. `counts` are N_samples and N_importance."""

    def kernel_name(device: torch.device, precision: str, uses_triton: bool) -> str:
        if uses_triton:
            return "Triton kernels and cuBLAS"
        return "plain torch" if refines_poses else _tuned(device, precision)[0]

    def fp32_speedup() -> float:
        host = torch.device("cpu")
        return speed_ratio(_tuned(host, "fp32")[1], _tuned(host, "bf16")[1], network)

    return Requirements(
        ray_bytes=SAMPLE_BYTES * sum(counts),
        sample_floats=2 * sum(len(layer.bias) for layer in network.layers()),
        kernel_name=kernel_name,
        self_test=SELF_TEST._replace(sizes=counts) if training and not refines_poses else None,
        fp32_speedup=fp32_speedup,
    )


class NerfKernels:
    """The fastest renderer for each kind of work. Only the `plain` one gives the samples' positions a gradient."""

    def __init__(self, backend: Backend, refines_poses: bool) -> None:
        self._device = backend.device
        dtype = DTYPES[backend.precision]
        opaque = math.inf if backend.is_reference else OPAQUE
        kernel = functools.partial(reference.query_network, dtype=dtype, opaque=opaque)
        self.plain = NerfRenderer(kernel, backend.work, plain_max_samples(backend.device))
        self.for_images = self.plain
        if not (backend.is_reference or refines_poses):
            kind = CpuNerfRenderer if backend.device.type == "cpu" else NerfRenderer
            self.for_images = kind(_tuned(backend.device, backend.precision)[1], backend.work)
            self.for_images.image_block = _CPU_BLOCK if backend.device.type == "cpu" else _GPU_BLOCK
        self.for_training = self.for_images
        is_on_numba = isinstance(self.for_images, CpuNerfRenderer) and not backend.uses_triton
        self.adam = CpuAdam if is_on_numba else DenseAdam
        if backend.budget:
            from .cuda.renderer import TritonNerfRenderer

            tuned = self.for_images.kernel
            self.for_training = TritonNerfRenderer(tuned, backend.budget, dtype, backend.replaced)

    def warm_up(self, network: Network) -> None:
        """Compile or load the kernels now, so that no clock counts it. The self-test has compiled Triton's."""
        kernels = self.for_images
        ones = torch.ones(1, 3, device=self._device)
        rays, cells = Rays(ones, ones), torch.ones(1, 1, 1, dtype=torch.bool, device=self._device)
        kernels.occupied(cells, ones[0], 1.0, rays, ones[None])
        kernels.fine_depths(ones, ones, kernels.uniforms(0, ones[0, :1].long()))
        network = network.map(lambda each: each.detach().requires_grad_())
        with torch.enable_grad():
            kernels.render(network, RaySamples(rays, ones, ones, ones > 0, ones), 0).colour.sum().backward()
        if self.adam is CpuAdam:
            cpu_adam.warm_up()
        devices.synchronize(self._device)


def _tuned(device: torch.device, precision: str) -> tuple[str, Kernel]:
    if device.type == "cpu" and (precision == "fp32" or (precision == "bf16" and devices.suits_bf16_tiles())):
        return "Numba kernels", functools.partial(cpu.query_network, opaque=OPAQUE, dtype=DTYPES[precision])
    rows = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
    blocking = blocked.Blocking(DTYPES[precision], rows, emulate=not has_precision(device, precision))
    kernel = functools.partial(blocked.query_network, opaque=OPAQUE, blocking=blocking)
    return "blocked torch products", kernel
