"""Where the kernels find things.

A row of `rays` has RAY_COLUMNS, and a row of `paths` is a ray's `reference.hashgrid.marching.Paths`. The numbers that
may change between replays of a graph are in two tensors, `integers` and `floats`.
"""

import triton.language as tl

from nerfkit.kernels import hash_types, pixel_types
from nerfkit.kernels.cuda.language import constants

_constant = tl.constexpr

ORIGIN, DIRECTION, JITTER, RAY_ROW = constants(pixel_types, "ORIGIN DIRECTION JITTER RAY_COLUMNS")
A, B, C, E, U0, DU, STEPS, ROW = map(_constant, (0, 3, 6, 9, 10, 11, 12, 16))  # of a path

TRAINED_LEVELS, SIZES, INTEGERS = map(_constant, (0, 1, 4))  # the grid has three sizes
# These are the numbers of a Marching, in their order.
LOW, SIDE, NEAR, FAR, SPACING, THICKNESS_SCALE = map(_constant, (0, 3, 4, 5, 6, 7))
MIN_TRANSMITTANCE, MIN_WEIGHT, CENTRE, RADIUS, FLOATS = map(_constant, (8, 9, 10, 13, 14))

LEVELS, FEATURES, ENCODED = map(_constant, (hash_types.LEVELS, hash_types.FEATURES, hash_types.ENCODED))
WIDTH, GEOMETRY, VIEW = map(_constant, (hash_types.WIDTH, hash_types.GEOMETRY, hash_types.VIEW))
PADDED_LEVELS, PADDED = _constant(8), _constant(8 * hash_types.FEATURES)  # a block's sides are powers of two

RAY_BLOCK = _constant(128)
"""Tables of rays hold a multiple of this many."""
SAMPLE_BLOCK = _constant(64)
"""Tables of packed samples hold a multiple of this many."""
KEPT_BLOCK = _constant(32)
"""Each ray has a multiple of this many slots for the samples that it keeps. In training it has just these."""
