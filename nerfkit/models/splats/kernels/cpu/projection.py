"""Projecting Gaussians, and the backward pass of that, with one Gaussian in each lane of a vector."""

import math
from collections.abc import Callable, Iterator, Sequence

from nerfkit.compute.vectors import I32, NATIVE, Code, Memory, Value, Variable, emitted, transposed

from .. import formulas
from ..types import DC, MIN_ALPHA, REST, ROW, SH_DC
from . import layout
from .layout import RED, TILE_SIDE

_AHEAD = 32  # Gaussians
_TO_LOG2 = math.log2(math.e)


@emitted
def project_lanes(
    code: Code,
    gaussians: tuple[Memory, Memory],
    first: Value,
    count: Value,
    numbers: Memory,
    has_rest: Value,
    size: tuple[Value, Value],
    projected: Memory,
    boxes: Memory,
) -> Value:
    """Project the NATIVE Gaussians from `first`, of `count`. Returns a bit for each that is drawn."""
    view = _view(numbers)
    row = _load_columns(gaussians[0] + first * ROW, ROW)
    centre, covariance, conic, ideal, _ = formulas.footprint(row, view)
    opacity = formulas.opacity_of(row)
    log_opacity = opacity.at_least(1e-9).log()
    reach = 2 * (log_opacity - math.log(MIN_ALPHA))  # in squared standard deviations
    is_drawn = ideal[3] & formulas.is_in_crop(row, view) & (opacity > MIN_ALPHA) & (conic[0] > 0)
    box = []
    for middle, variance, pixels in zip(centre, covariance[::2], size, strict=True):
        radius = (reach * variance).sqrt()
        low = (middle - radius + 0.5).floor().at_least(0)
        high = (middle + radius - 0.5).floor().at_most(pixels.broadcast(NATIVE).floats() - 1)
        is_drawn &= low < high + 0.5
        box += [(edge * (1 / TILE_SIDE)).integers() for edge in (low, high)]
    boxes[count * layout.RIGHT + first] = is_drawn.choose(box[layout.RIGHT], -1)

    with code.when(is_drawn.bits() > 0):
        for place in layout.LEFT, layout.TOP, layout.BOTTOM:
            boxes[count * place + first] = box[place]
        boxes[count * layout.DEPTH_BITS + first] = ideal[2].viewed(I32)
        colour = [Variable(row[DC + channel] * SH_DC + 0.5) for channel in range(3)]
        with code.when(has_rest > 0):
            basis = formulas.harmonics(formulas.direction_of(row, view)[0])
            rest = _load_columns(gaussians[1] + first * REST, REST)
            for channel, total in enumerate(colour):
                total.set(sum((each * rest[3 * k + channel] for k, each in enumerate(basis)), total.get()))
        powers = conic[0] * (-_TO_LOG2 / 2), conic[1] * -_TO_LOG2, conic[2] * (-_TO_LOG2 / 2)
        columns = [*centre, *powers, log_opacity * _TO_LOG2, *(each.get().at_least(0) for each in colour)]
        xx, xy, yy = covariance
        columns += [1 / ideal[2], xy / yy, reach / conic[0], 1 / (conic[0] * yy), xy * (reach / xx).sqrt()]
        for place, values in _as_rows(code, columns, ROW):
            projected[first * ROW + place] = values
    return is_drawn.bits()


@emitted
def project_lanes_backward(
    code: Code,
    gaussians: tuple[Memory, Memory],
    first: Value,
    numbers: Memory,
    has_rest: Value,
    projected: Memory,
    sums: Memory,
    gradient: Memory,
    rest_gradient: Memory,
) -> Value:
    """Add the gradient of the NATIVE Gaussians from `first` to as many rows, given their rows of sums over pixels.

    Returns a bit for each that was seen.
    """
    view = _view(numbers)
    row = _load_columns(gaussians[0] + first * ROW, ROW)
    total = _load_columns(sums, ROW)
    is_seen = total[layout.SUM_WEIGHT] > 0  # The other lanes may hold anything.
    colour = _load_columns(projected + first * ROW, ROW)[RED : RED + 3]
    d_colour = [(is_seen & (colour[c] > 0)).choose(total[layout.SUM_RED + c], 0) for c in range(3)]
    moments = total[layout.SUM_X : layout.SUM_XX], total[layout.SUM_XX : layout.SUM_RED]
    found = formulas.footprint(row, view)
    d_mean, d_scale, d_quaternion = formulas.footprint_backward(
        view, found, *moments, total[layout.SUM_DEPTH]
    )
    means = [Variable(each) for each in d_mean]
    with code.when(has_rest > 0):
        direction, inverse_distance = formulas.direction_of(row, view)
        basis = formulas.harmonics([is_seen.choose(each, 0) for each in direction])
        rest = _load_columns(gaussians[1] + first * REST, REST)
        d_basis = [formulas.dot(rest[3 * k : 3 * k + 3], d_colour) for k in range(len(basis))]
        for mean, more in zip(
            means, formulas.harmonics_backward(direction, inverse_distance, d_basis), strict=True
        ):
            mean.set(mean.get() + more)
        _add_columns(code, rest_gradient, [each * d for each in basis for d in d_colour], REST)
    d_logit = total[layout.SUM] * (1 - formulas.opacity_of(row))
    columns = [*(mean.get() for mean in means), *d_scale, *d_quaternion, d_logit]
    columns += [*(d * SH_DC for d in d_colour), total[layout.SUM_WEIGHT], total[layout.SUM_ERROR]]
    _add_columns(code, gradient, [is_seen.choose(each, 0) for each in columns], ROW)
    return is_seen.bits()


@emitted
def prefetch_ahead(code: Code, rows: Memory, first: Value, width: Value) -> None:
    """Start fetching the rows of some later lanes, which are likely to be needed if these were."""
    with code.loop(width * NATIVE, ROW) as place:
        rows.prefetch((first + _AHEAD) * width + place)


def _view(numbers: Memory) -> Callable[[int], Value]:
    return lambda place: numbers[place].broadcast(NATIVE)


def _load_columns(rows: Memory, width: int) -> list[Value]:
    """Return the columns of NATIVE rows."""
    squares = (
        [rows.vector(row * width + left, NATIVE) for row in range(NATIVE)] for left in range(0, width, NATIVE)
    )
    return [column for square in squares for column in transposed(square)]


def _as_rows(code: Code, columns: Sequence[Value], width: int) -> Iterator[tuple[int, Value]]:
    """Yield the pieces of NATIVE rows that have these columns and then zeros, each with its place."""
    columns = [*columns, *[code.floats([0] * NATIVE)] * (width - len(columns))]
    for left in range(0, width, NATIVE):
        for row, values in enumerate(transposed(columns[left : left + NATIVE])):
            yield row * width + left, values


def _add_columns(code: Code, rows: Memory, columns: Sequence[Value], width: int) -> None:
    for place, values in _as_rows(code, columns, width):
        rows[place] = rows.vector(place, NATIVE) + values
