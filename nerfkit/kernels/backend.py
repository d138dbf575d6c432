"""Which kernels run, on what, in which precision. Triton is imported only once a GPU has passed its self-test."""

import functools
import logging
import math
import sys
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple

import torch

from nerfkit.config.settings import ComputeSettings
from nerfkit.host.process_group import ProcessGroup
from nerfkit.kernels import blocked, devices, self_test
from nerfkit.kernels.autotune import exercise, speed_ratio
from nerfkit.kernels.chunks import ChunkSizes, free_bytes
from nerfkit.kernels.cpu import pixels as cpu_pixels
from nerfkit.kernels.cpu.hashgrid.renderer import CpuHashRenderer, warm_up
from nerfkit.kernels.cpu.nerf import network as cpu
from nerfkit.kernels.devices import DTYPES, has_precision
from nerfkit.kernels.graphs import GraphCache, SampleBudget
from nerfkit.kernels.hash_renderer import HashRenderer
from nerfkit.kernels.hash_types import TUNED, HashNet, HashShape
from nerfkit.kernels.nerf_renderer import NerfRenderer
from nerfkit.kernels.pixel_types import TrainingImages
from nerfkit.kernels.reference import network as reference
from nerfkit.kernels.reference import pixels as reference_pixels
from nerfkit.kernels.reference.hashgrid.renderer import TorchHashRenderer
from nerfkit.kernels.self_test import SelfTest, SelfTestConfig
from nerfkit.kernels.types import Kernel, Network, Samples, Work

log = logging.getLogger(__name__)

OPAQUE = -math.log(1e-4)
"""The tuned kernels of the classic model leave a ray at this optical thickness, where its transmittance is 1e-4."""

_CPU_BLOCK, _GPU_BLOCK = 4096, 65_536
_CPU_TORCH_SAMPLES = 12_288  # plain torch is fastest on a CPU in pieces whose buffers the allocator reuses
_CLEARLY_FASTER = 1.1
_MOST_FOR_IMAGES = 0.4  # of a GPU's free memory
_LOSS_SCALING = " with loss scaling (this GPU has no bfloat16)"


class Requirements(NamedTuple):
    """What a model asks of a backend."""

    kernels: str  # "nerf" or "hash", or empty for a field that is plain torch
    ray_bytes: int  # of memory for each ray in flight
    sample_floats: int  # activations for each sample in flight
    network: Network | None = None  # the classic model's largest, on the CPU, for timing the precisions
    samples: tuple[int, int] = (0, 0)  # its N_samples and N_importance
    point_gradients: bool = False  # whether training it needs gradients for the samples' positions
    hash_shape: HashShape = TUNED


@dataclass
class Backend:
    """A device, and the kernels that were chosen for it."""

    device: torch.device
    precision: str
    kernels: str  # as in Requirements
    is_reference: bool
    description: str
    chunks: ChunkSizes
    world: ProcessGroup = field(default_factory=ProcessGroup)
    self_test: SelfTest | None = None  # if a GPU was tested
    uses_triton: bool = False
    replaced: frozenset[str] = frozenset()  # the Triton kernels whose twins run in their place
    point_gradients: bool = False

    def __post_init__(self) -> None:
        self.work = Work()
        self.budget = SampleBudget(self.device, self.work) if self.uses_triton else None
        test = self.self_test
        self.graphs = GraphCache(self.device, test.note_failure) if self.uses_triton and test else None

    @property
    def hardware(self) -> str:
        return f"{self.device.type} ({devices.hardware_name(self.device)})"

    @functools.cached_property
    def plain_nerf_renderer(self) -> NerfRenderer:
        """Return the renderer with the plain network, which alone gives the samples' positions a gradient."""
        opaque = math.inf if self.is_reference else OPAQUE
        kernel = functools.partial(reference.query_network, dtype=DTYPES[self.precision], opaque=opaque)
        most_samples = _CPU_TORCH_SAMPLES if self.device.type == "cpu" else sys.maxsize
        return NerfRenderer(kernel, self.work, most_samples)

    @functools.cached_property
    def nerf_renderer(self) -> NerfRenderer:
        """Return the classic model's fastest renderer for images."""
        if self.is_reference or self.point_gradients or self.kernels != "nerf":
            return self.plain_nerf_renderer
        return NerfRenderer(_tuned(self.device, self.precision)[1], self.work)

    @functools.cached_property
    def nerf_training_renderer(self) -> NerfRenderer:
        """Return the classic model's fastest renderer for training batches."""
        if self.budget is None:
            return self.nerf_renderer
        from nerfkit.kernels.cuda.nerf.renderer import TritonNerfRenderer

        dtype = DTYPES[self.precision]
        return TritonNerfRenderer(self.nerf_renderer.kernel, self.budget, dtype, self.replaced)

    def hash_renderer(self, net: HashNet, differentiable: bool = False) -> HashRenderer:
        """Bind the hash model's kernels to `net`. Only the plain ones render `differentiable` images."""
        if self.budget and self.graphs and not differentiable:
            from nerfkit.kernels.cuda.hashgrid.renderer import TritonHashRenderer

            dtype = DTYPES[self.precision]
            return TritonHashRenderer(net, dtype, self.chunks, self.budget, self.graphs, self.replaced)
        if self.device.type != "cpu" or self.is_reference or differentiable or net.shape != TUNED:
            return TorchHashRenderer(net, self.work, self.chunks)
        return CpuHashRenderer(net, self.work)

    def pixel_kernels(self, images: TrainingImages, on_host: bool) -> tuple[ModuleType, TrainingImages]:
        """Return the module that samples these images, and the images where it needs them."""
        if self.uses_triton and self_test.PIXELS not in self.replaced:
            size = sum(part.nbytes for part in images if isinstance(part, torch.Tensor))
            if on_host:
                log.info("With masks or valid_ratio, each batch is sampled on the host, which is slower.")
            elif size > _MOST_FOR_IMAGES * (free := free_bytes(self.device)):
                words = "The images need %.3g GB, and the GPU has %.3g GB free, so batches are sampled on the host."
                log.info(words, size / 1e9, free / 1e9)
            else:
                from nerfkit.kernels.cuda import pixels

                moved = (x.to(self.device, copy=True) if isinstance(x, torch.Tensor) else x for x in images)
                return pixels, TrainingImages._make(moved)
        # Only the hash model's steps are short enough to be worth a compiled sampler.
        return cpu_pixels if self.kernels == "hash" and not self.is_reference else reference_pixels, images

    def warm_up(self, network: Network | None, training: bool, fused: bool) -> None:
        """Compile or load the kernels now, so that no clock counts it. The self-test has compiled Triton's."""
        if network:
            ones = torch.ones(1, network.coordinates, device=self.device)
            samples = Samples(ones, ones[:, 0], ones[:, 0], ones[:, 0].long(), ones[:, :3])
            with torch.enable_grad():
                leaves = network.map(lambda tensor: tensor.detach().to(self.device).requires_grad_())
                exercise(self.nerf_renderer.kernel, leaves, samples)
            devices.synchronize(self.device)
        elif self.kernels == "hash" and not self.is_reference:
            on_cpu = self.device.type == "cpu" and not self.uses_triton
            if training and not (on_cpu and fused):
                cpu_pixels.warm_up()
            if on_cpu:
                warm_up(training, fused)


def choose_backend(
    compute: ComputeSettings, needs: Requirements, training: bool = False, world: ProcessGroup | None = None
) -> Backend:
    """Choose the device, the precision and the kernels. The description gives the reasons. Every rank must call it."""
    world, is_reference = world or ProcessGroup(), compute.backend == "reference"
    why_plain = ""
    if needs.hash_shape != TUNED:
        needs = needs._replace(kernels="")
        why_plain = (
            " (far slower: the tuned kernels take only {} levels of {} features, and a width of {})".format(
                *TUNED
            )
        )
    device, place = devices.choose_device(compute.device, world.local_rank)
    precision, note, is_classic = compute.precision, "", needs.kernels == "nerf"
    if precision == "auto":
        has_choice = not is_reference and (is_classic or device.type == "cuda")
        precision, note = world.all_gather_json(
            best_precision(device, needs.network) if has_choice else ("fp32", "")
        )[0]
    elif not has_precision(device, precision):
        if is_classic:
            note = " (emulated on this hardware, which is slower than fp32)"
        elif device.type == "cuda":
            precision, note = "fp16", _LOSS_SCALING

    is_emulated = device.type == "cuda" and not has_precision(device, precision)
    test, uses_triton, replaced = None, False, frozenset[str]()
    is_worthwhile = not is_classic or (training and not needs.point_gradients and not is_emulated)
    if devices.runs_triton(device) and needs.kernels and not is_reference and is_worthwhile:
        test = SelfTest(device, SelfTestConfig(needs.kernels, precision, *needs.samples))
        # The ranks' steps must be of one kind, so what any rank cannot use, none does.
        verdicts = world.all_gather_json([test.passed, test.replaced])
        uses_triton = all(passed for passed, _ in verdicts)
        replaced = frozenset(name for _, names in verdicts for name in names)
        if test.passed and not uses_triton:
            log.info("Another rank cannot use the Triton kernels, so none does.")

    name = "reference backend" if is_reference else "plain torch" + why_plain
    if uses_triton:
        name = "Triton kernels" + " and cuBLAS" * is_classic
    elif is_classic and not (is_reference or needs.point_gradients):
        name = _tuned(device, precision)[0]
    elif not is_classic:
        name = "Numba kernels" if needs.kernels and device.type == "cpu" and not is_reference else name
        is_granted, precision = compute.precision in ("auto", "fp32"), "fp32"
        note = "" if is_granted else f" (here this model has no {compute.precision} path)"
    devices.open_device(device, make_current=training)
    itemsize = DTYPES[precision].itemsize if is_classic else 4
    chunks = ChunkSizes.fitted(compute, device, needs.ray_bytes, needs.sample_floats * itemsize)
    chosen = device, precision, needs.kernels, is_reference, f"{place}, {name}, {precision}{note}", chunks
    return Backend(*chosen, world, test, uses_triton, replaced, needs.point_gradients)


def best_precision(device: torch.device, network: Network | None = None) -> tuple[str, str]:
    """Return the fastest precision, and a note that gives the reason."""
    if not has_precision(device, "bf16"):
        if device.type == "cuda":
            return "fp16", _LOSS_SCALING
        return "fp32", " (this hardware has no bfloat16)"
    if device.type == "cpu" and network is not None:
        ratio = speed_ratio(_tuned(device, "fp32")[1], _tuned(device, "bf16")[1], network)
        if ratio > _CLEARLY_FASTER:
            return "fp32", f" (measured {ratio:.1f} times as fast as bf16 on this CPU)"
    return "bf16", ""


def _tuned(device: torch.device, precision: str) -> tuple[str, Kernel]:
    if device.type == "cpu" and (precision == "fp32" or (precision == "bf16" and devices.suits_bf16_tiles())):
        return "Numba kernels", functools.partial(cpu.query_network, opaque=OPAQUE, dtype=DTYPES[precision])
    rows = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
    blocking = blocked.Blocking(DTYPES[precision], rows, emulate=not has_precision(device, precision))
    kernel = functools.partial(blocked.query_network, opaque=OPAQUE, blocking=blocking)
    return "blocked torch products", kernel
