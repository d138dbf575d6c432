"""Tracing training rays, with unbiased estimates of their pixels and derivatives. `reference` has the method.

One kernel encodes, runs both networks and composites, a few samples from each of a few rays at a time. Only the samples
that are kept for the backward pass reach memory.

R  rays      K  slots for each ray's kept samples      N  packed samples
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.compute import triton_language as language
from nerfkit.compute.triton_language import Ptr, Val, absorbed, cell_of, constants, load3, programs, row_sum

from .. import types
from ..types import HashNet
from .choosing import ALONG, TYPES, Chosen, block_for, density_at
from .compositing import RENDERED_ROW, packed_range
from .layout import KEPT_BLOCK, MIN_TRANSMITTANCE, MIN_WEIGHT, SIDE, SIZES, VIEW
from .marching import JITTER, RAY_ROW, ROW, MarchedRays
from .network import colours_from

OPACITY, STEP_SUM, DISTORTION, GRADIENT_ROW = constants(types, "OPACITY STEP_SUM DISTORTION GRADIENT_COLUMNS")
MIDDLE, KEPT, VALID = constants(types, "MIDDLE KEPT VALID")
SURFACE_WEIGHT, TIME_TO_LIVE, ROULETTE_SLOTS = constants(types, "SURFACE_WEIGHT TIME_TO_LIVE ROULETTE_SLOTS")
# A kept sample has a number for each column of its ray, then its three colours, and then its weight.
_COLOUR, _WEIGHT, _SAMPLE_ROW = map(tl.constexpr, (6, 9, 10))
_BACKWARD_RAYS = tl.constexpr(8)


class Traced(NamedTuple):
    chosen: Chosen  # each thickness is divided by the sample's chance of being kept
    rendered: Tensor  # [R, RENDERED_COLUMNS], without MIDDLE
    totals: Tensor  # [R, GRADIENT_COLUMNS] the same, by the roulette for the derivatives
    samples: Tensor  # [R, K, _SAMPLE_ROW]


def trace(net: HashNet, marched: MarchedRays, floats: Tensor, slots: int, dtype: torch.dtype) -> Traced:
    rays, marched_slots = marched.steps.shape
    steps, thickness = (floats.new_empty(rays, slots) for _ in range(2))
    counts, evaluated = (torch.empty_like(marched.counts) for _ in range(2))
    shapes = (types.RENDERED_COLUMNS,), (types.GRADIENT_COLUMNS,), (slots, int(_SAMPLE_ROW))
    results = [floats.new_empty(rays, *shape) for shape in shapes]
    block, warps = block_for(floats.device, dtype)
    tensors = *marched, *net, floats, steps, thickness, counts, evaluated, *results
    _trace[(programs(rays, block),)](*tensors, marched_slots, slots, TYPES[dtype], block, num_warps=warps)
    return Traced(Chosen(steps, thickness, counts, counts.cumsum(0, dtype=torch.int32), evaluated), *results)


def backward(traced: Traced, upstream: Tensor, points: Tensor, numbers: tuple, ttl: Tensor) -> Tensor:
    """Turn [R, GRADIENT_COLUMNS] into [N, 4] for the logits, and renew the time to live of the surface's cells."""
    grads = torch.empty_like(points)
    slots = traced.samples.shape[1]
    grid = programs(len(upstream), _BACKWARD_RAYS), programs(slots, KEPT_BLOCK)
    tensors = *traced.chosen[1:4], *traced[1:], upstream, points, *numbers, ttl, grads
    _backward[grid](*tensors, slots, len(points), num_warps=8)
    return grads


@triton.jit
def _threshold(jitter: Val, floor: Val) -> Val:
    slot = jitter * ROULETTE_SLOTS
    return (slot - tl.floor(slot) + 0.5 / ROULETTE_SLOTS) * floor


@triton.jit
def _surviving(transmittance: Val, threshold: Val, floor: Val) -> Val:
    return tl.where(transmittance > threshold, tl.maximum(transmittance, floor), 0.0)


@triton.jit
def _add_column(sums: Val, values: Val, shares: Val, row: Ptr, keeps: Val) -> Val:
    """Return a column's two sums with a block added, and store what a kept sample needs of it."""
    seen, weight, behind = shares
    tl.store(row, behind * values + sums[1] + tl.cumsum(weight * values, 1), keeps)
    return sums[0] + row_sum(seen * values), sums[1] + row_sum(weight * values)


@language.dot_kernel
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
    floor, min_weight = tl.load(floats + MIN_TRANSMITTANCE), tl.load(floats + MIN_WEIGHT)
    length = tl.load(lengths + ray)
    faint = tl.load(rays + ray * RAY_ROW + JITTER + 1)
    for_pixel = _threshold(tl.load(rays + ray * RAY_ROW + JITTER), floor)
    for_gradient = _threshold(faint, floor)
    kept, passed = tl.zeros([RAYS, 1], tl.int32), tl.zeros([RAYS, 1], tl.float32)
    start = 0
    # Each column is summed under both roulettes.
    red, green, blue = (passed, passed), (passed, passed), (passed, passed)
    opacity, step_sum, distortion = (passed, passed), (passed, passed), (passed, passed)
    while start < tl.max(length):
        rank = start + tl.arange(0, ALONG)[None, :]
        live = rank < length
        step = tl.load(marched + ray * marched_slots + rank, live, 0).to(tl.float32)
        net = table, weights, scales, hashing
        own, hidden = density_at(paths + ray * ROW, step, live, net, floats, TYPE)
        view = tl.load(views + owners * VIEW + tl.arange(0, VIEW)[None, :])
        colours = colours_from(weights, hidden, view, TYPE)

        through = passed + tl.cumsum(own, 1)
        before, after = tl.exp(own - through), tl.exp(-through)
        seen = _surviving(before, for_pixel, floor) - _surviving(after, for_pixel, floor)
        front, behind = _surviving(before, for_gradient, floor), _surviving(after, for_gradient, floor)
        chance = tl.minimum(tl.maximum(front * absorbed(own), front - behind) / min_weight, 1.0)
        reached = faint + tl.cumsum(chance, 1)
        inverse = 1 / tl.maximum(chance, 1e-12)
        keeps = live & (tl.floor(reached) > tl.floor(reached - chance))
        place = kept + tl.cumsum(keeps.to(tl.int32), 1) - 1
        keeps = keeps & (place < slots)
        slot = ray * slots + place
        row = samples + slot * _SAMPLE_ROW
        shares = seen, front - behind, behind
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

        kept += row_sum(keeps.to(tl.int32))
        passed += row_sum(own)
        faint += row_sum(chance)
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


@language.kernel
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
    first, count = packed_range(counts, ends, ray, capacity)
    live = rank < count
    rows = 4 * (first + rank)
    row = samples + (ray * slots + rank) * _SAMPLE_ROW
    given = upstream + GRADIENT_ROW * ray
    weight = tl.load(row + _WEIGHT, live, 0.0)
    for_distortion = 2 * tl.load(given + DISTORTION)
    total = tl.zeros_like(weight)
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

    is_surface = live & (weight > SURFACE_WEIGHT)
    scale = 1 / tl.load(floats + SIDE)
    sizes = load3(integers + SIZES)
    x = tl.load(points + rows, is_surface, 0.0)
    y = tl.load(points + rows + 1, is_surface, 0.0)
    z = tl.load(points + rows + 2, is_surface, 0.0)
    cell = cell_of(x * scale, y * scale, z * scale, sizes[0], sizes[1], sizes[2])
    tl.store(ttl + cell, TIME_TO_LIVE, is_surface)
