"""Blending a tile's Gaussians front to back, and the backward pass of that, with one tile in each program.

A program takes CHUNK Gaussians at a time, as the rows of a block whose columns are the tile's pixels.
"""

import triton
import triton.language as tl

from nerfkit.compute.triton_language import Ptr, Val, constants, kernel

from .. import types as t
from .projection import DEPTH, OPACITY, RED, ROW, SUM_ERROR, SUM_RED, SUM_WEIGHT, TILE, XX, XY, YY, X, Y

CHUNK = tl.constexpr(8)
_NONE = tl.constexpr(1e30)  # more than any inverse depth
MIN_ALPHA, MAX_ALPHA = constants(t, "MIN_ALPHA MAX_ALPHA")
PLANES = tl.constexpr(
    6
)  # for each pixel: the sums of the colour and inverse depth, the transmittance, the median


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
        offsets, is_listed = _chunk(entries, first, stop)
        row = projected + offsets
        _, _, alpha, before = _alphas(row, is_listed, x, y, light, limit)
        weight = alpha * before
        depths = tl.load(row + DEPTH)
        red += tl.sum(weight * tl.load(row + RED), 0)
        green += tl.sum(weight * tl.load(row + RED + 1), 0)
        blue += tl.sum(weight * tl.load(row + RED + 2), 0)
        depth += tl.sum(weight * depths, 0)
        last = tl.min(tl.where((alpha > 0) & (before > 0.5), depths, _NONE), 0)
        median = tl.where(last < _NONE, last, median)
        light -= tl.sum(weight, 0)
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
    """Add to each Gaussian's row of `sums`.

    `upstream` is [PLANES, height, width]: the gradients of the colour and the depth, the dot product of the pixel's
    result with its gradient, and its error.
    """
    x, y, is_inside = _pixels(width, height)
    light = tl.where(is_inside, 1.0, 0.0)
    given: Val = ()
    for plane in tl.static_range(PLANES):
        given += (tl.load(upstream + (plane * height + y) * width + x, is_inside, 0.0),)
    to_come = given[4]
    first, stop = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    while (first < stop) & (tl.max(light) > limit):
        offsets, is_listed = _chunk(entries, first, stop)
        row = projected + offsets
        dx, dy, alpha, before = _alphas(row, is_listed, x, y, light, limit)
        weight = alpha * before
        own = tl.zeros_like(alpha)
        for k in tl.static_range(4):
            own += given[k][None, :] * tl.load(row + RED + k)
        behind = to_come[None, :] - tl.cumsum(weight * own, 0)
        d = tl.where(alpha < MAX_ALPHA, weight * own - behind * alpha / (1.0 - alpha), 0.0)

        weights = tl.sum(weight, 1, keep_dims=True)
        is_seen = is_listed & (weights > 0)
        out = sums + offsets
        moments = (d, d * dx, d * dy, d * dx * dx, d * dx * dy, d * dy * dy)
        for k in tl.static_range(6):
            _add_sums(out + k, moments[k], is_seen)
        for k in tl.static_range(4):
            _add_sums(out + SUM_RED + k, weight * given[k][None, :], is_seen)
        _add_sums(out + SUM_ERROR, weight * given[5][None, :], is_seen)
        tl.atomic_add(out + SUM_WEIGHT, weights, is_seen, sem="relaxed")
        to_come -= tl.sum(weight * own, 0)
        light -= tl.sum(weight, 0)
        first += CHUNK


@triton.jit
def _pixels(width: Val, height: Val) -> Val:
    """Return the columns and rows of this program's pixels, and which are in the image."""
    across = (width + TILE - 1) // TILE
    pixels = tl.arange(0, TILE * TILE)
    x = tl.program_id(0) % across * TILE + pixels % TILE
    y = tl.program_id(0) // across * TILE + pixels // TILE
    return x, y, (x < width) & (y < height)


@triton.jit
def _chunk(entries: Ptr, first: Val, stop: Val) -> Val:
    """Return the [CHUNK, 1] offsets of the next Gaussians' rows, and which of them are not past the end."""
    places = first + tl.arange(0, CHUNK)[:, None]
    return tl.load(entries + tl.minimum(places, stop - 1)).to(tl.int64) * ROW, places < stop


@triton.jit
def _alphas(row: Ptr, is_listed: Val, x: Val, y: Val, light: Val, limit: Val) -> Val:
    """Return x and y from each Gaussian's centre to each pixel, its alpha there, and the transmittance before it."""
    dx, dy = x[None, :] + 0.5 - tl.load(row + X), y[None, :] + 0.5 - tl.load(row + Y)
    distance = (tl.load(row + XX) * dx + 2.0 * tl.load(row + XY) * dy) * dx + tl.load(row + YY) * dy * dy
    alpha = tl.minimum(tl.load(row + OPACITY) * tl.exp(-0.5 * tl.maximum(distance, 0.0)), MAX_ALPHA)
    alpha = tl.where(is_listed & (alpha > MIN_ALPHA), alpha, 0.0)
    before = light[None, :] * tl.cumprod(1.0 - alpha, 0) / (1.0 - alpha)
    return dx, dy, tl.where(before > limit, alpha, 0.0), before


@triton.jit
def _add_sums(places: Ptr, values: Val, mask: Val) -> None:
    tl.atomic_add(places, tl.sum(values, 1, keep_dims=True), mask, sem="relaxed")
