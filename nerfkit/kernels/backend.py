"""Which kernels run, on what, in which precision. Triton is imported only once a card has been licensed to use it."""

import functools
import logging
import math
from dataclasses import dataclass, field, replace

import torch

from nerfkit.config.settings import ComputeSettings
from nerfkit.host.team import Team
from nerfkit.kernels import blocked
from nerfkit.kernels.classic_types import Album, Course, Trainer
from nerfkit.kernels.cpu import network as cpu
from nerfkit.kernels.cpu.hashgrid.tracer import CpuTracer
from nerfkit.kernels.devices import (
    DTYPES,
    choose_device,
    hardware_name,
    has_precision,
    open_device,
    synchronize,
)
from nerfkit.kernels.hash_types import HashNet, Tracer
from nerfkit.kernels.race import exercise, speed_ratio
from nerfkit.kernels.reference import network as reference
from nerfkit.kernels.reference.hashgrid.tracer import TorchTracer
from nerfkit.kernels.room import Room
from nerfkit.kernels.trust import Exam, Licence, is_interpreting
from nerfkit.kernels.types import Kernel, Network, Samples, Shaded, Work

log = logging.getLogger(__name__)

OPAQUE = -math.log(1e-4)
"""The tuned path leaves a ray at this optical thickness, where 1e-4 of its light is left."""

_CPU_BLOCK, _GPU_BLOCK = 4096, 65_536
# Plain torch is fastest on a CPU in pieces whose buffers the allocator reuses.
_CPU_REFERENCE_SAMPLES, _CPU_REFERENCE_RAYS = 8192, 4096
_CLEARLY_FASTER = 1.1
_TABLE_BYTES = 160  # for each sample of a ray in flight, evaluated or not


@dataclass(frozen=True)
class Backend:
    device: torch.device
    precision: str
    is_reference: bool
    description: str
    room: Room
    kernel: Kernel
    team: Team = field(default_factory=Team)
    licence: Licence | None = None  # if a card was examined
    uses_triton: bool = False
    is_plain: bool = False  # the classic network is the reference's, though the rest is not
    work: Work = field(default_factory=Work)

    @property
    def hardware(self) -> str:
        return f"{self.device.type} ({hardware_name(self.device)})"

    @property
    def samples_in_flight(self) -> int:
        is_small = self.device.type == "cpu" and (self.is_reference or self.is_plain)
        return min(self.room.samples, _CPU_REFERENCE_SAMPLES) if is_small else self.room.samples

    def shade(self, network: Network, samples: Samples) -> Shaded:
        """Density and colour, differentiable in the network's weights. Adds to `work`."""
        return self.kernel(network, samples, self.work)

    def with_point_gradients(self) -> "Backend":
        """The same, with the plain network, which alone gives the samples' points a gradient."""
        opaque = math.inf if self.is_reference else OPAQUE
        kernel = functools.partial(reference.shade, dtype=DTYPES[self.precision], opaque=opaque)
        if self.uses_triton:
            from nerfkit.kernels.cuda.classic.encoding import encode

            kernel = functools.partial(kernel, encoder=encode)
        return replace(self, kernel=kernel, is_plain=True, uses_triton=False)

    def trainer(self, course: Course, album: Album | None) -> Trainer:
        """The classic model's whole step, for a backend that `uses_triton`."""
        from nerfkit.kernels.cuda.classic.trainer import CardTrainer

        assert self.uses_triton and self.licence
        return CardTrainer(
            course, album, DTYPES[self.precision], self.room, self.team, self.licence.note_failure
        )

    def tracer(self, net: HashNet, differentiable: bool = False) -> Tracer:
        """The hash model's kernels, for this network."""
        if self.uses_triton and self.licence and not differentiable:
            from nerfkit.kernels.cuda.hashgrid.tracer import CardTracer

            return CardTracer(net, DTYPES[self.precision], self.room, self.team, self.licence.note_failure)
        if self.device.type != "cpu":
            return TorchTracer(net, self.room, self.team)
        if self.is_reference or differentiable:
            return TorchTracer(net, self.room, self.team, _CPU_REFERENCE_RAYS)
        return CpuTracer(net, self.team)

    def warm_up(self, network: Network) -> None:
        """Compile or load the kernels now, so that no clock counts it."""
        ones = torch.ones(1, network.coordinates, device=self.device)
        samples = Samples(ones, ones[:, 0], ones[:, 0], ones[:, 0].long(), ones[:, :3])
        with torch.enable_grad():
            exercise(self.kernel, network.map(lambda tensor: tensor.detach().requires_grad_()), samples)
        synchronize(self.device)


def choose_backend(
    compute: ComputeSettings,
    network: Network | None = None,
    samples: tuple[int, int] = (64, 128),
    training: bool = False,
    team: Team | None = None,
) -> Backend:
    """The classic model's. `samples` are N_samples and N_importance.

    `network`, on the CPU, is the largest that will run. With it, `auto` can measure which precision is faster.
    """
    team = team or Team()
    device, place = choose_device(compute.device, team.local_rank)
    is_reference, precision, note = compute.backend == "reference", compute.precision, ""
    if precision == "auto":
        precision, note = team.poll(("fp32", "") if is_reference else best_precision(device, network))[0]
    if not has_precision(device, precision):
        note = " (emulated on this hardware, which is slower than fp32)"

    kernel: Kernel
    licence, uses_triton = None, False
    if is_reference:
        name, kernel = "reference backend", functools.partial(reference.shade, dtype=DTYPES[precision])
    else:
        name, kernel = _tuned(device, precision)
        if training and (device.type == "cpu" or has_precision(device, precision)):
            licence, uses_triton = licensed(device, Exam("nerf", precision, *samples), team)
        name = "Triton kernels and cuBLAS" if uses_triton else name
    open_device(device, make_current=training)
    units = sum(len(layer.bias) for layer in network.layers()) if network else 4096
    room = Room.fitted(compute, device, _TABLE_BYTES * sum(samples), 2 * units * DTYPES[precision].itemsize)
    description = f"{place}, {name}, {precision}{note}"
    return Backend(device, precision, is_reference, description, room, kernel, team, licence, uses_triton)


def licensed(device: torch.device, exam: Exam, team: Team) -> tuple[Licence | None, bool]:
    """The card's verdict, and whether to use Triton. The ranks' steps must be of one kind, so all do or none."""
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreting()):
        return None, False
    licence = Licence(device, exam)
    warnings = team.poll(licence.warning)
    if any(warnings) and not licence.warning:
        log.info("Another rank cannot use the Triton kernels, so none does.")
    return licence, not any(warnings)


def best_precision(device: torch.device, network: Network | None = None) -> tuple[str, str]:
    """And a note that gives the reason."""
    if not has_precision(device, "bf16"):
        if device.type == "cuda":
            return "fp16", " with loss scaling (this card has no bfloat16)"
        return "fp32", " (this hardware has no bfloat16)"
    if device.type == "cpu" and network is not None:
        ratio = speed_ratio(_tuned(device, "fp32")[1], _tuned(device, "bf16")[1], network)
        if ratio > _CLEARLY_FASTER:
            return "fp32", f" (measured {ratio:.1f} times as fast as bf16 on this CPU)"
    return "bf16", ""


def _tuned(device: torch.device, precision: str) -> tuple[str, Kernel]:
    if device.type == "cpu" and precision == "fp32":
        return "Numba kernels", functools.partial(cpu.shade, opaque=OPAQUE)
    rows = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
    blocking = blocked.Blocking(DTYPES[precision], rows, emulate=not has_precision(device, precision))
    return "blocked torch products", functools.partial(blocked.shade, opaque=OPAQUE, blocking=blocking)
