"""The classic network on the CPU's kernels, as a differentiable torch function."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.compute.buffers import BufferPool
from nerfkit.compute.work import Work
from nerfkit.host.threads import on_every_thread, thread_count
from nerfkit.rays.samples import FieldOutput, Samples

from ..chain import as_chain, chain_gradient
from ..types import Network
from . import layout
from .layout import BLOCK, HELD
from .passes import Activations, Query, backward, forward
from .tiles import PANEL, ROWS

_activations, _gradients = BufferPool(), BufferPool()


def query_network(
    network: Network, samples: Samples, work: Work, opaque: float, dtype: torch.dtype = torch.float32
) -> FieldOutput:
    """Return densities and colours as `reference.query_network` does, but evaluate few hidden samples.

    `dtype`, float32 or bfloat16, is that of the products' factors.
    """
    chain, tensors = as_chain(network, PANEL)
    keep = any(tensor.requires_grad for tensor in tensors) and torch.is_grad_enabled()
    return FieldOutput(*_TiledQuery.apply((chain, work, dtype, opaque, keep), samples, *tensors))


class _TiledQuery(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: tuple, samples: Samples, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        chain, work, dtype, opaque, keep = run
        plan = layout.new_plan(chain, dtype)
        weights = layout.pack(tensors, plan, dtype)
        first_sample = F.pad(samples.counts.cumsum(0), (1, 0))
        first_tile = F.pad(((samples.counts + ROWS - 1) // ROWS).cumsum(0), (1, 0))
        threads = _threads_for(int(first_tile[-1]))
        tiles = int(first_tile[-1]) if keep else threads * BLOCK
        # Room for lists of every unit. Only the part that is used becomes memory.
        slabs = threads + tiles // BLOCK + 1 if keep else threads
        lease = _activations.lease(slabs * plan.slab * plan.packing, dtype, samples.points.device)
        places = np.empty((tiles, len(chain.links), 3), np.int64)
        saved = Activations(layout.as_elements(lease), places, keep)

        density, colour = torch.zeros(len(samples.points)), torch.zeros(len(samples.points), 3)
        counters = np.zeros((2, 8), np.int64)
        counters[1, 0] = threads
        inputs = map(_array, (samples.points, samples.lengths, samples.noise, samples.views))
        starts = first_sample.numpy(), first_tile.numpy()
        options = chain.position_octaves, chain.view_octaves, float(opaque)
        query = Query._make([*inputs, *starts, *options, density.numpy(), colour.numpy(), counters])

        def share(thread: int) -> int:
            return forward(plan, weights, query, saved, thread, layout.own_scratch(plan))

        work.forward(sum(on_every_thread(share, threads)), chain.flops)
        if keep:
            ctx.save_for_backward(density, colour, lease, *tensors)
            padding = (first_tile * ROWS - first_sample)[:-1].repeat_interleave(samples.counts)
            ctx.state = run, plan, places, torch.arange(len(density)) + padding
        return density, colour

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_density: Tensor, d_colour: Tensor) -> tuple[Tensor | None, ...]:
        density, colour, lease, *tensors = ctx.saved_tensors
        (chain, work, dtype, *_), plan, places, row_of_sample = ctx.state
        saved = Activations(layout.as_elements(lease), places, True)

        live, gradient = chain_gradient(FieldOutput(density, colour), d_density, d_colour)
        live_rows = row_of_sample[live]
        tiles, tile_of_row = torch.unique_consecutive(live_rows // ROWS, return_inverse=True)
        upstream = torch.zeros(len(tiles), ROWS, 4)
        upstream[tile_of_row, live_rows % ROWS] = gradient

        threads = _threads_for(len(tiles))
        partial = _gradients.lease(threads * plan.size, torch.float32, density.device).view(threads, -1)
        transposed = layout.pack_transposed(tensors, plan, dtype)

        def share(thread: int) -> None:
            # Fixed shares, added in order, make the sum the same on every run.
            mine = slice(len(tiles) * thread // threads, len(tiles) * (thread + 1) // threads)
            arrays = tiles.numpy()[mine], upstream.numpy()[mine], partial.numpy()[thread]
            backward(plan, transposed, saved, *arrays, layout.own_scratch(plan))

        on_every_thread(share, threads)
        work.backward(len(live), chain.flops)
        views = layout.unpacked(partial.sum(dim=0), plan)
        grads = [view.reshape(like.shape) for view, like in zip(views, tensors, strict=True)]
        return None, None, *grads


def _threads_for(tiles: int) -> int:
    return max(1, min(thread_count(), tiles // HELD))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to(torch.float32).contiguous().numpy()
