"""The classic network on the CPU's kernels, as a differentiable torch function."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.host.threads import on_every_thread, thread_count
from nerfkit.kernels.buffers import BufferPool
from nerfkit.kernels.chain import Chain, as_chain, chain_gradient
from nerfkit.kernels.cpu.nerf.layout import pack, pack_transposed, plan, unpacked
from nerfkit.kernels.cpu.nerf.passes import BLOCK, backward, forward
from nerfkit.kernels.cpu.nerf.tiles import PANEL, ROWS
from nerfkit.kernels.types import FieldOutput, Network, Samples, Work

_activations, _gradients = BufferPool(), BufferPool()


def query_network(network: Network, samples: Samples, work: Work, opaque: float) -> FieldOutput:
    """Return densities and colours as `reference.network.query_network` does, but evaluate no hidden samples."""
    chain, tensors = as_chain(network, PANEL)
    keep = any(tensor.requires_grad for tensor in tensors) and torch.is_grad_enabled()
    return FieldOutput(*_Query.apply(chain, samples, work, opaque, keep, *tensors))


class _Query(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, chain: Chain, samples: Samples, work: Work, opaque: float, keep: bool, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        layout = plan(chain)
        first_sample = F.pad(samples.counts.cumsum(0), (1, 0))
        first_tile = F.pad(((samples.counts + ROWS - 1) // ROWS).cumsum(0), (1, 0))
        threads = _threads_for(int(first_tile[-1]))
        tiles = int(first_tile[-1]) if keep else threads * BLOCK
        lease = _activations.lease(tiles * ROWS * layout.row, torch.float32, samples.points.device)
        rows = lease.view(-1, layout.row).numpy()
        density, colour = torch.zeros(len(samples.points)), torch.zeros(len(samples.points), 3)

        weights = pack(tensors, layout).numpy()
        octaves = chain.position_octaves, chain.view_octaves
        arrays = tuple(map(_array, (samples.points, samples.lengths, samples.noise, samples.views)))
        rays = first_sample.numpy(), first_tile.numpy(), np.zeros(1, np.int64)
        output = density.numpy(), colour.numpy()

        def share(thread: int) -> int:
            mine = rows if keep else rows[thread * BLOCK * ROWS :]
            return forward(layout.table, weights, octaves, arrays, rays, opaque, mine, keep, output)

        work.forward(sum(on_every_thread(share, threads)), chain.flops)
        if keep:
            ctx.save_for_backward(density, colour, lease, *tensors)
            padding = (first_tile * ROWS - first_sample)[:-1].repeat_interleave(samples.counts)
            ctx.state = chain, work, torch.arange(len(density)) + padding
        return density, colour

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_density: Tensor, d_colour: Tensor) -> tuple[Tensor | None, ...]:
        density, colour, lease, *tensors = ctx.saved_tensors
        chain, work, row_of_sample = ctx.state
        layout = plan(chain)
        rows = lease.view(-1, layout.row).numpy()

        live, gradient = chain_gradient(FieldOutput(density, colour), d_density, d_colour)
        live_rows = row_of_sample[live]
        tiles, tile_of_row = torch.unique_consecutive(live_rows // ROWS, return_inverse=True)
        upstream = torch.zeros(len(tiles), ROWS, 4)
        upstream[tile_of_row, live_rows % ROWS] = gradient

        threads = _threads_for(len(tiles))
        scratch = _gradients.lease(threads * layout.size, torch.float32, density.device)
        partial = scratch.view(threads, -1)
        transposed = pack_transposed(tensors, layout).numpy()

        def share(thread: int) -> None:
            # Fixed shares, added in order, make the sum the same on every run.
            mine = slice(len(tiles) * thread // threads, len(tiles) * (thread + 1) // threads)
            arrays = tiles.numpy()[mine], upstream.numpy()[mine], partial.numpy()[thread]
            backward(layout.table, transposed, rows, *arrays)

        on_every_thread(share, threads)
        work.backward(len(live), chain.flops)
        views = unpacked(partial.sum(dim=0), layout)
        grads = [view.reshape(like.shape) for view, like in zip(views, tensors, strict=True)]
        return (None,) * 5 + tuple(grads)


def _threads_for(tiles: int) -> int:
    return max(1, min(thread_count(), tiles // BLOCK))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to(torch.float32).contiguous().numpy()
