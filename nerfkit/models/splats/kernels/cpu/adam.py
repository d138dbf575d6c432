"""The sparse Adam step, with one Gaussian's row in a vector."""

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import Code, Memory, Value, emitted, fetch_add

from .. import types as t
from ..types import REST, ROW

_PART = 1024  # Gaussians


@stage
def update(
    gaussians: tuple, gradients: tuple, moments: Array, rates: Array, factor: float, counter: Array
) -> None:
    """Update parts of the Gaussians, and clear their gradient."""
    while True:
        first = fetch_add(counter) * _PART
        if first >= len(moments):
            break
        for index in range(first, min(first + _PART, len(moments))):
            if _has_gradient(gradients, index):
                update_row(gaussians, moments, index, gradients, index, rates, factor, 1)


@emitted
def _has_gradient(code: Code, gradients: tuple[Memory, Memory], index: Value) -> Value:
    rows = [gradients[0].vector(index * ROW, ROW)]
    rows += [gradients[1].vector(index * REST + first, ROW) for first in range(0, REST, ROW)]
    return sum(((row < 0) | (row > 0)).bits() for row in rows)  # type: ignore[return-value]


@emitted
def update_row(
    code: Code,
    gaussians: tuple[Memory, Memory],
    moments: Memory,
    index: Value,
    gradients: tuple[Memory, Memory],
    place: Value,
    rates: Memory,
    factor: Value,
    has_rest: Value,
) -> None:
    """Update a Gaussian from the rows at `place` in `gradients`, and clear those."""
    zeros = code.floats([0] * ROW)
    columns = code.floats(list(range(ROW)))
    is_parameter = columns < t.PARAMETERS
    given = gradients[0].vector(place * ROW, ROW)
    gradient = given * factor
    mean, square = (moments.vector(index * (2 * ROW) + first, ROW) for first in (0, ROW))
    pixel = square.shuffled([t.PIXEL] * ROW)
    share = (1 / (square.shuffled([t.AGE] * ROW) + 1)).at_least(1 - t.BETA_2)
    mean = is_parameter.choose(mean + (gradient - mean) * (1 - t.BETA_1), mean + given)
    older = square + code.floats([column == t.AGE for column in range(ROW)])
    square = is_parameter.choose(square + (gradient * gradient - square) * share, older)
    scale = (zeros + 1).over_root(square + t.EPSILON**2)
    decays = dict.fromkeys(range(t.LOG_SCALE, t.QUATERNION), t.SCALE_DECAY) | {t.LOGIT: t.OPACITY_DECAY}
    decay = code.floats([decays.get(column, 0) for column in range(ROW)])
    change = rates.vector(0, ROW) * (mean * scale + decay) * (columns < t.LOG_SCALE).choose(pixel, 1)
    limits = code.floats([t.MAX_LOGIT if column == t.LOGIT else float("inf") for column in range(ROW)])
    # Like a step whose loss is not finite, a Gaussian whose gradient is not changes nothing.
    with code.when((gradient * gradient < 1e30).bits() > (1 << ROW) - 2):
        moments[index * (2 * ROW)] = mean
        moments[index * (2 * ROW) + ROW] = square
        row = gaussians[0].vector(index * ROW, ROW) - is_parameter.choose(change, 0)
        gaussians[0][index * ROW] = row.at_most(limits)
        with code.when(has_rest > 0):
            for first in range(0, REST, ROW):
                own = scale.shuffled(t.DC + column % 3 for column in range(first, first + ROW))
                step = gradients[1].vector(place * REST + first, ROW) * factor * own
                harmonics = gaussians[1].vector(index * REST + first, ROW)
                step = step.at_least(-t.MAX_REST_STEP).at_most(t.MAX_REST_STEP) + harmonics * t.REST_DECAY
                gaussians[1][index * REST + first] = harmonics - step * rates.vector(ROW + first, ROW)
    gradients[0][place * ROW] = zeros
    for first in range(0, REST, ROW):
        gradients[1][place * REST + first] = zeros
