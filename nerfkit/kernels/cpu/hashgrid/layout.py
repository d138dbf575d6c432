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
    LEVELS,
    VIEW,
    WEIGHTS,
    WIDTH,
    Shots,
    Targets,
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
    light: np.ndarray  # [GROUP] its transmittance so far
    faint: np.ndarray  # [GROUP] the weight of the faint samples passed, in units of the least weight
    views: np.ndarray  # [GROUP, VIEW]
    live: np.ndarray  # [GROUP] the rays that are still marching
    shown: np.ndarray  # [GROUP, 4] its colour; backward, the loss's gradient for that and for its spread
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
    behind: np.ndarray  # [capacity] the light left behind it
    colours: np.ndarray  # [capacity, 4]; backward, the gradient for their logits


class Trail(NamedTuple):
    """What each task of a training step leaves for the update."""

    # [tasks, 8] samples kept, or -1 if they did not fit; samples evaluated; 1 if not finite.
    counts: np.ndarray
    starts: np.ndarray  # [tasks + 1] each task's part of the next three
    points: np.ndarray  # [3, capacity]
    weights: np.ndarray  # [capacity]
    features: np.ndarray  # [LEVELS, capacity, FEATURES] gradients
    network: np.ndarray  # [tasks, WEIGHTS] gradients


class Lists(NamedTuple):
    """The entries of one level that a step touched. A list stays in the cache, where a whole gradient would not."""

    slots: np.ndarray  # [entries] each one's place in the list, or -1
    entries: np.ndarray  # [entries + 1 + AHEAD]
    sums: np.ndarray  # [entries, FEATURES] their gradients, and 0 beyond


def new_lists(entries: int) -> Lists:
    slots = aligned((entries,), np.int32)
    slots[:] = -1
    return Lists(slots, aligned((entries + 1 + AHEAD,), np.int32), aligned((entries, FEATURES), np.float32))


def new_trail(shares: np.ndarray, capacity: int) -> Trail:
    """For tasks that begin at these shares of the batch."""
    tasks = len(shares) - 1
    starts = ((shares * capacity / BLOCK).astype(np.int64) + 4 * np.arange(tasks + 1)) * BLOCK
    size = int(starts[-1]) + 16  # keeps the axes and the levels out of each other's cache sets
    shapes = (3, size), (size,), (LEVELS, size, FEATURES), (tasks, WEIGHTS)
    return Trail(aligned((tasks, 8), np.int64), starts, *(aligned(shape, np.float32) for shape in shapes))


def new_batch(rays: int) -> tuple[Shots, Targets, np.ndarray]:
    shots = Shots(*(np.zeros((rays, columns), np.float32) for columns in (3, 3, 2, 3)))
    targets = Targets(
        np.zeros((rays, 3), np.float32),
        np.zeros(rays, np.int32),
        np.zeros(rays, np.int64),
        np.zeros(rays, np.float32),
    )
    return shots, targets, np.zeros(rays + 1, np.float32)


def new_scratch(capacity: int) -> Scratch:
    def floats(*shape: int) -> Any:
        return aligned(shape, np.float32)

    def integers(*shape: int) -> Any:
        return aligned(shape, np.int32)

    return Scratch(
        lines=floats(GROUP, 16),
        cursors=integers(GROUP, 4),
        light=floats(GROUP),
        faint=floats(GROUP),
        views=floats(GROUP, VIEW),
        live=integers(GROUP),
        shown=floats(GROUP, 4),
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
