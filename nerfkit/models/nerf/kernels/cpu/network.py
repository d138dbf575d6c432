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

from ..chain import Chain, as_chain, chain_gradient
from ..types import Network
from . import layout as memory
from .layout import BLOCK, HELD
from .passes import Activations, Query, backward, forward
from .tiles import PANEL, ROWS

_activations, _gradients = BufferPool(), BufferPool()


def query_network(
    network: Network, samples: Samples, work: Work, opaque: float, dtype: torch.dtype = torch.float32
) -> FieldOutput:
    """Return densities and colours as `reference.network.query_network` does, but evaluate few hidden samples.

    `dtype`, float32 or bfloat16, is that of the products' factors.
    """
    chain, tensors = as_chain(network, PANEL)
    keep = any(tensor.requires_grad for tensor in tensors) and torch.is_grad_enabled()
    return FieldOutput(*_Query.apply((chain, work, dtype), samples, opaque, keep, *tensors))


class _Query(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        run: tuple[Chain, Work, torch.dtype],
        samples: Samples,
        opaque: float,
        keep: bool,
        *tensors: Tensor,
    ) -> tuple[Tensor, Tensor]:
        chain, work, dtype = run
        layout = memory.plan(chain, dtype)
        weights = memory.pack(tensors, layout, dtype)
        first_sample = F.pad(samples.counts.cumsum(0), (1, 0))
        first_tile = F.pad(((samples.counts + ROWS - 1) // ROWS).cumsum(0), (1, 0))
        threads = _threads_for(int(first_tile[-1]))
        tiles = int(first_tile[-1]) if keep else threads * BLOCK
        # Room for lists of every unit. Only the part that is used becomes memory.
        slabs = threads + keep * (tiles // BLOCK + 1)
        lease = _activations.lease(slabs * layout.slab * layout.packing, dtype, samples.points.device)
        places = np.empty((tiles, len(chain.links), 3), np.int64)
        saved = Activations(memory.as_elements(lease), places, keep)

        density, colour = torch.zeros(len(samples.points)), torch.zeros(len(samples.points), 3)
        counters = np.zeros((2, 8), np.int64)
        counters[1, 0] = threads
        query = Query(
            _array(samples.points),
            _array(samples.lengths),
            _array(samples.noise),
            _array(samples.views),
            first_sample.numpy(),
            first_tile.numpy(),
            chain.position_octaves,
            chain.view_octaves,
            float(opaque),
            density.numpy(),
            colour.numpy(),
            counters,
        )

        def share(thread: int) -> int:
            return forward(layout, weights, query, saved, thread, memory.own_scratch(layout))

        work.forward(sum(on_every_thread(share, threads)), chain.flops)
        if keep:
            ctx.save_for_backward(density, colour, lease, *tensors)
            padding = (first_tile * ROWS - first_sample)[:-1].repeat_interleave(samples.counts)
            ctx.state = run, layout, places, torch.arange(len(density)) + padding
        return density, colour

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_density: Tensor, d_colour: Tensor) -> tuple[Tensor | None, ...]:
        density, colour, lease, *tensors = ctx.saved_tensors
        (chain, work, dtype), layout, places, row_of_sample = ctx.state
        saved = Activations(memory.as_elements(lease), places, True)

        live, gradient = chain_gradient(FieldOutput(density, colour), d_density, d_colour)
        live_rows = row_of_sample[live]
        tiles, tile_of_row = torch.unique_consecutive(live_rows // ROWS, return_inverse=True)
        upstream = torch.zeros(len(tiles), ROWS, 4)
        upstream[tile_of_row, live_rows % ROWS] = gradient

        threads = _threads_for(len(tiles))
        partial = _gradients.lease(threads * layout.size, torch.float32, density.device).view(threads, -1)
        transposed = memory.pack_transposed(tensors, layout, dtype)

        def share(thread: int) -> None:
            # Fixed shares, added in order, make the sum the same on every run.
            mine = slice(len(tiles) * thread // threads, len(tiles) * (thread + 1) // threads)
            arrays = tiles.numpy()[mine], upstream.numpy()[mine], partial.numpy()[thread]
            backward(layout, transposed, saved, *arrays, memory.own_scratch(layout))

        on_every_thread(share, threads)
        work.backward(len(live), chain.flops)
        views = memory.unpacked(partial.sum(dim=0), layout)
        grads = [view.reshape(like.shape) for view, like in zip(views, tensors, strict=True)]
        return (None,) * 4 + tuple(grads)


def _threads_for(tiles: int) -> int:
    return max(1, min(thread_count(), tiles // HELD))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to(torch.float32).contiguous().numpy()
