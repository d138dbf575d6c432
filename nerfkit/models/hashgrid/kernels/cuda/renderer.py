"""The hash model's Triton kernels put together. In training, no shape depends on the data.

R  rays      N  samples, packed
"""

from collections.abc import Collection
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.compute import triton_language as language
from nerfkit.compute.chunks import ChunkSizes
from nerfkit.compute.graphs import DeviceScalars, GraphCache, SampleBudget, bucket
from nerfkit.host.process_group import ProcessGroup

from .. import types as hash_types
from ..optimizers import SparseRmsprop
from ..reference.marching import rigid_gradients
from ..renderer import HashRenderer
from ..types import LOGIT_LIMIT, VALID, HashNet, Marching, count_work
from . import choosing, compositing, encoding, estimator, layout, network, unfused
from .choosing import Chosen
from .marching import RAY_BLOCK, Marched, march, most_steps, plan
from .rmsprop import TritonSparseRmsprop

_MOST_SLOTS = 1 << 26  # for the steps of the rays in flight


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
        device, self.dtype = net.table.device, dtype
        self._chunks, self._budget, self._graphs = chunks, budget, graphs
        self._network = unfused if hash_types.NETWORK_CHECK in replaced else network_for(device)
        self._optimizer_class = SparseRmsprop if hash_types.RMSPROP_CHECK in replaced else TritonSparseRmsprop
        self._integers = DeviceScalars(device, torch.int64, int(layout.INTEGERS))
        self._floats = DeviceScalars(device, torch.float32, int(layout.FLOATS))
        self.numbers = self._integers.values, self._floats.values
        self.cells = self.time_to_live = torch.empty(0, device=device)
        self.slots = 0, 0  # for each ray's steps, and for its kept samples
        self.set_trained_levels(self.trained_levels)

    @property
    def most_rays(self) -> int:
        return min(self._rays_in_flight, self._budget.most_rays(self._chunks.samples, self.slots[1:]))

    @property
    def _rays_in_flight(self) -> int:
        fitting = 1 << (_MOST_SLOTS // self.slots[0]).bit_length() - 1
        return min(self._chunks.rays, max(int(RAY_BLOCK), fitting))

    def set_grid(self, cells: Tensor, marching: Marching, time_to_live: Tensor | None = None) -> None:
        steps = most_steps(cells.shape, marching)
        slots = 1 << steps.bit_length(), choosing.most_kept(marching, steps)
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
            padded, total = as_points(points)
            return self._query(padded, padded.new_zeros(1, int(layout.VIEW)), total)[: len(points), 3]

        count_work(self.work, len(points), 0)
        logits = self._chunks.retrying(lambda: list(map(part, points.split(self._chunks.samples))))
        return torch.cat(logits).clamp(-LOGIT_LIMIT, LOGIT_LIMIT)

    def render(self, rays: Tensor) -> Tensor:
        """Render any number of rays. This asks the GPU how many samples there are, so no ray is dropped."""
        rendered = []
        with torch.cuda.device_of(rays):  # Triton launches on the current GPU
            for part in rays.split(self._rays_in_flight):
                paths, views, chosen = self.choose(part)
                points, total, _ = choosing.pack(paths, chosen, self._count(chosen))
                rendered.append(compositing.forward(chosen, self._query(points, views, total))[: len(part)])
        return torch.cat(rendered)

    def forward(self, rays: Tensor) -> tuple[Tensor, Any]:
        (paths, views, traced), count = self.trace(rays), len(rays)
        chosen, flops = traced.chosen, (hash_types.FLOPS, 2 * hash_types.FLOPS)
        points, total, fits = choosing.pack(
            paths, chosen, self._budget.capacity(0, chosen.ends[:count], self.slots[1])
        )
        self._budget.record(0, chosen.evaluated[:count], chosen.counts[:count], fits[:count], flops)
        traced.rendered[:, VALID] = fits
        return traced.rendered[:count], (traced, points, views, total)

    def backward(self, saved: Any, upstream: Tensor, for_rays: bool) -> tuple[Tensor, Tensor | None]:
        (traced, points, views, total), net, count = saved, self.net, len(upstream)
        upstream, for_weights = F.pad(upstream, (0, 0, 0, len(views) - count)), torch.zeros_like(net.weights)
        upstream = estimator.backward(traced, upstream, points, self.numbers, self.time_to_live)
        features = encoding.encode(net, points, total, self.dtype)
        upstream = self._network.backward(net.weights, features, points, views, total, upstream, for_weights)
        encoding.scatter(
            net, points, total, upstream, self.numbers[0], self.optimizer.gradient, self.optimizer.touched
        )
        if not for_rays:
            return for_weights, None
        for_points = points.new_zeros(len(points), 3)
        encoding.point_gradients(net, points, total, upstream, for_points)
        each = rigid_gradients(points[:, :3], for_points, self.numbers[1][:3], self.marching.radius)
        return for_weights, points.new_zeros(count, 6).index_add_(0, points[:, 3].long(), each)

    def choose(self, rays: Tensor) -> tuple[Tensor, Tensor, Chosen]:
        """Return the paths, the encoded directions and the samples that count, padded to whole blocks of rays."""
        padded, paths, views, marched = self._march(rays)
        return (
            paths,
            views,
            choosing.choose(self.net, padded, paths, marched, self.numbers[1], self.slots[1], self.dtype),
        )

    def trace(self, rays: Tensor) -> tuple[Tensor, Tensor, estimator.Traced]:
        """Return the paths, the encoded directions and the estimates of training rays, padded to whole blocks."""
        marched = self._march(rays)
        return (
            marched[1],
            marched[2],
            estimator.trace(self.net, *marched, self.numbers[1], self.slots[1], self.dtype),
        )

    def _march(self, rays: Tensor) -> tuple[Tensor, Tensor, Tensor, Marched]:
        padded = F.pad(rays, (0, 0, 0, bucket(len(rays), int(RAY_BLOCK)) - len(rays))).contiguous()
        paths, views = plan(padded, len(rays), *self.numbers)
        return padded, paths, views, march(paths, self.cells, *self.numbers, self.slots[0])

    def _count(self, chosen: Chosen) -> int:
        """Wait for the GPU, count a picture's work, and return the rows that its packed samples need."""
        evaluated, kept = torch.stack([chosen.evaluated.sum(), chosen.counts.sum()]).tolist()
        count_work(self.work, evaluated, kept)
        return bucket(kept, int(layout.SAMPLE_BLOCK))

    def _query(self, points: Tensor, views: Tensor, total: Tensor) -> Tensor:
        features = encoding.encode(self.net, points, total, self.dtype)
        return self._network.forward(self.net.weights, features, points, views, total)


def network_for(device: torch.device) -> ModuleType:
    return network if language.has_tensor_cores(device) else unfused


def as_points(points: Tensor) -> tuple[Tensor, Tensor]:
    """Pad [N, 3] or [N, 4] points to whole blocks of four columns, and also return their [1] total."""
    padding = 0, 4 - points.shape[1], 0, bucket(len(points), int(layout.SAMPLE_BLOCK)) - len(points)
    return F.pad(points, padding), torch.full((1,), len(points), device=points.device).int()
