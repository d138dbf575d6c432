"""The kernels' memory.

A thread holds a pool of rays, one in each column of `pool`. In each round every ray takes its next sample, and those
that have ended make room for new ones. The work is done on packets of NATIVE columns, one in each lane of a vector.
"""

import itertools
from typing import NamedTuple

import numpy as np

from nerfkit.compute.buffers import aligned
from nerfkit.compute.structs import by_pointer
from nerfkit.compute.vectors import NATIVE, Packet, Value
from nerfkit.rays.kernels.types import RAY_COLUMNS

from .. import types
from ..types import CORNERS, ENCODED, FEATURES, GEOMETRY, LEVELS, VIEW, WIDTH, HashNet, Marching

POOL = 512
POOL_STRIDE = POOL + 16  # an odd count of cache lines uses every cache set
BLOCK = 64
"""The backward pass takes this many samples at a time."""

# The rows of a pool. Those from LENGTH to OWNER hold int32.
POINT, STEP = 0, 3  # of a ray's current sample
A, B, C, E, U0, DU = 4, 7, 10, 13, 14, 15  # its path, as `reference.marching.Paths` defines it
LENGTH = 16  # in steps
# The first step of the 16 spans that it is in, and a bit for each that is left; likewise for the 16 steps of its span.
STRETCH, SPANS, SPAN, STEPS = range(17, 21)
OWNER = 21  # its row among the caller's rays
HEADING = 22  # its unit direction
TRANSMITTANCE = 25
FAINT = 26  # the weight of the faint samples that it has passed, in units of `min_weight`
THRESHOLDS = 27  # the two transmittances at which it stops, for its pixel and for its derivatives
SEEN = 29  # what it has seen so far, which becomes its row of the output
TOTALS = types.RENDERED_COLUMNS
"""In training that row goes on from here, with the columns up to DISTORTION again, by the derivatives' roulette."""
FACTORS = TOTALS + types.DISTORTION
"""After the pool's part of the row, the backward pass writes a factor for each of a sample's derivatives."""
TRACED_COLUMNS = FACTORS + types.GRADIENT_COLUMNS
IMAGE_COLUMNS = types.OPACITY + 1
IMAGE_TASK = 4096  # rays, at most

# The rows of the samples that training keeps, after their POINT.
KEPT_HEADING, KEPT_OWNER, KEPT_WEIGHT, KEPT_THICKNESS, KEPT_DERIVATIVES, _KEPT_ROWS = itertools.accumulate(
    (3, 3, 1, 1, 1, types.GRADIENT_COLUMNS)
)
# The rows of those that an image keeps. FRONT is the opacity in front of one.
SHOWN_OWNER, SHOWN_WEIGHT, SHOWN_STEP, SHOWN_FRONT, SHOWN_COLOUR = range(5)

# The rows of a packet's activations. A hidden layer has two more than its units, as `network` explains.
ENCODING, DENSITY_HIDDEN, GEOMETRY_AT, VIEW_AT, COLOUR_HIDDEN, LOGITS = itertools.accumulate(
    (0, ENCODED, WIDTH + 2, GEOMETRY, VIEW, WIDTH + 2)
)
ACTIVATIONS = LOGITS + 4


class Grids(NamedTuple):
    """The occupancy grid and a coarse one, as bits in bricks of 8 x 8 x 8, each of which is one cache line."""

    words: np.ndarray  # int32
    # [2, 6] int32: the last cell on each axis, the bricks along y and z, and the first word
    shapes: np.ndarray
    scales: np.ndarray  # [2] cells in a unit of length


class Matrices(NamedTuple):
    """The networks' weights, as `network.arrange` writes them."""

    values: np.ndarray  # int16 or float32
    units: np.ndarray  # for each matrix, the weight that an int16 of 1 stands for


class MarchedField(NamedTuple):
    """All that is needed to trace a ray."""

    net: HashNet
    matrices: Matrices
    grids: Grids
    marching: Marching


class Scratch(NamedTuple):
    """A thread's working memory."""

    pool: np.ndarray  # [rows, POOL_STRIDE]
    lanes: np.ndarray  # [POOL_STRIDE] int32: a list of its columns
    corners: np.ndarray  # [2, LEVELS, CORNERS, NATIVE] entries of the table, for one packet and the next
    shares: np.ndarray  # their weights
    blended: np.ndarray  # [LEVELS, NATIVE, FEATURES]
    activations: np.ndarray  # [packets of a BLOCK, ACTIVATIONS, NATIVE]
    gradients: np.ndarray  # theirs
    operands: np.ndarray  # [2, WIDTH, BLOCK] of a product
    rays: np.ndarray  # [IMAGE_TASK, RAY_COLUMNS] those of an image's task
    pixels: np.ndarray  # [IMAGE_TASK] int64: their places in the image
    seen: np.ndarray  # [IMAGE_TASK, IMAGE_COLUMNS]
    middles: np.ndarray  # [IMAGE_TASK]
    waiting: np.ndarray  # [GEOMETRY + 3, POOL_STRIDE + 32] an image's samples that have no colour yet
    shown: np.ndarray  # [SHOWN_COLOUR + 3, capacity] the samples that it keeps


class SampleGradients(NamedTuple):
    """The table's gradient, as that for the features of some samples. They lie in several runs."""

    points: np.ndarray  # [3, capacity]
    features: np.ndarray  # [LEVELS, capacity, FEATURES]
    starts: np.ndarray  # [runs] int64
    counts: np.ndarray  # [runs] int64


class SavedSamples(NamedTuple):
    """What each task of a training step keeps of its samples, for the backward pass."""

    rows: np.ndarray  # [_KEPT_ROWS, capacity]
    # [LEVELS, capacity, FEATURES], which the backward pass replaces with their gradients
    features: np.ndarray
    starts: np.ndarray  # [tasks + 1] each task's part of those
    counts: np.ndarray  # [tasks], and -1 if its samples did not fit
    evaluated: np.ndarray  # [tasks]
    gradients: SampleGradients  # views of the first four


def pool_packet(scratch: Scratch, first: Value) -> Packet:
    return Packet(scratch.pool + first, POOL_STRIDE)


def _floats(*shape: int) -> np.ndarray:
    return aligned(shape, np.float32)


def new_saved_samples(shares: np.ndarray, capacity: int) -> SavedSamples:
    """Allocate `capacity` samples for tasks that begin at these shares of the batch."""
    tasks = len(shares) - 1
    starts = (shares * capacity / BLOCK).astype(np.int64) * BLOCK + 2 * POOL * np.arange(tasks + 1)
    size = int(starts[-1]) + 16  # keeps the rows out of each other's cache sets
    rows, features = _floats(_KEPT_ROWS, size), _floats(LEVELS, size, FEATURES)
    counts, evaluated = np.zeros((2, tasks), np.int64)
    gradients = SampleGradients(rows[:3], features, starts[:-1], counts)
    return by_pointer(SavedSamples(rows, features, starts, counts, evaluated, gradients))


def new_scratch(capacity: int) -> Scratch:
    scratch = Scratch(
        pool=_floats(SEEN + FACTORS, POOL_STRIDE),
        lanes=aligned((POOL_STRIDE,), np.int32),
        corners=aligned((2, LEVELS, CORNERS, NATIVE), np.int32),
        shares=_floats(2, LEVELS, CORNERS, NATIVE),
        blended=_floats(LEVELS, NATIVE, FEATURES),
        activations=_floats(BLOCK // NATIVE, ACTIVATIONS, NATIVE),
        gradients=_floats(BLOCK // NATIVE, ACTIVATIONS, NATIVE),
        operands=_floats(2, WIDTH, BLOCK),
        rays=_floats(IMAGE_TASK, RAY_COLUMNS),
        pixels=np.zeros(IMAGE_TASK, np.int64),
        seen=_floats(IMAGE_TASK, IMAGE_COLUMNS),
        middles=_floats(IMAGE_TASK),
        waiting=_floats(GEOMETRY + 3, POOL_STRIDE + 32),
        shown=_floats(SHOWN_COLOUR + 3, capacity + 2 * POOL + 16),
    )
    return by_pointer(scratch)
