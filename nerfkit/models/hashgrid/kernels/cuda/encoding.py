"""The hash encoding, forward and backward.

R  rays      N  packed samples
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.compute.triton_language import Ptr, Val, kernel, load3, programs, row_sum

from ..types import HashNet
from .layout import ENCODED, FEATURES, LEVELS, PADDED, PADDED_LEVELS, SAMPLE_BLOCK, TRAINED_LEVELS


class PackedSamples(NamedTuple):
    points: Tensor  # [N, 4] x, y, z and the sample's ray
    views: Tensor  # [R, VIEW] the rays' encoded directions
    total: Tensor  # [1] int32: the count of real samples, which come first


def encode(net: HashNet, samples: PackedSamples, dtype: torch.dtype) -> Tensor:
    """Return the [N, ENCODED] features."""
    features = samples.points.new_empty(len(samples.points), int(ENCODED), dtype=dtype)
    _launch(_encode, samples, net.table, net.scales, net.hashing, features)
    return features


def scatter(net: HashNet, samples: PackedSamples, upstream: Tensor, integers: Tensor, out: tuple) -> None:
    """Add [N, ENCODED] `upstream` to `out`, which is the table's gradient and its marks on the entries touched."""
    _launch(_scatter, samples, upstream, net.scales, net.hashing, integers, *out)


def point_gradients(net: HashNet, samples: PackedSamples, upstream: Tensor) -> Tensor:
    """Return the [N, 3] gradients of the points."""
    out = samples.points.new_zeros(len(samples.points), 3)
    _launch(_point_grads, samples, upstream, net.table, net.scales, net.hashing, out)
    return out


def _launch(function: kernel, samples: PackedSamples, *rest: Tensor) -> None:
    points, _, total = samples
    function[(programs(len(points), SAMPLE_BLOCK),)](points, total, *rest, num_warps=8)


@triton.jit
def features_at(
    points: Val, live: Val, table: Ptr, scales: Ptr, hashing: Ptr, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> Val:
    """Return the [N, COUNT * FEATURES] features of [N] points in the levels from FIRST on, or 0 past the last."""
    x, y, z = points
    level = FIRST + tl.arange(0, COUNT)[None, :, None]
    entries, shares, _ = _locate(x[:, None, None], y[:, None, None], z[:, None, None], level, scales, hashing)
    mask = live[:, None, None] & (level < LEVELS)
    columns = tl.arange(0, FEATURES)[None, None, :]
    blend = tl.zeros([live.shape[0], COUNT, FEATURES], tl.float32)
    for corner in tl.static_range(4):
        blend += shares[corner] * tl.load(table + entries[corner] * FEATURES + columns, mask, 0.0)
    return tl.reshape(tl.where(mask, blend, 0.0), [live.shape[0], COUNT * FEATURES])


@triton.jit
def _locate(x: Val, y: Val, z: Val, level: Val, scales: Ptr, hashing: Ptr) -> Val:
    """Turn [N, 1, 1] points and [1, L, 1] levels into four [N, L, 1] entries, their weights, and the axes' order."""
    level = tl.minimum(level, LEVELS - 1)
    scale = tl.load(scales + level)
    row = hashing + 5 * level
    for_a, for_b, for_c = load3(row)
    x, y, z = x * scale, y * scale, z * scale
    a, b, c = y + z, x + z, x + y
    i, j, k = tl.floor(a), tl.floor(b), tl.floor(c)
    a, b, c = a - i, b - j, c - k
    # Ties go to opposite ends, so the first axis is never the last.
    a_first, c_last = (a >= b) & (a >= c), (c <= a) & (c <= b)
    b_first, b_last = (a < b) & (b >= c), (b <= a) & (b < c)
    high, low = tl.maximum(tl.maximum(a, b), c), tl.minimum(tl.minimum(a, b), c)
    middle = tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))
    near = i.to(tl.int32) * for_a + j.to(tl.int32) * for_b + k.to(tl.int32) * for_c
    far = near + for_a + for_b + for_c
    second = near + tl.where(a_first, for_a, tl.where(b_first, for_b, for_c))
    third = far - tl.where(c_last, for_c, tl.where(b_last, for_b, for_a))
    shift, first = tl.load(row + 3).to(tl.uint32), tl.load(row + 4)
    entries = (
        (near.to(tl.uint32) >> shift).to(tl.int32) + first,
        (second.to(tl.uint32) >> shift).to(tl.int32) + first,
        (third.to(tl.uint32) >> shift).to(tl.int32) + first,
        (far.to(tl.uint32) >> shift).to(tl.int32) + first,
    )
    return entries, (1 - high, high - middle, middle - low, low), (a_first, b_first, b_last, c_last, scale)


@kernel
def _encode(points: Ptr, total: Ptr, table: Ptr, scales: Ptr, hashing: Ptr, features: Ptr) -> None:
    start, count = tl.program_id(0) * SAMPLE_BLOCK, tl.load(total)
    if start < count:
        rows, columns = start + tl.arange(0, SAMPLE_BLOCK), tl.arange(0, PADDED)[None, :]
        blend = features_at(load3(points + 4 * rows), rows < count, table, scales, hashing, 0, PADDED_LEVELS)
        tl.store(features + rows[:, None] * ENCODED + columns, blend, columns < ENCODED)


@kernel
def _scatter(
    points: Ptr, total: Ptr, upstream: Ptr, scales: Ptr, hashing: Ptr, integers: Ptr, out: Ptr, touched: Ptr
) -> None:
    start, count = tl.program_id(0) * SAMPLE_BLOCK, tl.load(total)
    if start < count:
        rows = start + tl.arange(0, SAMPLE_BLOCK)[:, None, None]
        level, columns = tl.arange(0, PADDED_LEVELS)[None, :, None], tl.arange(0, FEATURES)[None, None, :]
        live = (rows < count) & (level < tl.minimum(tl.load(integers + TRAINED_LEVELS), LEVELS))
        x, y, z = load3(points + 4 * rows)
        entries, shares, _ = _locate(x, y, z, level, scales, hashing)
        grad = tl.load(upstream + rows * ENCODED + level * FEATURES + columns, live, 0.0)
        for corner in tl.static_range(4):
            tl.atomic_add(out + entries[corner] * FEATURES + columns, shares[corner] * grad, live, "relaxed")
            tl.store(touched + entries[corner], 1, live)


@kernel
def _point_grads(
    points: Ptr, total: Ptr, upstream: Ptr, table: Ptr, scales: Ptr, hashing: Ptr, out: Ptr
) -> None:
    start, count = tl.program_id(0) * SAMPLE_BLOCK, tl.load(total)
    if start < count:
        rows = start + tl.arange(0, SAMPLE_BLOCK)[:, None, None]
        level, columns = tl.arange(0, PADDED_LEVELS)[None, :, None], tl.arange(0, FEATURES)[None, None, :]
        live = (rows < count) & (level < LEVELS)
        x, y, z = load3(points + 4 * rows)
        entries, _, order = _locate(x, y, z, level, scales, hashing)
        a_first, b_first, b_last, c_last, scale = order
        grad = tl.load(upstream + rows * ENCODED + level * FEATURES + columns, live, 0.0) * scale
        near, second = _for_weight(table, entries[0], grad, live), _for_weight(table, entries[1], grad, live)
        third, far = _for_weight(table, entries[2], grad, live), _for_weight(table, entries[3], grad, live)
        first, middle, last = second - near, third - second, far - third
        for_a = tl.where(a_first, first, tl.where(b_last | c_last, middle, last))
        for_b = tl.where(b_first, first, tl.where(b_last, last, middle))
        for_c = far - near - for_a - for_b
        tl.store(out + 3 * rows, row_sum(for_b + for_c))
        tl.store(out + 3 * rows + 1, row_sum(for_a + for_c))
        tl.store(out + 3 * rows + 2, row_sum(for_a + for_b))


@triton.jit
def _for_weight(table: Ptr, entry: Val, grad: Val, live: Val) -> Val:
    """Return the loss's gradient for a corner's weight."""
    row = tl.load(table + entry * FEATURES + tl.arange(0, FEATURES)[None, None, :], live, 0.0)
    return tl.sum(row * grad, 2, keep_dims=True)
