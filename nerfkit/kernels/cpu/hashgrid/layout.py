"""A thread's working memory.

Rays are traced in groups, and their samples evaluated in blocks that fit the first-level cache. Each
sample has one row of `rows`, which holds its input and every layer's output side by side.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from nerfkit.kernels.buffers import aligned
from nerfkit.kernels.hash_types import (
    CORNERS,
    ENCODED,
    FEATURES,
    GEOMETRY,
    GRADIENT_COLUMNS,
    LEVELS,
    VIEW,
    WEIGHTS,
    WIDTH,
)

GROUP, BLOCK = 64, 64
AHEAD = 24
"""Adam fetches an entry this many turns before its own."""

HIDDEN_AT, GEOMETRY_AT, VIEW_AT, COLOUR_AT = itertools.accumulate((ENCODED, WIDTH, GEOMETRY, VIEW))
# An odd count of cache lines, so that rows use every cache set.
ROW = 16 * (math.ceil((COLOUR_AT + WIDTH) / 16) | 1)


class Scratch(NamedTuple):
    # For each ray of the group
    lines: np.ndarray  # [GROUP, 16] its path and its count of steps, as `marching` defines them
    cursors: np.ndarray  # [GROUP, 4] how far it has marched
    transmittance: np.ndarray  # [GROUP] its transmittance so far
    faint: np.ndarray  # [GROUP] the weight of the faint samples passed, in units of the least weight
    views: np.ndarray  # [GROUP, VIEW]
    live: np.ndarray  # [GROUP] the rays that are still marching
    upstream: np.ndarray  # [GROUP, GRADIENT_COLUMNS] the loss's gradient for what it sees
    sums: np.ndarray  # [GROUP, 2] of weights, and of weights times steps
    # For each sample of a block
    corners: np.ndarray  # [LEVELS, CORNERS, BLOCK] entries of the table
    shares: np.ndarray  # [LEVELS, CORNERS, BLOCK] their weights
    gradients: np.ndarray  # [BLOCK, ROW]
    slopes: np.ndarray  # [3, BLOCK] the gradient for its point
    # For each sample that the group has kept, followed by the block being evaluated
    rows: np.ndarray  # [capacity, ROW]
    points: np.ndarray  # [3, capacity]
    owners: np.ndarray  # [capacity] its ray
    steps: np.ndarray  # [capacity] from the start of its ray
    thickness: np.ndarray  # [capacity] optical; backward, the gradient for its logarithm
    passed: np.ndarray  # [capacity] the share of the light that gets through it
    weights: np.ndarray  # [capacity] its share of the ray's colour
    behind: np.ndarray  # [capacity] the transmittance behind it
    colours: np.ndarray  # [capacity, 4]; backward, the gradient for their logits


class SavedSamples(NamedTuple):
    """What each task of a training step keeps of its samples, for the backward pass and the table's gradient."""

    counts: np.ndarray  # [tasks, 8], with the columns SAVED, EVALUATED and NOT_FINITE
    starts: np.ndarray  # [tasks + 1] each task's part of the next four
    points: np.ndarray  # [3, capacity]
    along: np.ndarray  # [2, capacity] the optical thickness and the step
    owners: np.ndarray  # [capacity] its ray, within its group
    features: np.ndarray  # [LEVELS, capacity, FEATURES]; backward, their gradients
    network: np.ndarray  # [tasks, WEIGHTS] gradients


SAVED, EVALUATED, NOT_FINITE = range(3)  # the first is -1 if the samples did not fit


class Lists(NamedTuple):
    """The entries of one level that a step touched. A list stays in the cache, where a whole gradient would not."""

    slots: np.ndarray  # [entries] each one's place in the list, or -1
    entries: np.ndarray  # [entries + 1 + AHEAD]
    sums: np.ndarray  # [entries, FEATURES] their gradients, and 0 beyond


def new_saved_samples(shares: np.ndarray, capacity: int) -> SavedSamples:
    """Allocate room for tasks that begin at these shares of the batch."""
    tasks = len(shares) - 1
    starts = ((shares * capacity / BLOCK).astype(np.int64) + 4 * np.arange(tasks + 1)) * BLOCK
    size = int(starts[-1]) + 16  # keeps the axes and the levels out of each other's cache sets
    points, along, features = (
        aligned(shape, np.float32) for shape in ((3, size), (2, size), (LEVELS, size, FEATURES))
    )
    counts, network = aligned((tasks, 8), np.int64), aligned((tasks, WEIGHTS), np.float32)
    return SavedSamples(counts, starts, points, along, aligned((size,), np.int32), features, network)


def new_scratch(capacity: int) -> Scratch:
    def floats(*shape: int) -> Any:
        return aligned(shape, np.float32)

    def integers(*shape: int) -> Any:
        return aligned(shape, np.int32)

    return Scratch(
        lines=floats(GROUP, 16),
        cursors=integers(GROUP, 4),
        transmittance=floats(GROUP),
        faint=floats(GROUP),
        views=floats(GROUP, VIEW),
        live=integers(GROUP),
        upstream=floats(GROUP, GRADIENT_COLUMNS),
        sums=floats(GROUP, 2),
        corners=integers(LEVELS, CORNERS, BLOCK),
        shares=floats(LEVELS, CORNERS, BLOCK),
        gradients=floats(BLOCK, ROW),
        slopes=floats(3, BLOCK),
        rows=floats(capacity, ROW),
        points=floats(3, capacity),
        owners=integers(capacity),
        steps=floats(capacity),
        thickness=floats(capacity),
        passed=floats(capacity),
        weights=floats(capacity),
        behind=floats(capacity),
        colours=floats(capacity, 4),
    )
