"""Tracing training rays, with unbiased estimates of their pixels and derivatives. The twin explains the method.

One kernel encodes, runs both networks and composites, a few samples from each of a few rays at a time. Only the samples
that are kept for the backward pass reach memory.

R  rays      K  slots for each ray's kept samples      N  packed samples
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.compute.triton_language import (
    Ptr,
    Val,
    absorbed,
    cell_of,
    constants,
    dot_kernel,
    kernel,
    load3,
    programs,
)

from .. import types as hash_types
from ..types import HashNet
from .choosing import ALONG, TYPES, Chosen, block_for, density_at
from .compositing import RENDERED_ROW, stretch
from .layout import KEPT_BLOCK, MIN_TRANSMITTANCE, MIN_WEIGHT, SIDE, SIZES, VIEW
from .marching import JITTER, RAY_ROW, ROW, Marched
from .network import colours_from

MIDDLE, KEPT, VALID = constants(hash_types, "MIDDLE KEPT VALID")
SURFACE_WEIGHT, TIME_TO_LIVE, ROULETTE_SLOTS, OPACITY, STEP_SUM, DISTORTION, GRADIENT_ROW = constants(
    hash_types, "SURFACE_WEIGHT TIME_TO_LIVE ROULETTE_SLOTS OPACITY STEP_SUM DISTORTION GRADIENT_COLUMNS"
)
# A kept sample has a number for each column of its ray, then its three colours, and then its weight.
_COLOUR, _WEIGHT, _SAMPLE_ROW = map(tl.constexpr, (6, 9, 10))
_BACKWARD_RAYS = tl.constexpr(8)


class Traced(NamedTuple):
    chosen: Chosen  # each thickness is divided by the sample's chance of being kept
    rendered: Tensor  # [R, RENDERED_COLUMNS], without MIDDLE
    totals: Tensor  # [R, GRADIENT_COLUMNS] the same, by the roulette for the derivatives
    samples: Tensor  # [R, K, _SAMPLE_ROW]


def trace(
    net: HashNet,
    rays: Tensor,
    paths: Tensor,
    views: Tensor,
    marched: Marched,
    floats: Tensor,
    slots: int,
    dtype: torch.dtype,
) -> Traced:
    steps, thickness = (paths.new_empty(len(paths), slots) for _ in range(2))
    counts, evaluated = (torch.empty_like(marched.counts) for _ in range(2))
    shapes = (hash_types.RENDERED_COLUMNS,), (hash_types.GRADIENT_COLUMNS,), (slots, int(_SAMPLE_ROW))
    results = [paths.new_empty(len(paths), *shape) for shape in shapes]
    block, warps = block_for(paths.device, dtype)
    _trace[(programs(len(paths), block),)](
        *(rays, paths, views, *marched, *net, floats, steps, thickness, counts, evaluated, *results),
        *(marched.steps.shape[1], slots, TYPES[dtype], block),
        num_warps=warps,
    )
    return Traced(Chosen(steps, thickness, counts, counts.cumsum(0, dtype=torch.int32), evaluated), *results)


def backward(
    traced: Traced, upstream: Tensor, points: Tensor, numbers: tuple[Tensor, Tensor], ttl: Tensor
) -> Tensor:
    """Turn [R, GRADIENT_COLUMNS] into [N, 4] for the logits, and renew the time to live of the surface's cells."""
    grads, slots = torch.empty_like(points), traced.samples.shape[1]
    _backward[(programs(len(upstream), _BACKWARD_RAYS), programs(slots, KEPT_BLOCK))](
        *traced.chosen[1:4],
        *traced[1:],
        upstream,
        points,
        *numbers,
        ttl,
        grads,
        slots,
        len(points),
        num_warps=8,
    )
    return grads


@triton.jit
def _threshold(jitter: Val, least: Val) -> Val:
    slot = jitter * ROULETTE_SLOTS
    return (slot - tl.floor(slot) + 0.5 / ROULETTE_SLOTS) * least


@triton.jit
def _surviving(transmittance: Val, threshold: Val, least: Val) -> Val:
    return tl.where(transmittance > threshold, tl.maximum(transmittance, least), 0.0)


@triton.jit
def _total(values: Val) -> Val:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _add_column(sums: Val, values: Val, shares: Val, row: Ptr, keeps: Val) -> Val:
    """Return a column's two sums with a block added, and store what a kept sample needs of it."""
    seen, weight, behind = shares
    tl.store(row, behind * values + sums[1] + tl.cumsum(weight * values, 1), keeps)
    return sums[0] + _total(seen * values), sums[1] + _total(weight * values)


@dot_kernel
def _trace(
    rays: Ptr,
    paths: Ptr,
    views: Ptr,
    marched: Ptr,
    lengths: Ptr,
    order: Ptr,
    table: Ptr,
    weights: Ptr,
    scales: Ptr,
    hashing: Ptr,
    floats: Ptr,
    steps: Ptr,
    thickness: Ptr,
    counts: Ptr,
    evaluated: Ptr,
    rendered: Ptr,
    totals: Ptr,
    samples: Ptr,
    marched_slots: tl.int32,
    slots: tl.int32,
    TYPE: tl.constexpr,
    RAYS: tl.constexpr,
) -> None:
    order += tl.program_id(0) * RAYS
    ray = tl.load(order + tl.arange(0, RAYS)[:, None]).to(tl.int32)
    owners = tl.load(order + tl.arange(0, RAYS * ALONG)[:, None] // ALONG).to(tl.int32)
    least, min_weight = tl.load(floats + MIN_TRANSMITTANCE), tl.load(floats + MIN_WEIGHT)
    length, faint = tl.load(lengths + ray), tl.load(rays + ray * RAY_ROW + JITTER + 1)
    for_pixel, for_gradient = (
        _threshold(tl.load(rays + ray * RAY_ROW + JITTER), least),
        _threshold(faint, least),
    )
    kept, passed, start = tl.zeros([RAYS, 1], tl.int32), tl.zeros([RAYS, 1], tl.float32), 0
    # Each column is summed under both roulettes.
    red, green, blue = (passed, passed), (passed, passed), (passed, passed)
    opacity, step_sum, distortion = (passed, passed), (passed, passed), (passed, passed)
    while start < tl.max(length):
        rank = start + tl.arange(0, ALONG)[None, :]
        live = rank < length
        step = tl.load(marched + ray * marched_slots + rank, live, 0).to(tl.float32)
        own, hidden = density_at(
            paths + ray * ROW, step, live, (table, weights, scales, hashing), floats, TYPE
        )
        colours = colours_from(
            weights, hidden, tl.load(views + owners * VIEW + tl.arange(0, VIEW)[None, :]), TYPE
        )

        through = passed + tl.cumsum(own, 1)
        before, after = tl.exp(own - through), tl.exp(-through)
        seen = _surviving(before, for_pixel, least) - _surviving(after, for_pixel, least)
        front, behind = _surviving(before, for_gradient, least), _surviving(after, for_gradient, least)
        chance = tl.minimum(tl.maximum(front * absorbed(own), front - behind) / min_weight, 1.0)
        reached, inverse = faint + tl.cumsum(chance, 1), 1 / tl.maximum(chance, 1e-12)
        keeps = live & (tl.floor(reached) > tl.floor(reached - chance))
        place = kept + tl.cumsum(keeps.to(tl.int32), 1) - 1
        keeps, slot = keeps & (place < slots), ray * slots + place
        row, shares = samples + slot * _SAMPLE_ROW, (seen, front - behind, behind)
        tl.store(steps + slot, step, keeps)
        tl.store(thickness + slot, tl.where(behind > 0, own * inverse, 0.0), keeps)
        tl.store(row + _WEIGHT, (front - behind) * inverse, keeps)

        r, g, b = _channel(colours[0]), _channel(colours[1]), _channel(colours[2])
        tl.store(row + _COLOUR, r, keeps)
        tl.store(row + _COLOUR + 1, g, keeps)
        tl.store(row + _COLOUR + 2, b, keeps)
        distance = 2 * (step * (opacity[0] + tl.cumsum(seen, 1)) - step_sum[0] - tl.cumsum(seen * step, 1))
        red = _add_column(red, r, shares, row, keeps)
        green = _add_column(green, g, shares, row + 1, keeps)
        blue = _add_column(blue, b, shares, row + 2, keeps)
        opacity = _add_column(opacity, 1.0, shares, row + OPACITY, keeps)
        step_sum = _add_column(step_sum, step, shares, row + STEP_SUM, keeps)
        distortion = _add_column(distortion, distance, shares, row + DISTORTION, keeps)

        kept += _total(keeps.to(tl.int32))
        passed += _total(own)
        faint += _total(chance)
        faint -= tl.floor(faint)
        start += ALONG
        goes_on = tl.exp(-passed) > tl.minimum(for_pixel, for_gradient)
        length = tl.where(goes_on, length, tl.minimum(length, start))
    tl.store(counts + ray, kept)
    tl.store(evaluated + ray, length)
    columns = red, green, blue, opacity, step_sum, distortion
    for column in tl.static_range(GRADIENT_ROW):
        tl.store(rendered + RENDERED_ROW * ray + column, columns[column][1 if column == DISTORTION else 0])
        tl.store(totals + GRADIENT_ROW * ray + column, columns[column][1])
    tl.store(rendered + RENDERED_ROW * ray + MIDDLE, 0.0)
    tl.store(rendered + RENDERED_ROW * ray + KEPT, kept.to(tl.float32))
    tl.store(rendered + RENDERED_ROW * ray + VALID, 1.0)


@triton.jit
def _channel(logits: Val) -> Val:
    return tl.sigmoid(tl.reshape(logits, [logits.shape[0] // ALONG, ALONG]))


@kernel
def _backward(
    thickness: Ptr,
    counts: Ptr,
    ends: Ptr,
    rendered: Ptr,
    totals: Ptr,
    samples: Ptr,
    upstream: Ptr,
    points: Ptr,
    integers: Ptr,
    floats: Ptr,
    ttl: Ptr,
    grads: Ptr,
    slots: tl.int32,
    capacity: tl.int32,
) -> None:
    ray = tl.program_id(0) * _BACKWARD_RAYS + tl.arange(0, _BACKWARD_RAYS)[:, None]
    rank = tl.program_id(1) * KEPT_BLOCK + tl.arange(0, KEPT_BLOCK)[None, :]
    first, count = stretch(counts, ends, ray, capacity)
    live, rows, row = rank < count, 4 * (first + rank), samples + (ray * slots + rank) * _SAMPLE_ROW
    given, weight = upstream + GRADIENT_ROW * ray, tl.load(row + _WEIGHT, live, 0.0)
    for_distortion, total = 2 * tl.load(given + DISTORTION), tl.zeros_like(weight)
    for column in tl.static_range(GRADIENT_ROW):
        grad = tl.load(given + column)
        if column < OPACITY:
            colour = tl.load(row + _COLOUR + column, live, 0.0)
            tl.store(grads + rows + column, grad * weight * colour * (1 - colour), live)
        elif column == OPACITY:  # the distortion has a sample's distance to those behind it too
            grad += for_distortion * tl.load(rendered + RENDERED_ROW * ray + STEP_SUM)
        elif column == STEP_SUM:
            grad -= for_distortion * tl.load(rendered + RENDERED_ROW * ray + OPACITY)
        else:
            grad = for_distortion
        total += grad * (tl.load(row + column, live, 0.0) - tl.load(totals + GRADIENT_ROW * ray + column))
    tl.store(grads + rows + 3, total * tl.load(thickness + ray * slots + rank, live, 0.0), live)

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
