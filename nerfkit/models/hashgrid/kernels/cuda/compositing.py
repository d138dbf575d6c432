"""Compositing the kept samples of an image's rays. A ray that did not fit has none.

R  rays      N  packed samples
"""

import triton
import triton.language as tl
from torch import Tensor

from nerfkit.compute.triton_language import Ptr, Val, absorbed, kernel, programs, row_sum

from .. import types
from .choosing import Chosen
from .layout import KEPT_BLOCK

_RAYS = tl.constexpr(16)
RENDERED_ROW = tl.constexpr(types.RENDERED_COLUMNS)


def forward(chosen: Chosen, outputs: Tensor) -> Tensor:
    """Return [R, RENDERED_COLUMNS], from the networks' [N, 4] outputs."""
    rays, slots = chosen.steps.shape
    rendered = outputs.new_empty(rays, types.RENDERED_COLUMNS)
    _forward[(programs(rays, _RAYS),)](*chosen[:4], outputs, rendered, slots, len(outputs), num_warps=8)
    return rendered


@triton.jit
def packed_range(counts: Ptr, ends: Ptr, ray: Val, capacity: Val) -> Val:
    """Return the first of a ray's packed samples, and their count, which is 0 if they did not fit."""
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
    first, count = packed_range(counts, ends, ray, capacity)
    whole = tl.zeros([_RAYS, 1], tl.float32)
    longest = tl.max(count)
    start = 0
    while start < longest:
        rank = start + tl.arange(0, KEPT_BLOCK)[None, :]
        whole += row_sum(tl.load(thickness + ray * slots + rank, rank < count, 0.0))
        start += KEPT_BLOCK
    opacity = absorbed(whole)
    start = 0
    zeros = tl.zeros_like(whole)
    red, green, blue = zeros, zeros, zeros
    passed, middle, step_sum, distortion = zeros, zeros, zeros, zeros
    while start < longest:
        rank = start + tl.arange(0, KEPT_BLOCK)[None, :]
        live = rank < count
        rows = outputs + 4 * (first + rank)
        own = tl.load(thickness + ray * slots + rank, live, 0.0)
        before = passed + tl.cumsum(own, 1) - own
        weight = tl.exp(-before) * absorbed(own)
        gone = absorbed(before)
        red += row_sum(weight * tl.load(rows, live, 0.0))
        green += row_sum(weight * tl.load(rows + 1, live, 0.0))
        blue += row_sum(weight * tl.load(rows + 2, live, 0.0))
        share = tl.maximum(tl.minimum(gone + weight, 0.75 * opacity) - tl.maximum(gone, 0.25 * opacity), 0.0)
        step = tl.load(steps + ray * slots + rank, live, 0.0)
        middle += row_sum(share * step)
        in_front = step * (gone + weight) - step_sum - tl.cumsum(weight * step, 1)
        distortion += row_sum(2 * weight * in_front)
        step_sum += row_sum(weight * step)
        passed += row_sum(own)
        start += KEPT_BLOCK
    kept = tl.load(counts + ray)
    middle = middle / tl.maximum(0.5 * opacity, 1e-12)
    row = red, green, blue, opacity, step_sum, distortion, middle, kept, count == kept
    for column in tl.static_range(RENDERED_ROW):
        tl.store(rendered + RENDERED_ROW * ray + column, row[column].to(tl.float32))
