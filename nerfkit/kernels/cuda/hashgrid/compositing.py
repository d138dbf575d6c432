"""Blending each ray's kept samples, forward and backward. A ray that did not fit has none.

R  rays      N  packed samples
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.kernels import hash_types
from nerfkit.kernels.cuda.hashgrid.choosing import Chosen
from nerfkit.kernels.cuda.hashgrid.layout import BACKGROUND, KEPT_BLOCK, ROW, SIDE, SIZES
from nerfkit.kernels.cuda.language import Ptr, Val, absorbed, cell_of, kernel, load3, programs

_RAYS = tl.constexpr(16)
_SURFACE_WEIGHT, _LEASE = tl.constexpr(hash_types.SURFACE_WEIGHT), tl.constexpr(hash_types.LEASE)


def forward(shots: Tensor, chosen: Chosen, outputs: Tensor) -> Tensor:
    """[R, 5], as `Tracer.render` gives it."""
    seen = shots.new_empty(len(shots), 5)
    _forward[(programs(len(shots), _RAYS),)](
        shots, *chosen[:4], outputs, seen, chosen.steps.shape[1], len(outputs), num_warps=8
    )
    return seen


def backward(
    shots: Tensor,
    chosen: Chosen,
    outputs: Tensor,
    upstream: Tensor,
    points: Tensor,
    dials: tuple[Tensor, Tensor],
    life: Tensor,
) -> Tensor:
    """From [R, 4] gradients for colour and spread to [N, 4] for the logits. It also renews `life`."""
    assert chosen.steps.shape[1] == int(KEPT_BLOCK), "training must thin its samples"
    slopes = torch.empty_like(outputs)
    _backward[(programs(len(shots), _RAYS),)](
        shots, *chosen[:4], outputs, upstream, points, *dials, life, slopes, len(outputs), num_warps=8
    )
    return slopes


@triton.jit
def _stretch(counts: Ptr, ends: Ptr, ray: Val, capacity: Val) -> Val:
    end = tl.load(ends + ray)
    count = tl.where(end <= capacity, tl.load(counts + ray), 0)
    return end - count, count


@kernel
def _forward(
    shots: Ptr,
    steps: Ptr,
    thickness: Ptr,
    counts: Ptr,
    ends: Ptr,
    outputs: Ptr,
    seen: Ptr,
    slots: tl.int32,
    capacity: tl.int32,
) -> None:
    ray = tl.program_id(0) * _RAYS + tl.arange(0, _RAYS)[:, None]
    first, count = _stretch(counts, ends, ray, capacity)
    whole, longest, start = tl.zeros([_RAYS, 1], tl.float32), tl.max(count), 0
    while start < longest:
        rank = start + tl.arange(0, KEPT_BLOCK)[None, :]
        whole += tl.sum(tl.load(thickness + ray * slots + rank, rank < count, 0.0), 1, keep_dims=True)
        start += KEPT_BLOCK
    opacity, behind = absorbed(whole), load3(shots + ray * ROW + BACKGROUND)
    red, green, blue = behind[0] * tl.exp(-whole), behind[1] * tl.exp(-whole), behind[2] * tl.exp(-whole)
    passed, middle, start = tl.zeros_like(whole), tl.zeros_like(whole), 0
    while start < longest:
        rank = start + tl.arange(0, KEPT_BLOCK)[None, :]
        live, rows = rank < count, outputs + 4 * (first + rank)
        own = tl.load(thickness + ray * slots + rank, live, 0.0)
        before = passed + tl.cumsum(own, 1) - own
        weight, gone = tl.exp(-before) * absorbed(own), absorbed(before)
        red += tl.sum(weight * tl.load(rows, live, 0.0), 1, keep_dims=True)
        green += tl.sum(weight * tl.load(rows + 1, live, 0.0), 1, keep_dims=True)
        blue += tl.sum(weight * tl.load(rows + 2, live, 0.0), 1, keep_dims=True)
        share = tl.maximum(tl.minimum(gone + weight, 0.75 * opacity) - tl.maximum(gone, 0.25 * opacity), 0.0)
        middle += tl.sum(share * tl.load(steps + ray * slots + rank, live, 0.0), 1, keep_dims=True)
        passed += tl.sum(own, 1, keep_dims=True)
        start += KEPT_BLOCK
    row = red, green, blue, opacity, middle / tl.maximum(0.5 * opacity, 1e-12)
    for column in tl.static_range(5):
        tl.store(seen + 5 * ray + column, row[column])


@kernel
def _backward(
    shots: Ptr,
    steps: Ptr,
    thickness: Ptr,
    counts: Ptr,
    ends: Ptr,
    outputs: Ptr,
    upstream: Ptr,
    points: Ptr,
    whole: Ptr,
    real: Ptr,
    life: Ptr,
    slopes: Ptr,
    capacity: tl.int32,
) -> None:
    ray, rank = tl.program_id(0) * _RAYS + tl.arange(0, _RAYS)[:, None], tl.arange(0, KEPT_BLOCK)[None, :]
    first, count = _stretch(counts, ends, ray, capacity)
    live, rows = rank < count, 4 * (first + rank)
    own = tl.load(thickness + ray * KEPT_BLOCK + rank, live, 0.0)
    step = tl.load(steps + ray * KEPT_BLOCK + rank, live, 0.0)
    through = tl.cumsum(own, 1)
    weight = tl.exp(own - through) * absorbed(own)

    # `along` is the loss's gradient for each weight. For the spread, it takes the samples in front less those behind.
    mass = 2 * tl.cumsum(weight, 1) - tl.sum(weight, 1, keep_dims=True)
    moment = 2 * tl.cumsum(weight * step, 1) - tl.sum(weight * step, 1, keep_dims=True)
    along = 2 * tl.load(upstream + 4 * ray + 3) * (step * mass - moment)
    for channel in tl.static_range(3):
        colour, slope = tl.load(outputs + rows + channel, live, 0.0), tl.load(upstream + 4 * ray + channel)
        along += slope * (colour - tl.load(shots + ray * ROW + BACKGROUND + channel))
        tl.store(slopes + rows + channel, slope * weight * colour * (1 - colour), live)
    hidden = tl.cumsum(weight * along, 1, reverse=True) - weight * along
    tl.store(
        slopes + rows + 3, own * (tl.exp(-through) * along - tl.where(rank + 1 < count, hidden, 0.0)), live
    )

    shows, scale, sizes = live & (weight > _SURFACE_WEIGHT), 1 / tl.load(real + SIDE), load3(whole + SIZES)
    x = tl.load(points + rows, shows, 0.0)
    y = tl.load(points + rows + 1, shows, 0.0)
    z = tl.load(points + rows + 2, shows, 0.0)
    tl.store(life + cell_of(x * scale, y * scale, z * scale, sizes[0], sizes[1], sizes[2]), _LEASE, shows)
