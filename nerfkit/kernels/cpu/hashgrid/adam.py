"""Adam, without bias correction, for the entries that a step touched and for the networks."""

import numpy as np

from nerfkit.host.jit import stage
from nerfkit.kernels.cpu.hashgrid.layout import AHEAD, Lists
from nerfkit.kernels.cpu.vectors import NATIVE, Code, Memory, Value, emitted
from nerfkit.kernels.hash_types import DECAYS, EPSILON_SQUARED, FEATURES, WEIGHTS


def _step(values: Memory, means: Memory, squares: Memory, gradient: Value, rate: Value) -> None:
    mean = means.vector(0, gradient.lanes) * DECAYS[0] + gradient * (1 - DECAYS[0])
    square = squares.vector(0, gradient.lanes) * DECAYS[1] + gradient * gradient * (1 - DECAYS[1])
    means[0], squares[0] = mean, square
    values[0] = values.vector(0, gradient.lanes) - (mean * rate).over_root(square + EPSILON_SQUARED)


@emitted
def _listed(
    code: Code,
    table: Memory,
    moments: Memory,
    slots: Memory,
    entries: Memory,
    sums: Memory,
    count: Value,
    rate: Value,
) -> None:
    with code.loop(count) as slot:
        entry, later = entries[slot], entries[slot + AHEAD]
        table.prefetch(later * FEATURES)
        moments.prefetch(later * (2 * FEATURES))
        means = moments + entry * (2 * FEATURES)
        _step(table + entry * FEATURES, means, means + FEATURES, sums.vector(slot * FEATURES, FEATURES), rate)
        slots[entry], sums[slot * FEATURES] = code.integer(-1), code.floats([0] * FEATURES)


@emitted
def _dense(code: Code, weights: Memory, moments: Memory, gradient: Memory, rate: Value) -> None:
    with code.loop(WEIGHTS, NATIVE) as place:
        _step(
            weights + place,
            moments + place,
            moments + (place + WEIGHTS),
            gradient.vector(place, NATIVE),
            rate,
        )


@stage
def step_entries(table: np.ndarray, moments: np.ndarray, lists: Lists, count: int, rate: float) -> None:
    """Apply what `scatter` listed for one level, and leave the lists empty."""
    _listed(table, moments, lists.slots, lists.entries, lists.sums, count, rate)


@stage
def step_weights(weights: np.ndarray, moments: np.ndarray, gradient: np.ndarray, rate: float) -> None:
    _dense(weights, moments, gradient, rate)
