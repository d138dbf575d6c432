"""Choosing the device, the precision, and whether Triton's kernels may run. A model picks its kernels by these."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from nerfkit.compute import devices
from nerfkit.compute.chunks import ChunkSizes
from nerfkit.compute.devices import DTYPES, has_precision
from nerfkit.compute.graphs import GraphCache, SampleBudget
from nerfkit.compute.self_test.checks import SelfTestConfig
from nerfkit.compute.self_test.verdict import SelfTest
from nerfkit.compute.work import Work
from nerfkit.config.settings import ComputeSettings
from nerfkit.host.process_group import ProcessGroup

log = logging.getLogger(__name__)

_CLEARLY_FASTER = 1.1
_LOSS_SCALING = " with loss scaling (this GPU has no bfloat16)"


class Requirements(NamedTuple):
    """What a model tells `choose_backend`. The defaults suit plain torch."""

    ray_bytes: int = 1024  # of memory for each ray in flight
    sample_floats: int = 1024  # activations for each sample in flight
    # Names the kernels that will run, from the device, the precision, and whether Triton's may.
    kernel_name: Callable[[torch.device, str, bool], str] = lambda *_: "plain torch"
    self_test: SelfTestConfig | None = None  # if it has Triton kernels for this work
    # Measures how many times as fast as bfloat16 it is in float32 on this CPU. None if it needs Triton for 16 bits.
    fp32_speedup: Callable[[], float] | None = None
    is_float32: bool = False  # whether it has no other precision, even on Triton
    has_int16: bool = False  # whether its kernels for this CPU can multiply in int16, which is faster


@dataclass
class Backend:
    """A device, and how a model is to run on it."""

    device: torch.device
    precision: str
    description: str
    chunks: ChunkSizes
    is_reference: bool = False
    is_training: bool = False
    world: ProcessGroup = field(default_factory=ProcessGroup)
    self_test: SelfTest | None = None  # if a GPU was tested
    uses_triton: bool = False
    replaced: frozenset[str] = frozenset()  # the Triton kernels whose twins run in their place

    def __post_init__(self) -> None:
        self.work = Work()
        self.budget = SampleBudget(self.device, self.work) if self.uses_triton else None
        test = self.self_test
        self.graphs = GraphCache(self.device, test.note_failure) if self.uses_triton and test else None

    @property
    def hardware(self) -> str:
        return f"{self.device.type} ({devices.hardware_name(self.device)})"


def choose_backend(
    compute: ComputeSettings, needs: Requirements, training: bool = False, world: ProcessGroup | None = None
) -> Backend:
    """Choose the device, the precision and the kernels. The description gives the reasons. Every rank must call it."""
    world = world or ProcessGroup()
    is_reference = compute.backend == "reference"
    device, place = devices.choose_device(compute.device, world.local_rank)
    precision, note = _choose_precision(compute, needs, device, world)

    test = None
    uses_triton = False
    replaced: frozenset[str] = frozenset()
    is_emulated = device.type == "cuda" and not has_precision(device, precision)
    if needs.self_test and devices.runs_triton(device) and not (is_reference or is_emulated):
        test = SelfTest(device, needs.self_test._replace(precision=precision))
        # The ranks' steps must be of one kind, so what any rank cannot use, none does.
        verdicts = world.all_gather_json([test.passed, test.replaced])
        uses_triton = all(passed for passed, _ in verdicts)
        replaced = frozenset(name for _, names in verdicts for name in names)
        if test.passed and not uses_triton:
            log.info("Another rank cannot use the Triton kernels, so none does.")
    if needs.is_float32 or not (uses_triton or needs.fp32_speedup):
        precision = "fp32"
        is_granted = compute.precision in ("auto", "fp32")
        note = "" if is_granted else f" (here this model has no {compute.precision} path)"
        if needs.has_int16 and device.type == "cpu" and compute.precision == "auto" and not is_reference:
            precision = "int16"

    devices.open_device(device, make_current=training)
    name = "reference backend" if is_reference else needs.kernel_name(device, precision, uses_triton)
    itemsize = DTYPES[precision].itemsize if needs.fp32_speedup else 4
    return Backend(
        device,
        precision,
        description=f"{place}, {name}, {precision}{note}",
        chunks=ChunkSizes.fitted(compute, device, needs.ray_bytes, needs.sample_floats * itemsize),
        is_reference=is_reference,
        is_training=training,
        world=world,
        self_test=test,
        uses_triton=uses_triton,
        replaced=replaced,
    )


def _choose_precision(
    compute: ComputeSettings, needs: Requirements, device: torch.device, world: ProcessGroup
) -> tuple[str, str]:
    if compute.precision == "auto":
        has_choice = compute.backend != "reference" and (needs.fp32_speedup or device.type == "cuda")
        choice = best_precision(device, needs.fp32_speedup) if has_choice else ("fp32", "")
        return world.all_gather_json(choice)[0]
    if has_precision(device, compute.precision):
        return compute.precision, ""
    if device.type == "cuda" and not needs.fp32_speedup:
        return "fp16", _LOSS_SCALING
    return compute.precision, " (emulated on this hardware, which is slower than fp32)"


def best_precision(device: torch.device, fp32_speedup: Callable[[], float] | None = None) -> tuple[str, str]:
    """Return the fastest precision, and a note that gives the reason."""
    if not has_precision(device, "bf16"):
        if device.type == "cuda":
            return "fp16", _LOSS_SCALING
        return "fp32", " (this hardware has no bfloat16)"
    if device.type == "cpu" and fp32_speedup and (ratio := fp32_speedup()) > _CLEARLY_FASTER:
        return "fp32", f" (measured {ratio:.1f} times as fast as bf16 on this CPU)"
    return "bf16", ""
