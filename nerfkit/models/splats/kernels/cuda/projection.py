"""Projecting Gaussians, and the backward pass of that, with one Gaussian in each thread."""

import types

import triton
import triton.language as tl

from nerfkit.compute.triton_language import Ptr, Val, constants, kernel

from .. import formulas
from .. import types as t

BLOCK = tl.constexpr(128)
TILE = tl.constexpr(16)  # pixels along a side
ROW, REST, DC, WEIGHT, ERROR, SH_DC, MIN_ALPHA = constants(t, "ROW REST DC WEIGHT ERROR SH_DC MIN_ALPHA")
# A projected Gaussian's row: its centre, the inverse of its covariance, its opacity, colour and inverse depth.
X, Y, XX, XY, YY, OPACITY, RED, DEPTH = map(tl.constexpr, (0, 1, 2, 3, 4, 5, 6, 9))
# Its row of sums over pixels. The first six are moments of the gradient for the logarithm of alpha.
SUM, SUM_X, SUM_XX, SUM_RED, SUM_DEPTH, SUM_WEIGHT, SUM_ERROR = map(tl.constexpr, (0, 1, 3, 6, 9, 10, 11))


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


@kernel
def project(
    rows: Ptr,
    rest: Ptr,
    view: Ptr,
    projected: Ptr,
    boxes: Ptr,
    count: tl.int32,
    width: tl.int32,
    height: tl.int32,
    has_rest: tl.int32,
) -> None:
    """Write each Gaussian's projected row, and its box: the first tile in x and y, and the counts across and in all."""
    index = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    exists = index < count
    index = tl.minimum(index, count - 1)
    row = _load_row(rows + index * ROW)
    centre, covariance, conic, ideal, _ = footprint(row, view)
    opacity = opacity_of(row)
    reach = 2.0 * tl.log(tl.maximum(opacity, 1e-9) / MIN_ALPHA)  # in squared standard deviations
    left, across = _tiles(centre[0], reach * covariance[0], width)
    top, down = _tiles(centre[1], reach * covariance[2], height)
    is_drawn = exists & ideal[3] & is_in_crop(row, view) & (reach > 0) & (conic[0] > 0) & (across * down > 0)
    box = (left, top, across, tl.where(is_drawn, across * down, 0))
    for k in tl.static_range(4):
        tl.store(boxes + index * 4 + k, box[k], exists)

    out = projected + index * ROW
    shape = (centre[0], centre[1], conic[0], conic[1], conic[2], opacity)
    for k in tl.static_range(6):
        tl.store(out + k, shape[k], is_drawn)
    tl.store(out + DEPTH, 1.0 / ideal[2], is_drawn)
    basis = harmonics(direction_of(row, view)[0])
    uses_rest = tl.where(is_drawn, has_rest, 0) > 0
    for channel in tl.static_range(3):
        colour = 0.5 + SH_DC * tl.load(rows + index * ROW + DC + channel)
        for k in tl.static_range(15):
            colour += basis[k] * tl.load(rest + index * REST + 3 * k + channel, uses_rest, 0.0)
        tl.store(out + RED + channel, tl.maximum(colour, 0.0), is_drawn)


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
    index = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    exists = index < count
    index = tl.minimum(index, count - 1)
    total = sums + index * ROW
    weight = tl.load(total + SUM_WEIGHT)
    is_seen = exists & (weight > 0)
    row = _load_row(rows + index * ROW)
    first = (tl.load(total + SUM_X), tl.load(total + SUM_X + 1))
    second = (tl.load(total + SUM_XX), tl.load(total + SUM_XX + 1), tl.load(total + SUM_XX + 2))
    found = footprint(row, view)
    d_mean, d_scales, d_quaternion = footprint_backward(
        view, found, first, second, tl.load(total + SUM_DEPTH)
    )

    d_colour: Val = ()
    for channel in tl.static_range(3):
        is_lit = tl.load(projected + index * ROW + RED + channel, is_seen, 0.0) > 0
        d_colour += (tl.where(is_lit, tl.load(total + SUM_RED + channel), 0.0),)
    direction, inverse_distance = direction_of(row, view)
    basis = harmonics(direction)
    uses_rest = tl.where(is_seen, has_rest, 0) > 0
    d_basis: Val = ()
    for k in tl.static_range(15):
        d_harmonic = tl.zeros_like(weight)
        for channel in tl.static_range(3):
            place = index * REST + 3 * k + channel
            d_harmonic += d_colour[channel] * tl.load(rest + place, uses_rest, 0.0)
            _add(rest_gradient + place, basis[k] * d_colour[channel], uses_rest)
        d_basis += (d_harmonic,)
    d_direction = harmonics_backward(direction, inverse_distance, d_basis)

    out = gradient + index * ROW
    for k in tl.static_range(3):
        _add(out + k, d_mean[k] + d_direction[k], is_seen)
        _add(out + 3 + k, d_scales[k], is_seen)
        _add(out + DC + k, SH_DC * d_colour[k], is_seen)
    for k in tl.static_range(4):
        _add(out + 6 + k, d_quaternion[k], is_seen)
    _add(out + 10, tl.load(total + SUM) * (1.0 - opacity_of(row)), is_seen)
    _add(out + WEIGHT, weight, is_seen)
    _add(out + ERROR, tl.load(total + SUM_ERROR), is_seen)


@triton.jit
def _load_row(row: Ptr) -> Val:
    """Return a Gaussian's mean, log scales, quaternion and logit, as one tuple."""
    values: Val = ()
    for column in tl.static_range(DC):
        values += (tl.load(row + column),)
    return values


@triton.jit
def _tiles(middle: Val, square_radius: Val, pixels: Val) -> Val:
    """Return the first of the tiles that an interval reaches along one axis, and their count."""
    radius = tl.sqrt(tl.maximum(square_radius, 0.0))
    low = tl.maximum(tl.floor(middle - radius + 0.5), 0.0)
    high = tl.minimum(tl.floor(middle + radius - 0.5), pixels - 1.0)
    is_inside = (low <= high) & (middle == middle)
    first = tl.where(is_inside, low, 0.0).to(tl.int32) // TILE
    return first, tl.where(is_inside, tl.where(is_inside, high, 0.0).to(tl.int32) // TILE - first + 1, 0)


@triton.jit
def _add(places: Ptr, values: Val, mask: Val) -> None:
    tl.store(places, tl.load(places, mask, 0.0) + values, mask)
