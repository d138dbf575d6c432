"""The hash model's Triton kernels put together. In training, no shape depends on the data.

R  rays      N  samples, packed
"""

from collections.abc import Collection
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.compute import triton_language as language
from nerfkit.compute.chunks import ChunkSizes
from nerfkit.compute.graphs import DeviceScalars, GraphCache, SampleBudget, bucket
from nerfkit.host.process_group import ProcessGroup
from nerfkit.rays.output import Sight

from .. import types
from ..optimizers import SparseRmsprop
from ..reference.marching import rigid_gradients
from ..reference.renderer import as_sight
from ..renderer import HashRenderer, unjittered
from ..types import LOGIT_LIMIT, VALID, HashNet, Marching, count_work
from . import choosing, compositing, encoding, estimator, layout, network, unfused
from .encoding import PackedSamples
from .marching import RAY_BLOCK, MarchedRays, march, max_steps
from .rmsprop import TritonSparseRmsprop

_MAX_SLOTS = 1 << 26  # for the steps of the rays in flight


class TritonHashRenderer(HashRenderer):
    def __init__(
        self,
        net: HashNet,
        dtype: torch.dtype,
        chunks: ChunkSizes,
        budget: SampleBudget,
        graphs: GraphCache,
        replaced: Collection[str] = (),
    ) -> None:
        super().__init__(net, budget.work)
        device = net.table.device
        self.dtype = dtype
        self._chunks = chunks
        self._budget = budget
        self._graphs = graphs
        self._network = unfused if types.NETWORK_CHECK in replaced else network_for(device)
        self._optimizer_class = SparseRmsprop if types.RMSPROP_CHECK in replaced else TritonSparseRmsprop
        self._integers = DeviceScalars(device, torch.int64, int(layout.INTEGERS))
        self._floats = DeviceScalars(device, torch.float32, int(layout.FLOATS))
        self.numbers = self._integers.values, self._floats.values
        self.cells = self.time_to_live = torch.empty(0, device=device)
        self.slots = 0, 0  # for each ray's steps, and for its kept samples
        self.set_trained_levels(self.trained_levels)

    @property
    def max_rays(self) -> int:
        return min(self._rays_in_flight, self._budget.max_rays(self._chunks.samples, self.slots[1:]))

    @property
    def _rays_in_flight(self) -> int:
        fitting = 1 << (_MAX_SLOTS // self.slots[0]).bit_length() - 1
        return min(self._chunks.rays, max(int(RAY_BLOCK), fitting))

    def set_grid(self, cells: Tensor, marching: Marching, time_to_live: Tensor | None = None) -> None:
        steps = max_steps(cells.shape, marching)
        slots = 1 << steps.bit_length(), choosing.max_kept(marching, steps)
        is_same = (cells.shape, slots) == (self.cells.shape, self.slots)
        if time_to_live is not None and not (is_same and time_to_live is self.time_to_live):
            self._graphs.clear()
        own = self.cells.copy_(cells) if is_same else cells.clone(memory_format=torch.contiguous_format)
        super().set_grid(own, marching, time_to_live)
        self.slots = slots
        self._integers.set(*enumerate(cells.shape, int(layout.SIZES)))
        self._floats.set(*enumerate((*marching.low, *marching[1:8], *marching.centre, marching.radius)))

    def set_trained_levels(self, count: int) -> None:
        self._integers.set((layout.TRAINED_LEVELS, count))

    def table_optimizer(self, world: ProcessGroup, is_sharded: bool) -> SparseRmsprop:
        self.optimizer = self._optimizer_class(self.net.table, world, is_sharded)
        if self.dtype == torch.bfloat16:  # float16 has too small a range
            self.optimizer.sent_as = self.dtype
        return self.optimizer

    def log_density(self, points: Tensor) -> Tensor:
        def part(points: Tensor) -> Tensor:
            return self._query(as_samples(points, points.new_zeros(1, types.VIEW)))[: len(points), 3]

        count_work(self.work, len(points), 0)
        logits = self._chunks.retrying(lambda: list(map(part, points.split(self._chunks.samples))))
        return torch.cat(logits).clamp(-LOGIT_LIMIT, LOGIT_LIMIT)

    def see(self, rays: Rays, background: float, with_depth: bool = True, width: int = 1) -> Sight:
        table = unjittered(rays)
        return as_sight(self, table, self.render(table), background, with_depth)

    def render(self, rays: Tensor) -> Tensor:
        """Render any number of rays. This asks the GPU how many samples there are, so no ray is dropped."""
        rendered = []
        with torch.cuda.device_of(rays):  # Triton launches on the current GPU
            for part in rays.split(self._rays_in_flight):
                marched, chosen = self.choose(part)
                samples, _ = choosing.pack(marched, chosen, self._count(chosen))
                rendered.append(compositing.forward(chosen, self._query(samples))[: len(part)])
        return torch.cat(rendered)

    def forward(self, rays: Tensor) -> tuple[Tensor, Any]:
        count = len(rays)
        marched, traced = self.trace(rays)
        chosen = traced.chosen
        capacity = self._budget.capacity(0, chosen.ends[:count], self.slots[1])
        samples, fits = choosing.pack(marched, chosen, capacity)
        self._budget.record(0, chosen.evaluated[:count], chosen.counts[:count], fits[:count], types.FLOPS)
        traced.rendered[:, VALID] = fits
        return traced.rendered[:count], (traced, samples)

    def backward(self, saved: Any, upstream: Tensor, for_rays: bool) -> tuple[Tensor, Tensor | None]:
        traced, samples = saved
        net = self.net
        points = samples.points
        grad = F.pad(upstream, (0, 0, 0, len(samples.views) - len(upstream)))
        for_weights = torch.zeros_like(net.weights)
        grad = estimator.backward(traced, grad, points, self.numbers, self.time_to_live)
        features = encoding.encode(net, samples, self.dtype)
        grad = self._network.backward(net.weights, features, samples, grad, for_weights)
        for_table = self.optimizer.gradient, self.optimizer.touched
        encoding.scatter(net, samples, grad, self.numbers[0], for_table)
        if not for_rays:
            return for_weights, None
        for_points = encoding.point_gradients(net, samples, grad)
        each = rigid_gradients(points[:, :3], for_points, self.numbers[1][:3], self.marching.radius)
        return for_weights, points.new_zeros(len(upstream), 6).index_add_(0, points[:, 3].long(), each)

    def choose(self, rays: Tensor) -> tuple[MarchedRays, choosing.Chosen]:
        """March an image's rays, and choose the samples that count."""
        marched = march(rays, self.cells, *self.numbers, self.slots[0])
        return marched, choosing.choose(self.net, marched, self.numbers[1], self.slots[1], self.dtype)

    def trace(self, rays: Tensor) -> tuple[MarchedRays, estimator.Traced]:
        """March training rays, and estimate their pixels."""
        marched = march(rays, self.cells, *self.numbers, self.slots[0])
        return marched, estimator.trace(self.net, marched, self.numbers[1], self.slots[1], self.dtype)

    def _count(self, chosen: choosing.Chosen) -> int:
        """Wait for the GPU, count an image's work, and return the rows that its packed samples need."""
        evaluated, kept = torch.stack([chosen.evaluated.sum(), chosen.counts.sum()]).tolist()
        count_work(self.work, evaluated, kept)
        return bucket(kept, int(layout.SAMPLE_BLOCK))

    def _query(self, samples: PackedSamples) -> Tensor:
        features = encoding.encode(self.net, samples, self.dtype)
        return self._network.forward(self.net.weights, features, samples)


def network_for(device: torch.device) -> ModuleType:
    return network if language.has_tensor_cores(device) else unfused


def as_samples(points: Tensor, views: Tensor) -> PackedSamples:
    """Pad [N, 3] or [N, 4] points to whole blocks of four columns."""
    padding = 0, 4 - points.shape[1], 0, bucket(len(points), int(layout.SAMPLE_BLOCK)) - len(points)
    total = torch.full((1,), len(points), device=points.device).int()
    return PackedSamples(F.pad(points, padding), views, total)
