"""Projecting Gaussians, and the backward pass of that, with one Gaussian in each thread."""

import math
import types

import triton
import triton.language as tl

from nerfkit.compute.triton_language import Ptr, Val, constants, kernel

from .. import formulas
from .. import types as t
from .adam import step_rest, step_row
from .layout import (
    PROJECTED,
    RED,
    SUM,
    SUM_DEPTH,
    SUM_ERROR,
    SUM_RED,
    SUM_WEIGHT,
    SUM_X,
    SUM_XX,
    TILE_HEIGHT,
    TILE_WIDTH,
    load_row,
    own_gaussians,
    store_row,
)
from .loss import TOTALS

ROW, REST, DC, SH_DC, MIN_ALPHA = constants(t, "ROW REST DC SH_DC MIN_ALPHA")
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _number(view: Val, place: Val) -> Val:
    return tl.load(view + place)


@triton.jit
def _where(condition: Val, yes: Val, no: Val) -> Val:
    return tl.where(condition, yes, no)


@triton.jit
def _sqrt(value: Val) -> Val:
    return tl.sqrt(value)


@triton.jit
def _exp(value: Val) -> Val:
    return tl.exp(value)


@triton.jit
def _clamp(value: Val, low: Val, high: Val) -> Val:
    return tl.minimum(tl.maximum(value, low), high)


def _compiled_formulas() -> dict[str, Val]:
    """Return the functions of `formulas` as Triton's, in a namespace where they call each other and Triton's own."""
    own = {"tl": tl, "number": _number, "clamp": _clamp, "where": _where, "sqrt": _sqrt, "exp": _exp}
    names = {
        name: tl.constexpr(value) for name, value in vars(formulas).items() if isinstance(value, int | float)
    }
    names |= own | {"__name__": formulas.__name__, "V": Val}
    for name, function in vars(formulas).items():
        if isinstance(function, types.FunctionType) and name not in own:
            names[name] = triton.jit(types.FunctionType(function.__code__, names, name))
    return names


_FORMULAS = _compiled_formulas()
footprint, footprint_backward = _FORMULAS["footprint"], _FORMULAS["footprint_backward"]
harmonics, harmonics_backward = _FORMULAS["harmonics"], _FORMULAS["harmonics_backward"]
direction_of, opacity_of = _FORMULAS["direction_of"], _FORMULAS["opacity_of"]
is_in_crop = _FORMULAS["is_in_crop"]
dot, scaled, mixed = _FORMULAS["dot"], _FORMULAS["scaled"], _FORMULAS["mixed"]


@kernel
def project(
    rows: Ptr,
    rest: Ptr,
    view: Ptr,
    projected: Ptr,
    boxes: Ptr,
    depths: Ptr,
    totals: Ptr,
    count: tl.int32,
    width: tl.int32,
    height: tl.int32,
    has_rest: tl.int32,
) -> None:
    """Write each Gaussian's projected row, its depth, and its box, and add up the boxes' tiles and those drawn.

    A box is the first tile in x and in y, and the counts of tiles across and in all.
    """
    index, exists = own_gaussians(count)
    row = load_row(rows + tl.minimum(index, count - 1) * ROW, index >= 0, ROW)
    centre, covariance, conic, ideal, _ = footprint(row, view)
    opacity = tl.maximum(opacity_of(row), 1e-9)
    reach = 2.0 * tl.log(opacity / MIN_ALPHA)  # in squared standard deviations
    left, across = _tiles(centre[0], reach * covariance[0], width, TILE_WIDTH)
    top, down = _tiles(centre[1], reach * covariance[2], height, TILE_HEIGHT)
    is_drawn = exists & ideal[3] & is_in_crop(row, view) & (reach > 0) & (conic[0] > 0) & (across * down > 0)
    tiles = tl.where(is_drawn, across * down, 0)
    store_row(boxes + index * 4, (left, top, across, tiles), exists, 4)
    tl.store(depths + index, tl.where(is_drawn, ideal[2], 0.0), exists)
    drawn = tl.sum(is_drawn.to(tl.int64))
    if drawn > 0:
        tl.atomic_add(totals, tl.sum(tiles.to(tl.int64)), sem="relaxed")
        tl.atomic_add(totals + 1, drawn, sem="relaxed")
        basis = harmonics(direction_of(row, view)[0])
        higher = load_row(rest + index * REST, tl.where(is_drawn, has_rest, 0) > 0, REST)
        shape = (conic[0] * (-0.5 * _LOG2_E), conic[1] * -_LOG2_E, conic[2] * (-0.5 * _LOG2_E))
        values: Val = (centre[0], centre[1], shape[0], shape[1], shape[2], tl.log2(opacity))
        for channel in tl.static_range(3):
            colour = 0.5 + SH_DC * row[DC + channel]
            for k in tl.static_range(15):
                colour += basis[k] * higher[3 * k + channel]
            values += (tl.maximum(colour, 0.0),)
        values += (1.0 / ideal[2], tl.zeros_like(opacity), tl.zeros_like(opacity))
        store_row(projected + index * PROJECTED, values, is_drawn, PROJECTED)


@kernel
def project_backward(
    rows: Ptr,
    rest: Ptr,
    view: Ptr,
    projected: Ptr,
    sums: Ptr,
    gradient: Ptr,
    rest_gradient: Ptr,
    count: tl.int32,
    has_rest: tl.int32,
) -> None:
    """Add the gradient of each Gaussian that was seen, from its row of sums."""
    index, exists = own_gaussians(count)
    is_seen = tl.load(sums + index * PROJECTED + SUM_WEIGHT, exists, 0.0) > 0
    if tl.max(is_seen.to(tl.int32)) > 0:
        uses_rest = tl.where(is_seen, has_rest, 0) > 0
        for_row, for_rest = _gradients(rows, rest, view, projected, sums, index, is_seen, uses_rest)
        _add(gradient + index * ROW, for_row, is_seen, ROW)
        _add(rest_gradient + index * REST, for_rest, uses_rest, REST)


@kernel
def project_backward_and_update(
    rows: Ptr,
    rest: Ptr,
    view: Ptr,
    projected: Ptr,
    sums: Ptr,
    moments: Ptr,
    rates: Ptr,
    totals: Ptr,
    count: tl.int32,
    has_rest: tl.int32,
) -> None:
    """Step each Gaussian that was seen without storing its gradient, unless the loss's `totals` are not finite."""
    index, exists = own_gaussians(count)
    is_seen = tl.load(sums + index * PROJECTED + SUM_WEIGHT, exists, 0.0) > 0
    checksum = 0.0
    for k in tl.static_range(TOTALS):
        checksum += tl.abs(tl.load(totals + k))
    if (tl.max(is_seen.to(tl.int32)) > 0) & (checksum < 1e38):
        uses_rest = tl.where(is_seen, has_rest, 0) > 0
        for_row, for_rest = _gradients(rows, rest, view, projected, sums, index, is_seen, uses_rest)
        scales = step_row(rows + index * ROW, moments + index * (2 * ROW), for_row, rates, is_seen)
        step_rest(rest + index * REST, for_rest, scales, rates, uses_rest)


@triton.jit
def _gradients(
    rows: Ptr, rest: Ptr, view: Ptr, projected: Ptr, sums: Ptr, index: Val, is_seen: Val, uses_rest: Val
) -> Val:
    """Return tuples with the gradients of a Gaussian's row and of its higher harmonics."""
    row = load_row(rows + index * ROW, is_seen, ROW)
    total = load_row(sums + index * PROJECTED, is_seen, PROJECTED)
    first, second = total[SUM_X:SUM_XX], total[SUM_XX:SUM_RED]
    d_mean, d_scales, d_quaternion = footprint_backward(
        view, footprint(row, view), first, second, total[SUM_DEPTH]
    )

    shown = load_row(projected + index * PROJECTED, is_seen, PROJECTED)
    d_colour: Val = ()
    for channel in tl.static_range(3):
        d_colour += (tl.where(shown[RED + channel] > 0, total[SUM_RED + channel], 0.0),)
    direction, inverse_distance = direction_of(row, view)
    basis = harmonics(direction)
    higher = load_row(rest + index * REST, uses_rest, REST)
    d_basis: Val = ()
    for_rest: Val = ()
    for k in tl.static_range(15):
        d_basis += (dot(d_colour, (higher[3 * k], higher[3 * k + 1], higher[3 * k + 2])),)
        for_rest += scaled(basis[k], d_colour)
    zeros = tl.zeros_like(total[SUM])
    for_rest += (zeros, zeros, zeros)
    d_mean = mixed(1.0, d_mean, 1.0, harmonics_backward(direction, inverse_distance, d_basis))
    for_row = d_mean + d_scales + d_quaternion
    for_row += (total[SUM] * (1.0 - opacity_of(row)),)
    for_row += (d_colour[0] * SH_DC, d_colour[1] * SH_DC, d_colour[2] * SH_DC)
    for_row += (total[SUM_WEIGHT], total[SUM_ERROR])
    return for_row, for_rest


@triton.jit
def _tiles(middle: Val, square_radius: Val, pixels: Val, SIDE: tl.constexpr) -> Val:
    """Return the first of the tiles that an interval reaches along one axis, and their count."""
    radius = tl.sqrt(tl.maximum(square_radius, 0.0))
    low = tl.maximum(tl.floor(middle - radius + 0.5), 0.0)
    high = tl.minimum(tl.floor(middle + radius - 0.5), pixels - 1.0)
    is_inside = (low <= high) & (middle == middle)
    first = tl.where(is_inside, low, 0.0).to(tl.int32) // SIDE
    return first, tl.where(is_inside, tl.where(is_inside, high, 0.0).to(tl.int32) // SIDE - first + 1, 0)


@triton.jit
def _add(rows: Ptr, values: Val, mask: Val, LENGTH: tl.constexpr) -> None:
    before = load_row(rows, mask, LENGTH)
    after: Val = ()
    for k in tl.static_range(LENGTH):
        after += (before[k] + values[k],)
    store_row(rows, after, mask, LENGTH)
