"""The classic network as blocks of torch matrix products, for any device and precision.

The forward pass advances all rays by a few samples at a time, and drops those that have turned
opaque. The backward pass gathers only the samples that have a gradient. Blocks come in a few sizes,
because oneDNN prepares a bfloat16 product anew for every shape.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.compute.buffers import BufferPool
from nerfkit.compute.work import Work
from nerfkit.rays.samples import FieldOutput, Samples

from .chain import POSITION, VIEW, Chain, as_flat_chain, chain_gradient
from .products import Products
from .reference import encode
from .types import Network

_GRAIN = 256  # block sizes are multiples of this
# Samples by which a ray advances in one round. On a GPU, a round's launches cost more than hidden samples do.
_CPU_ADVANCE, _GPU_ADVANCE = 16, 256

_activations, _scratch = BufferPool(), BufferPool()


class Blocking(NamedTuple):
    dtype: torch.dtype  # of weights and activations; sums of gradients are float32
    rows: int  # samples in a block, a multiple of 256
    emulate: bool = False


def query_network(
    network: Network, samples: Samples, work: Work, opaque: float, blocking: Blocking
) -> FieldOutput:
    """Return densities and colours as `reference.query_network` does, but evaluate few hidden samples."""
    chain, flat = as_flat_chain(network)
    run = _Pass(chain, flat, blocking, work)
    return FieldOutput(*_BlockedQuery.apply(run, samples, opaque, flat))


class _Pass(Products):
    def __init__(self, chain: Chain, flat: Tensor, blocking: Blocking, work: Work) -> None:
        super().__init__(chain, flat, blocking.dtype, blocking.emulate)
        self.blocking = blocking
        self.work = work

    def lease(self, pool: BufferPool, rows: int) -> Tensor:
        return pool.lease(rows * self.row_length, self.dtype, self.device)

    def blocks(self, count: int) -> Iterator[tuple[slice, int]]:
        """Yield slices of `range(count)`, each with the padded size of its block."""
        for start in range(0, count, self.blocking.rows):
            size = min(self.blocking.rows, count - start)
            yield slice(start, start + size), size + -size % _GRAIN


class _BlockedQuery(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Pass, samples: Samples, opaque: float, flat: Tensor) -> tuple[Tensor, Tensor]:
        keep = flat.requires_grad  # the activations, for the backward pass
        points, lengths, noise, counts, views = samples
        total = len(points)
        block_rows = run.blocking.rows
        # A block's padding lies over rows that the next block fills.
        memory = run.lease(_activations, total + _GRAIN if keep else block_rows)
        store = run.store(memory)
        density, colour = points.new_zeros(total), points.new_zeros(total, 3)
        row_of_sample = counts.new_zeros(total)
        ray_of_sample = torch.repeat_interleave(counts)
        views = F.pad(encode(views, run.chain.view_octaves), (1, 0))  # the noise is added in float32

        end = counts.cumsum(0)[counts > 0]  # of each ray that is still going
        cursor = end - counts[counts > 0]
        thickness = points.new_zeros(len(end))
        evaluated = 0
        min_advance = _GPU_ADVANCE if points.is_cuda else _CPU_ADVANCE
        while len(end):
            advance = min(max(min_advance, block_rows // len(end)), int((end - cursor).max()))
            window = cursor[:, None] + torch.arange(advance, device=points.device)  # [rays, advance]
            present = window < end[:, None]
            chosen = window[present]
            for part, padded in run.blocks(len(chosen)):
                index = chosen[part]
                block = store.rows(evaluated + part.start if keep else 0, padded)
                _fill(block.sides[POSITION], encode(points[index], run.chain.position_octaves))
                _fill(block.sides[VIEW], views[ray_of_sample[index]])
                density[index] = (run.forward(block)[: len(index)] + noise[index]).relu()
                colour[index] = block.outputs[-1][: len(index), :3].float().sigmoid()
            row_of_sample[chosen] = torch.arange(evaluated, evaluated + len(chosen), device=points.device)
            evaluated += len(chosen)

            added = points.new_zeros(window.shape).masked_scatter_(present, density[chosen] * lengths[chosen])
            before = torch.cat([thickness[:, None], added], dim=1).cumsum(dim=1)  # [rays, advance + 1]
            density[window[present & (before[:, :-1] > opaque)]] = 0
            going = (cursor + advance < end) & ~(before[:, -1] > opaque)
            cursor, end, thickness = cursor[going] + advance, end[going], before[going, -1]

        colour *= (density != 0)[:, None]
        run.work.forward(evaluated, run.chain.flops)
        if keep:
            ctx.save_for_backward(density, colour, memory, flat)
            ctx.state = run, row_of_sample
        return density, colour

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_density: Tensor, d_colour: Tensor) -> tuple[Tensor | None, ...]:
        density, colour, memory, flat = ctx.saved_tensors
        run, row_of_sample = ctx.state
        live, gradient = chain_gradient(FieldOutput(density, colour), d_density, d_colour)
        total = torch.zeros_like(flat)
        store, scratch = run.store(memory), run.store(run.lease(_scratch, run.blocking.rows))
        for part, padded in run.blocks(len(live)):
            rows, upstream = row_of_sample[live[part]], gradient[part]
            # Padding repeats row 0, which is finite, under a gradient of 0.
            extra = padded - len(rows)
            rows, upstream = F.pad(rows, (0, extra)), F.pad(upstream, (0, 0, 0, extra))
            block = scratch.rows(0, padded)
            for source, target in zip(store.matrices()[:-1], block.matrices(), strict=False):
                torch.index_select(source, 0, rows, out=target)
            total += run.backward(block, upstream)
        run.work.backward(len(live), run.chain.flops)
        return None, None, None, total


def _fill(target: Tensor, values: Tensor) -> None:
    target.zero_()[: values.shape[0], : values.shape[1]] = values
