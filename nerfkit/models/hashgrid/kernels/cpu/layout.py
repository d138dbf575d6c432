"""A thread's working memory.

Rays are traced in groups, and their samples evaluated in blocks that fit the first-level cache. Each
sample has one row of `rows`, which holds its input and every layer's output side by side.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from nerfkit.compute.buffers import aligned

from ..types import CORNERS, ENCODED, FEATURES, GEOMETRY, GRADIENT_COLUMNS, LEVELS, VIEW, WEIGHTS, WIDTH

GROUP, BLOCK = 64, 64
AHEAD = 24
"""RMSprop prefetches this many entries ahead."""
STRIPE_BITS = 4
"""A level is divided among its parts in stripes of 2^this entries, so that no two threads write to one cache line."""

HIDDEN_AT, GEOMETRY_AT, VIEW_AT, COLOUR_AT = itertools.accumulate((ENCODED, WIDTH, GEOMETRY, VIEW))
# An odd count of cache lines, so that rows use every cache set.
ROW = 16 * (math.ceil((COLOUR_AT + WIDTH) / 16) | 1)
COLOUR_WEIGHT, DERIVATIVES = GRADIENT_COLUMNS, 8
"""A kept sample has its row of the estimator's `jacobian`, then its weight, and then padding."""


class Scratch(NamedTuple):
    # For each ray of the group
    lines: np.ndarray  # [GROUP, 16] its path and its count of steps, as `marching` defines them
    cursors: np.ndarray  # [GROUP, 4] how far it has marched
    transmittance: np.ndarray  # [GROUP] its transmittance so far
    stops: np.ndarray  # [GROUP] the transmittance at which it stops
    thresholds: np.ndarray  # [GROUP, 2] of its roulettes
    faint: np.ndarray  # [GROUP] the weight of the faint samples passed, in units of `min_weight`
    views: np.ndarray  # [GROUP, VIEW]
    view_terms: np.ndarray  # [GROUP, WIDTH] their product with the colour network's first layer
    live: np.ndarray  # [GROUP] the rays that are still marching
    upstream: np.ndarray  # [GROUP, GRADIENT_COLUMNS] the loss's gradient for what it sees
    sums: np.ndarray  # [GROUP, 8] running sums along it
    # For each sample of a block
    corners: np.ndarray  # [LEVELS + 1, CORNERS, BLOCK] entries of the table, and padding for prefetches
    shares: np.ndarray  # [LEVELS, CORNERS, BLOCK] their weights
    gradients: np.ndarray  # [BLOCK, ROW]
    point_grads: np.ndarray  # [3, BLOCK] the gradient for its point
    # For each sample that the group has kept, followed by the block being evaluated
    rows: np.ndarray  # [capacity, ROW]
    points: np.ndarray  # [3, capacity]
    owners: np.ndarray  # [capacity] its ray
    steps: np.ndarray  # [capacity] from the start of its ray
    thickness: np.ndarray  # [capacity] optical; backward, the gradient for its logarithm
    passed: np.ndarray  # [capacity] its own transmittance, exp(-thickness)
    weights: np.ndarray  # [capacity] its share of the ray's colour
    derivatives: np.ndarray  # [capacity, DERIVATIVES]
    colours: np.ndarray  # [capacity, 4]; backward, the gradient for their logits
    muon: np.ndarray  # [3, WEIGHTS] for the networks' update


class SavedSamples(NamedTuple):
    """What each task of a training step keeps of its samples, for the backward pass and the table's gradient."""

    counts: np.ndarray  # [tasks, 8], with the columns SAVED, EVALUATED and NOT_FINITE
    starts: np.ndarray  # [tasks + 1] each task's part of the next four
    points: np.ndarray  # [3, capacity]
    derivatives: np.ndarray  # [capacity, DERIVATIVES]
    owners: np.ndarray  # [capacity] its ray, within its group
    features: np.ndarray  # [LEVELS, capacity, FEATURES]; backward, their gradients
    network: np.ndarray  # [tasks, WEIGHTS] gradients


SAVED, EVALUATED, NOT_FINITE = range(3)  # the first is -1 if the samples did not fit


class Lists(NamedTuple):
    """The entries that a step touched in a part of a level. A list stays in the cache, unlike a whole gradient."""

    slots: np.ndarray  # [entries] each one's place in the list, or -1
    entries: np.ndarray  # [entries + 1 + AHEAD]
    sums: np.ndarray  # [entries, FEATURES] their gradients, and 0 beyond


def _floats(*shape: int) -> np.ndarray:
    return aligned(shape, np.float32)


def _integers(*shape: int) -> np.ndarray:
    return aligned(shape, np.int32)


def new_saved_samples(shares: np.ndarray, capacity: int) -> SavedSamples:
    """Allocate `capacity` samples for tasks that begin at these shares of the batch."""
    tasks = len(shares) - 1
    starts = ((shares * capacity / BLOCK).astype(np.int64) + 4 * np.arange(tasks + 1)) * BLOCK
    size = int(starts[-1]) + 16  # keeps the axes and the levels out of each other's cache sets
    return SavedSamples(
        counts=aligned((tasks, 8), np.int64),
        starts=starts,
        points=_floats(3, size),
        derivatives=_floats(size, DERIVATIVES),
        owners=_integers(size),
        features=_floats(LEVELS, size, FEATURES),
        network=_floats(tasks, WEIGHTS),
    )


def new_scratch(capacity: int) -> Scratch:
    return Scratch(
        lines=_floats(GROUP, 16),
        cursors=_integers(GROUP, 4),
        transmittance=_floats(GROUP),
        stops=_floats(GROUP),
        thresholds=_floats(GROUP, 2),
        faint=_floats(GROUP),
        views=_floats(GROUP, VIEW),
        view_terms=_floats(GROUP, WIDTH),
        live=_integers(GROUP),
        upstream=_floats(GROUP, GRADIENT_COLUMNS),
        sums=_floats(GROUP, 8),
        corners=_integers(LEVELS + 1, CORNERS, BLOCK),
        shares=_floats(LEVELS, CORNERS, BLOCK),
        gradients=_floats(BLOCK, ROW),
        point_grads=_floats(3, BLOCK),
        rows=_floats(capacity, ROW),
        points=_floats(3, capacity),
        owners=_integers(capacity),
        steps=_floats(capacity),
        thickness=_floats(capacity),
        passed=_floats(capacity),
        weights=_floats(capacity),
        derivatives=_floats(capacity, DERIVATIVES),
        colours=_floats(capacity, 4),
        muon=_floats(3, WEIGHTS),
    )
