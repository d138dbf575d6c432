"""The classic network on the CPU's kernels, as a differentiable torch function."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nerfkit.compute.buffers import BufferPool
from nerfkit.compute.structs import by_pointer
from nerfkit.compute.work import Work
from nerfkit.host.threads import in_shares, on_every_thread, thread_count
from nerfkit.rays.samples import FieldOutput, Samples

from ..chain import as_chain
from ..types import Network
from . import layout, weights
from .layout import BLOCK, HELD
from .passes import Activations, Query, backward, forward, tile_gradients
from .tiles import PANEL, ROWS

# Relative sizes of each thread's tasks in the backward pass. With the second, a quick core helps a slow one. Each task
# has a whole gradient to be added up, so many threads get only one.
_TASK_SIZES, _FEW_THREADS = (5, 1), 4

_activations, _gradients = BufferPool(), BufferPool()


def query_network(
    network: Network, samples: Samples, work: Work, opaque: float, dtype: torch.dtype = torch.float32
) -> FieldOutput:
    """Return densities and colours as `reference.query_network` does, but evaluate few hidden samples.

    `dtype`, float32 or bfloat16, is that of the products' factors.
    """
    chain, tensors, places = as_chain(network, PANEL, weights.Matmul.apply)
    keep = any(tensor.requires_grad for tensor in tensors) and torch.is_grad_enabled()
    return FieldOutput(
        *_TiledQuery.apply(
            (chain, layout.packed_places(chain, places), work, dtype, opaque, keep), samples, *tensors
        )
    )


class _TiledQuery(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: tuple, samples: Samples, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        chain, order, work, dtype, opaque, keep = run
        plan = layout.new_plan(chain, dtype)
        numbers = weights.joined(tensors)
        packed = weights.pack(numbers, order[0], dtype)
        counts = np.append(0, samples.counts.numpy())
        first_sample, first_tile = counts.cumsum(), ((counts + ROWS - 1) // ROWS).cumsum()
        threads = _threads_for(int(first_tile[-1]))
        tiles = int(first_tile[-1]) if keep else threads * BLOCK
        # Room for lists of every unit. Only the part that is used becomes memory.
        slabs = threads + tiles // BLOCK + 1 if keep else threads
        lease = _activations.lease(slabs * plan.slab * plan.packing, dtype, samples.points.device)
        places = np.empty((tiles, len(chain.links), 3), np.int64)
        saved = by_pointer(Activations(layout.as_elements(lease), places, keep))

        density, colour = (np.zeros((len(samples.points), *shape), np.float32) for shape in ((), (3,)))
        counters = np.zeros((2, 8), np.int64)
        counters[1, 0] = threads
        inputs = map(_array, (samples.points, samples.lengths, samples.noise, samples.views))
        options = chain.position_octaves, chain.view_octaves, float(opaque)
        query = by_pointer(
            Query._make([*inputs, first_sample, first_tile, *options, density, colour, counters])
        )

        def share(thread: int) -> int:
            return forward(plan, packed, query, saved, thread, layout.own_scratch(plan))

        work.forward(sum(on_every_thread(share, threads)), chain.flops)
        outputs = torch.from_numpy(density), torch.from_numpy(colour)
        if keep:
            ctx.save_for_backward(lease, *outputs)
            ctx.state = run, plan, numbers, places, query, [each.shape for each in tensors]
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_density: Tensor, d_colour: Tensor) -> tuple[Tensor | None, ...]:
        (chain, order, work, dtype, *_), plan, numbers, places, query, shapes = ctx.state
        saved = by_pointer(Activations(layout.as_elements(ctx.saved_tensors[0]), places, True))
        given = _array(d_density), _array(d_colour)
        upstream, is_live = np.empty((len(places), ROWS, 4), np.float32), np.empty(len(places), bool)
        live = in_shares(
            lambda *rays: tile_gradients(query, *given, *rays, upstream, is_live), len(query.views)
        )
        tiles = np.flatnonzero(is_live)

        threads = _threads_for(len(tiles))
        # Fixed shares, added in order, make the sum the same on every run.
        sizes = np.repeat(_TASK_SIZES if 1 < threads <= _FEW_THREADS else 1, threads)
        tasks = np.split(tiles, len(tiles) * sizes.cumsum()[:-1] // sizes.sum())
        partial = _gradients.lease(len(tasks) * plan.size, torch.float32, d_density.device).view(
            len(tasks), -1
        )
        transposed = weights.pack(numbers, order[1], dtype)
        later = iter(range(threads, len(tasks)))

        def share(thread: int) -> None:
            for task in itertools.chain([thread], later):
                sums = partial.numpy()[task]
                backward(plan, transposed, saved, tasks[task], upstream, sums, layout.own_scratch(plan))

        on_every_thread(share, threads)
        work.backward(sum(live), chain.flops)
        return None, None, *weights.unpack_sum(partial.numpy(), order[0], shapes)


def _threads_for(tiles: int) -> int:
    return max(1, min(thread_count(), tiles // HELD))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to(torch.float32).contiguous().numpy()
