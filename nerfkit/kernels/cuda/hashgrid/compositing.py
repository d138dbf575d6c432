"""Blending each ray's kept samples, forward and backward. A ray that did not fit has none.

R  rays      N  packed samples
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.kernels import hash_types
from nerfkit.kernels.cuda.hashgrid.choosing import Chosen
from nerfkit.kernels.cuda.hashgrid.layout import KEPT_BLOCK, SIDE, SIZES
from nerfkit.kernels.cuda.language import Ptr, Val, absorbed, cell_of, constants, kernel, load3, programs

_RAYS = tl.constexpr(16)
SURFACE_WEIGHT, TIME_TO_LIVE, OPACITY, STEP_SUM, DISTORTION, GRADIENT_ROW, RENDERED_ROW = constants(
    hash_types, "SURFACE_WEIGHT TIME_TO_LIVE OPACITY STEP_SUM DISTORTION GRADIENT_COLUMNS RENDERED_COLUMNS"
)


def forward(chosen: Chosen, outputs: Tensor) -> Tensor:
    """Return [R, RENDERED_COLUMNS], from the networks' [N, 4] outputs."""
    rays, slots = chosen.steps.shape
    rendered = outputs.new_empty(rays, hash_types.RENDERED_COLUMNS)
    _forward[(programs(rays, _RAYS),)](*chosen[:4], outputs, rendered, slots, len(outputs), num_warps=8)
    return rendered


def backward(
    chosen: Chosen,
    outputs: Tensor,
    upstream: Tensor,
    points: Tensor,
    numbers: tuple[Tensor, Tensor],
    ttl: Tensor,
) -> Tensor:
    """Turn [R, GRADIENT_COLUMNS] into [N, 4] for the logits, and renew the time to live of the surface's cells."""
    assert chosen.steps.shape[1] == int(KEPT_BLOCK), "training must thin its samples"
    grads = torch.empty_like(outputs)
    _backward[(programs(len(upstream), _RAYS),)](
        *chosen[:4], outputs, upstream, points, *numbers, ttl, grads, len(outputs), num_warps=8
    )
    return grads


@triton.jit
def _stretch(counts: Ptr, ends: Ptr, ray: Val, capacity: Val) -> Val:
    end = tl.load(ends + ray)
    count = tl.where(end <= capacity, tl.load(counts + ray), 0)
    return end - count, count


@kernel
def _forward(
    steps: Ptr,
    thickness: Ptr,
    counts: Ptr,
    ends: Ptr,
    outputs: Ptr,
    rendered: Ptr,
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
    opacity, start = absorbed(whole), 0
    red, green, blue = tl.zeros_like(whole), tl.zeros_like(whole), tl.zeros_like(whole)
    passed, middle = tl.zeros_like(whole), tl.zeros_like(whole)
    step_sum, distortion = tl.zeros_like(whole), tl.zeros_like(whole)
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
        step = tl.load(steps + ray * slots + rank, live, 0.0)
        middle += tl.sum(share * step, 1, keep_dims=True)
        in_front = step * (gone + weight) - step_sum - tl.cumsum(weight * step, 1)
        distortion += tl.sum(2 * weight * in_front, 1, keep_dims=True)
        step_sum += tl.sum(weight * step, 1, keep_dims=True)
        passed += tl.sum(own, 1, keep_dims=True)
        start += KEPT_BLOCK
    kept, middle = tl.load(counts + ray), middle / tl.maximum(0.5 * opacity, 1e-12)
    row = red, green, blue, opacity, step_sum, distortion, middle, kept, count == kept
    for column in tl.static_range(RENDERED_ROW):
        tl.store(rendered + RENDERED_ROW * ray + column, row[column].to(tl.float32))


@kernel
def _backward(
    steps: Ptr,
    thickness: Ptr,
    counts: Ptr,
    ends: Ptr,
    outputs: Ptr,
    upstream: Ptr,
    points: Ptr,
    integers: Ptr,
    floats: Ptr,
    ttl: Ptr,
    grads: Ptr,
    capacity: tl.int32,
) -> None:
    ray, rank = tl.program_id(0) * _RAYS + tl.arange(0, _RAYS)[:, None], tl.arange(0, KEPT_BLOCK)[None, :]
    first, count = _stretch(counts, ends, ray, capacity)
    live, rows = rank < count, 4 * (first + rank)
    own = tl.load(thickness + ray * KEPT_BLOCK + rank, live, 0.0)
    step = tl.load(steps + ray * KEPT_BLOCK + rank, live, 0.0)
    through = tl.cumsum(own, 1)
    weight = tl.exp(own - through) * absorbed(own)

    # `along` is the loss's gradient for each weight. The distortion takes the samples in front less those behind.
    mass = 2 * tl.cumsum(weight, 1) - tl.sum(weight, 1, keep_dims=True)
    moment = 2 * tl.cumsum(weight * step, 1) - tl.sum(weight * step, 1, keep_dims=True)
    given = upstream + GRADIENT_ROW * ray
    along = tl.load(given + OPACITY) + tl.load(given + STEP_SUM) * step
    along += 2 * tl.load(given + DISTORTION) * (step * mass - moment)
    for channel in tl.static_range(3):
        colour, grad = tl.load(outputs + rows + channel, live, 0.0), tl.load(given + channel)
        along += grad * colour
        tl.store(grads + rows + channel, grad * weight * colour * (1 - colour), live)
    hidden = tl.cumsum(weight * along, 1, reverse=True) - weight * along
    tl.store(
        grads + rows + 3, own * (tl.exp(-through) * along - tl.where(rank + 1 < count, hidden, 0.0)), live
    )

    is_surface, scale, sizes = (
        live & (weight > SURFACE_WEIGHT),
        1 / tl.load(floats + SIDE),
        load3(integers + SIZES),
    )
    x = tl.load(points + rows, is_surface, 0.0)
    y = tl.load(points + rows + 1, is_surface, 0.0)
    z = tl.load(points + rows + 2, is_surface, 0.0)
    tl.store(
        ttl + cell_of(x * scale, y * scale, z * scale, sizes[0], sizes[1], sizes[2]), TIME_TO_LIVE, is_surface
    )
