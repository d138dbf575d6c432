"""Where the kernels find things.

A `shots` row is a ray, and a `paths` row is its `reference.hashgrid.marching.Paths`. `whole` and `real` are the dials.
"""

import triton.language as tl

from nerfkit.kernels import hash_types

_constant = tl.constexpr

ROW = _constant(16)
ORIGIN, DIRECTION, SHIFT, PHASE, BACKGROUND, COLOUR, COUNTED, TILE = map(
    _constant, (0, 3, 6, 7, 8, 11, 14, 15)
)
A, B, C, E, U0, DU, STEPS = map(_constant, (0, 3, 6, 9, 10, 11, 12))

# The batch's key and its rays; the first and the count of those in this part; and the grid's three sizes.
KEY, RAYS, FIRST, COUNT, CARDS, OPEN_LEVELS, SIZES = map(_constant, range(7))
WHOLE_DIALS = 9
TINT, TIGHTEN, TABLE_RATE, WEIGHTS_RATE, CLIP, SIDE, NEAR, FAR, SPACING, FOG = map(_constant, range(10))
LEAST_LIGHT, LEAST_WEIGHT, RADIUS, LOW, CENTRE = map(_constant, (10, 11, 12, 13, 16))
REAL_DIALS = 19

LEVELS, FEATURES, ENCODED = map(_constant, (hash_types.LEVELS, hash_types.FEATURES, hash_types.ENCODED))
WIDTH, GEOMETRY, VIEW = map(_constant, (hash_types.WIDTH, hash_types.GEOMETRY, hash_types.VIEW))
PADDED_LEVELS, PADDED = _constant(8), _constant(8 * hash_types.FEATURES)  # a block's sides are powers of two

RAY_BLOCK = _constant(128)
"""Tables of rays hold a multiple of this many."""
SAMPLE_BLOCK = _constant(64)
"""Tables of packed samples hold a multiple of this many."""
KEPT_BLOCK = _constant(32)
"""Each ray has a multiple of this many slots for the samples that it keeps. In training it has just these."""
