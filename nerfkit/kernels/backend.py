"""Which kernels run, on what, in which precision."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from nerfkit.config.settings import ComputeSettings
from nerfkit.kernels import blocked
from nerfkit.kernels.cpu import network as cpu
from nerfkit.kernels.devices import DTYPES, choose_device, hardware_name, has_precision, synchronize
from nerfkit.kernels.reference import network as reference
from nerfkit.kernels.types import Network, Samples, Shaded, Work

OPAQUE = -math.log(1e-4)
"""The tuned path leaves a ray at this optical thickness, where 1e-4 of its light is left."""

_CPU_BLOCK, _GPU_BLOCK = 4096, 65_536
# Plain torch is fastest on a CPU in pieces whose buffers the allocator reuses.
_CPU_REFERENCE_SAMPLES = 8192


@dataclass(frozen=True)
class Backend:
    device: torch.device
    precision: str
    is_reference: bool
    description: str
    rays_in_flight: int
    samples_in_flight: int
    kernel: Callable[[Network, Samples, Work], Shaded]
    work: Work = field(default_factory=Work)

    @property
    def hardware(self) -> str:
        return f"{self.device.type} ({hardware_name(self.device)})"

    def shade(self, network: Network, samples: Samples) -> Shaded:
        """Density and colour, differentiable in the network's weights. Adds to `work`."""
        return self.kernel(network, samples, self.work)

    def warm_up(self, network: Network, coordinates: int) -> None:
        """Compile or load the kernels now, so that no clock counts it. Gradients are left alone."""
        ones = torch.ones(1, coordinates, device=self.device)
        samples = Samples(ones, ones[:, 0], ones[:, 0], ones[:, 0].long(), ones[:, :3])
        shaded = self.kernel(network, samples, Work())
        torch.autograd.grad(shaded.density.sum() + shaded.colour.sum(), network.density.bias)
        synchronize(self.device)


def choose_backend(compute: ComputeSettings) -> Backend:
    device, place = choose_device(compute.device)
    on_cpu, is_reference, samples = device.type == "cpu", compute.backend == "reference", compute.netchunk
    precision, note = compute.precision, ""
    if precision == "auto":
        precision = "bf16" if not is_reference and has_precision(device, "bf16") else "fp32"
        note = " (this hardware has no bfloat16)" if precision == "fp32" and not is_reference else ""
    native = has_precision(device, precision)
    if not native:
        note = " (emulated on this hardware, which is slower than fp32)"

    kernel: Callable[[Network, Samples, Work], Shaded]
    if is_reference:
        name, kernel = "reference backend", functools.partial(reference.shade, dtype=DTYPES[precision])
        samples = min(samples, _CPU_REFERENCE_SAMPLES) if on_cpu else samples
    elif on_cpu and precision == "fp32":
        name, kernel = "Numba kernels", functools.partial(cpu.shade, opaque=OPAQUE)
    else:
        blocking = blocked.Blocking(DTYPES[precision], _CPU_BLOCK if on_cpu else _GPU_BLOCK, not native)
        name, kernel = (
            "blocked torch products",
            functools.partial(blocked.shade, opaque=OPAQUE, blocking=blocking),
        )
    description = f"{place}, {name}, {precision}{note}"
    return Backend(device, precision, is_reference, description, compute.chunk, samples, kernel)
