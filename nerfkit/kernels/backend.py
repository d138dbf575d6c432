"""Which kernels run, on what, in which precision."""

import functools
import math
from dataclasses import dataclass, field, replace

import torch

from nerfkit.config.settings import ComputeSettings
from nerfkit.kernels import blocked
from nerfkit.kernels.cpu import network as cpu
from nerfkit.kernels.cpu.hashgrid.tracer import CpuTracer
from nerfkit.kernels.devices import DTYPES, choose_device, hardware_name, has_precision, synchronize
from nerfkit.kernels.hash_types import HashNet, Tracer
from nerfkit.kernels.race import exercise, speed_ratio
from nerfkit.kernels.reference import network as reference
from nerfkit.kernels.reference.hashgrid.tracer import TorchTracer
from nerfkit.kernels.types import Kernel, Network, Samples, Shaded, Work

OPAQUE = -math.log(1e-4)
"""The tuned path leaves a ray at this optical thickness, where 1e-4 of its light is left."""

_CPU_BLOCK, _GPU_BLOCK = 4096, 65_536
# Plain torch is fastest on a CPU in pieces whose buffers the allocator reuses.
_CPU_REFERENCE_SAMPLES, _CPU_REFERENCE_RAYS = 8192, 4096
_CLEARLY_FASTER = 1.1


@dataclass(frozen=True)
class Backend:
    device: torch.device
    precision: str
    is_reference: bool
    description: str
    rays_in_flight: int
    samples_in_flight: int
    kernel: Kernel
    work: Work = field(default_factory=Work)

    @property
    def hardware(self) -> str:
        return f"{self.device.type} ({hardware_name(self.device)})"

    def shade(self, network: Network, samples: Samples) -> Shaded:
        """Density and colour, differentiable in the network's weights. Adds to `work`."""
        return self.kernel(network, samples, self.work)

    def with_point_gradients(self) -> "Backend":
        """The same, with the plain network, which alone gives the samples' points a gradient."""
        kernel = functools.partial(reference.shade, dtype=DTYPES[self.precision])
        most = _CPU_REFERENCE_SAMPLES if self.device.type == "cpu" else self.samples_in_flight
        return replace(self, kernel=kernel, samples_in_flight=min(most, self.samples_in_flight))

    def tracer(self, net: HashNet) -> Tracer:
        """The hash model's kernels, for this network."""
        if self.device.type != "cpu":
            return TorchTracer(net, self.rays_in_flight, self.samples_in_flight)
        if self.is_reference:
            return TorchTracer(net, min(self.rays_in_flight, _CPU_REFERENCE_RAYS), self.samples_in_flight)
        return CpuTracer(net)

    def warm_up(self, network: Network) -> None:
        """Compile or load the kernels now, so that no clock counts it."""
        ones = torch.ones(1, network.coordinates, device=self.device)
        exercise(self.kernel, network, Samples(ones, ones[:, 0], ones[:, 0], ones[:, 0].long(), ones[:, :3]))
        synchronize(self.device)


def choose_backend(compute: ComputeSettings, network: Network | None = None) -> Backend:
    """`network`, on the CPU, is the one that will run. With it, `auto` can measure which precision is faster."""
    device, place = choose_device(compute.device)
    is_reference, samples = compute.backend == "reference", compute.netchunk
    precision, note = compute.precision, ""
    if precision == "auto":
        precision, note = ("fp32", "") if is_reference else _best_precision(device, network)
    if not has_precision(device, precision):
        note = " (emulated on this hardware, which is slower than fp32)"

    kernel: Kernel
    if is_reference:
        name, kernel = "reference backend", functools.partial(reference.shade, dtype=DTYPES[precision])
        samples = min(samples, _CPU_REFERENCE_SAMPLES) if device.type == "cpu" else samples
    else:
        name, kernel = _tuned(device, precision)
    description = f"{place}, {name}, {precision}{note}"
    return Backend(device, precision, is_reference, description, compute.chunk, samples, kernel)


def _tuned(device: torch.device, precision: str) -> tuple[str, Kernel]:
    if device.type == "cpu" and precision == "fp32":
        return "Numba kernels", functools.partial(cpu.shade, opaque=OPAQUE)
    rows = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
    blocking = blocked.Blocking(DTYPES[precision], rows, emulate=not has_precision(device, precision))
    return "blocked torch products", functools.partial(blocked.shade, opaque=OPAQUE, blocking=blocking)


def _best_precision(device: torch.device, network: Network | None) -> tuple[str, str]:
    if not has_precision(device, "bf16"):
        return "fp32", " (this hardware has no bfloat16)"
    if device.type == "cpu" and network is not None:
        ratio = speed_ratio(_tuned(device, "fp32")[1], _tuned(device, "bf16")[1], network)
        if ratio > _CLEARLY_FASTER:
            return "fp32", f" (measured {ratio:.1f} times as fast as bf16 on this CPU)"
    return "bf16", ""
