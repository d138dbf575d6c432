"""Listing each tile's Gaussians from the front to the back. An entry is one Gaussian in one tile."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.compute.triton_language import Ptr, Val, kernel, programs
from nerfkit.errors import RunError

from ..types import MIN_ALPHA, View
from .layout import LOG_OPACITY, PROJECTED, TILE_HEIGHT, TILE_WIDTH, XX, XY, YY, X, Y, load_row

_BLOCK = tl.constexpr(128)
_FAINTEST = tl.constexpr(math.log2(MIN_ALPHA) - 0.01)  # with a margin for rounding
_SHORT = 2**15  # fewer tiles are numbered in 16 bits, which halves the passes of the radix sort


def binned(
    projected: Tensor, boxes: Tensor, order: Tensor, ends: Tensor, total: int, view: View
) -> tuple[Tensor, Tensor]:
    """Return the Gaussians of each tile in turn, and where each tile's start.

    `order` has the Gaussians from the front, and `ends` the running count of their boxes' tiles, up to `total`.
    """
    if total >= 2**31 - int(_BLOCK):
        raise RunError("too many Gaussians cover too much of this image. Render it smaller")
    across = programs(view.width, TILE_WIDTH)
    count = across * programs(view.height, TILE_HEIGHT)
    blocks = programs(total, _BLOCK)
    owners = boxes.new_empty(blocks * int(_BLOCK))
    tiles = torch.empty_like(owners)
    _entries[(blocks,)](projected, boxes, order, ends, owners, tiles, len(ends), total, across, count)
    tiles, by_tile = (tiles.short() if count < _SHORT else tiles).sort(stable=True)
    every = torch.arange(count + 1, dtype=tiles.dtype, device=tiles.device)
    return owners.index_select(0, by_tile), torch.searchsorted(tiles, every, out_int32=True)


@kernel
def _entries(
    projected: Ptr,
    boxes: Ptr,
    order: Ptr,
    ends: Ptr,
    owners: Ptr,
    tiles: Ptr,
    gaussians: tl.int32,
    total: tl.int32,
    across: tl.int32,
    nowhere: tl.int32,
) -> None:
    """Write each entry's Gaussian and tile. The tile is `nowhere` if the ellipse misses that part of its box."""
    place = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    exists = place < total
    # A binary search for the first Gaussian whose entries end after this one.
    rank = tl.zeros_like(place)
    left_over = gaussians
    while left_over > 1:
        half = left_over // 2
        rank = tl.where(tl.load(ends + rank + half - 1) <= place, rank + half, rank)
        left_over -= half
    owner = tl.load(order + rank)
    left, top, wide, count = load_row(boxes + 4 * owner, exists, 4)
    within = place - (tl.load(ends + rank).to(tl.int32) - count)
    wide = tl.maximum(wide, 1)
    column, row = left + within % wide, top + within // wide
    peak = _peak(load_row(projected + PROJECTED * owner, exists, 8), column * TILE_WIDTH, row * TILE_HEIGHT)
    tl.store(owners + place, owner.to(tl.int32))
    tl.store(tiles + place, tl.where(exists & (peak > _FAINTEST), row * across + column, nowhere))


@triton.jit
def _peak(gaussian: Val, left: Val, top: Val) -> Val:
    """Return the greatest logarithm of alpha in a tile. That is at the centre, or on an edge that faces it."""
    low_x, low_y = left + 0.5 - gaussian[X], top + 0.5 - gaussian[Y]
    xx, xy, yy = tl.minimum(gaussian[XX], -1e-30), gaussian[XY], tl.minimum(gaussian[YY], -1e-30)
    x = _clamped(0.0, low_x, TILE_WIDTH)
    y = _clamped(-0.5 * xy * x / yy, low_y, TILE_HEIGHT)
    beside = (xx * x + xy * y) * x + yy * y * y
    y = _clamped(0.0, low_y, TILE_HEIGHT)
    x = _clamped(-0.5 * xy * y / xx, low_x, TILE_WIDTH)
    return gaussian[LOG_OPACITY] + tl.maximum(beside, (xx * x + xy * y) * x + yy * y * y)


@triton.jit
def _clamped(offset: Val, low: Val, PIXELS: tl.constexpr) -> Val:
    return tl.minimum(tl.maximum(offset, low), low + (PIXELS - 1))
