"""Blending a tile's Gaussians front to back, and the backward pass of that.

A program is one warp, and has one tile. Its blocks are [ROWS, 32]: each thread has ROWS pixels of one column.
"""

import triton
import triton.language as tl

from nerfkit.compute.triton_language import Ptr, Val, constants, kernel

from .. import types as t
from .layout import (
    CHUNK,
    DEPTH,
    LOG_OPACITY,
    PLANES,
    PROJECTED,
    RED,
    TILE_HEIGHT,
    TILE_WIDTH,
    XX,
    XY,
    YY,
    X,
    Y,
    load_row,
)

MIN_ALPHA, MAX_ALPHA = constants(t, "MIN_ALPHA MAX_ALPHA")
_LANES = tl.constexpr(32)
_ROWS = tl.constexpr(int(TILE_WIDTH) * int(TILE_HEIGHT) // 32)


@kernel
def blend(
    projected: Ptr,
    entries: Ptr,
    starts: Ptr,
    planes: Ptr,
    width: tl.int32,
    height: tl.int32,
    limit: tl.float32,
) -> None:
    """Write [PLANES, height, width] `planes`. `entries` has the Gaussians of each tile in turn, from `starts`."""
    x, y, is_inside = _pixels(width, height)
    light = tl.where(is_inside, 1.0, 0.0)
    red, green, blue = tl.zeros_like(light), tl.zeros_like(light), tl.zeros_like(light)
    depth, median = tl.zeros_like(light), tl.zeros_like(light)
    first, stop = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    while (first < stop) & (tl.max(light) > limit):
        chunk = _chunk(projected, entries, first, stop)
        for k in tl.static_range(CHUNK):
            gaussian = chunk[k][1]
            alpha = _alphas(gaussian, first + k < stop, x, y, light > limit)[2]
            weight = alpha * light
            red += weight * gaussian[RED][None, :]
            green += weight * gaussian[RED + 1][None, :]
            blue += weight * gaussian[RED + 2][None, :]
            depth += weight * gaussian[DEPTH][None, :]
            median = tl.where((alpha > 0) & (light > 0.5), gaussian[DEPTH][None, :], median)
            light -= weight
        first += CHUNK
    results = (red, green, blue, depth, light, median)
    for plane in tl.static_range(PLANES):
        tl.store(planes + (plane * height + y) * width + x, results[plane], is_inside)


@kernel
def blend_backward(
    projected: Ptr,
    entries: Ptr,
    starts: Ptr,
    upstream: Ptr,
    sums: Ptr,
    width: tl.int32,
    height: tl.int32,
    limit: tl.float32,
) -> None:
    """Add to each Gaussian's row of `sums`, given the [PLANES, height, width] gradient `upstream`."""
    x, y, is_inside = _pixels(width, height)
    light = tl.where(is_inside, 1.0, 0.0)
    given: Val = ()
    for plane in tl.static_range(PLANES):
        given += (tl.load(upstream + (plane * height + y) * width + x, is_inside, 0.0),)
    to_come = given[4]
    lane = tl.arange(0, _LANES)
    first, stop = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    while (first < stop) & (tl.max(light) > limit):
        chunk = _chunk(projected, entries, first, stop)
        for k in tl.static_range(CHUNK):
            offset, gaussian = chunk[k]
            dx, dy, alpha = _alphas(gaussian, first + k < stop, x, y, light > limit)
            weight = alpha * light
            own = given[0] * gaussian[RED][None, :]
            for channel in tl.static_range(1, 4):
                own += given[channel] * gaussian[RED + channel][None, :]
            to_come -= weight * own
            light -= weight
            root = tl.rsqrt(1.0 - alpha)  # a division would take several instructions more
            d = tl.where(alpha < MAX_ALPHA, weight * own - to_come * alpha * root * root, 0.0)

            plain, by_y, by_yy = tl.sum(d, 0), tl.sum(d * dy, 0), tl.sum(d * dy * dy, 0)
            parts: Val = (plain, plain * dx, by_y, plain * dx * dx, by_y * dx, by_yy)
            for channel in tl.static_range(4):
                parts += (tl.sum(weight * given[channel], 0),)
            parts += (tl.sum(weight, 0), tl.sum(weight * given[5], 0))
            totals = _sums_by_lane(parts)
            tl.atomic_add(sums + offset + lane, totals, (lane < PROJECTED) & (totals != 0), sem="relaxed")
        first += CHUNK


@triton.jit
def _pixels(width: Val, height: Val) -> Val:
    """Return the [32] columns and [ROWS, 32] rows of this program's pixels, and which are in the image."""
    across = (width + TILE_WIDTH - 1) // TILE_WIDTH
    lane = tl.arange(0, _LANES)
    x = tl.program_id(0) % across * TILE_WIDTH + lane % TILE_WIDTH
    y = tl.program_id(0) // across * TILE_HEIGHT + lane // TILE_WIDTH
    y = y[None, :] + tl.arange(0, _ROWS)[:, None] * (_LANES // TILE_WIDTH)
    return x, y, (x[None, :] < width) & (y < height)


@triton.jit
def _chunk(projected: Ptr, entries: Ptr, first: Val, stop: Val) -> Val:
    """Return the offsets and the rows of the next Gaussians. They are loaded together, so that the waits overlap."""
    lane = tl.arange(0, _LANES)
    chunk: Val = ()
    for k in tl.static_range(CHUNK):
        offset = tl.load(entries + tl.minimum(first + k, stop - 1)).to(tl.int64) * PROJECTED
        rows = tl.broadcast_to(projected + offset, [_LANES])
        chunk += ((offset, load_row(rows, lane >= 0, PROJECTED)),)
    return chunk


@triton.jit
def _alphas(gaussian: Val, is_listed: Val, x: Val, y: Val, is_open: Val) -> Val:
    """Return x and y from a Gaussian's centre to each pixel, and its alpha at those that are open."""
    dx = x.to(tl.float32) + 0.5 - gaussian[X]
    dy = y.to(tl.float32) + 0.5 - gaussian[Y][None, :]
    constant = tl.where(is_listed, gaussian[LOG_OPACITY] + gaussian[XX] * dx * dx, -1e30)
    power = constant[None, :] + dy * ((gaussian[XY] * dx)[None, :] + gaussian[YY][None, :] * dy)
    alpha = tl.minimum(tl.exp2(power), MAX_ALPHA)
    return dx, dy, tl.where(is_open & (alpha > MIN_ALPHA), alpha, 0.0)


@triton.jit
def _sums_by_lane(parts: Val) -> Val:
    """Sum each of 12 [32] parts over the warp, and return sum k in lane k.

    In each round a lane keeps half its parts and swaps the others, so this takes 13 shuffles and not 60.
    """
    parts = _swapped(_swapped(parts, 6, 1), 3, 2)
    parts = _swapped(_swapped((parts[0], parts[1], parts[2], parts[2]), 2, 4), 1, 8)
    return parts[0] + tl.gather(parts[0], tl.arange(0, _LANES) ^ 16, 0)


@triton.jit
def _swapped(parts: Val, PAIRS: tl.constexpr, BIT: tl.constexpr) -> Val:
    lane = tl.arange(0, _LANES)
    is_second = (lane & BIT) != 0
    kept: Val = ()
    for k in tl.static_range(PAIRS):
        own = tl.where(is_second, parts[2 * k + 1], parts[2 * k])
        other = tl.where(is_second, parts[2 * k], parts[2 * k + 1])
        kept += (own + tl.gather(other, lane ^ BIT, 0),)
    return kept
