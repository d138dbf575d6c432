"""The sizes that the kernels share, and where they find their numbers.

The numbers that may change between replays of a graph are in two tensors, `integers` and `floats`.
"""

import triton.language as tl

from nerfkit.compute.triton_language import constants

from .. import types as hash_types

_constant = tl.constexpr


TRAINED_LEVELS, SIZES, INTEGERS = map(_constant, (0, 1, 4))  # the grid has three sizes
# These are the numbers of a Marching, in their order.
LOW, SIDE, NEAR, FAR, SPACING, THICKNESS_SCALE = map(_constant, (0, 3, 4, 5, 6, 7))
MIN_TRANSMITTANCE, MIN_WEIGHT, CENTRE, RADIUS, FLOATS = map(_constant, (8, 9, 10, 13, 14))

LEVELS, FEATURES, ENCODED = constants(hash_types, "LEVELS FEATURES ENCODED")
WIDTH, GEOMETRY, VIEW = constants(hash_types, "WIDTH GEOMETRY VIEW")
PADDED_LEVELS, PADDED = _constant(8), _constant(8 * hash_types.FEATURES)  # a block's sides are powers of two

SAMPLE_BLOCK = _constant(64)
"""Tables of packed samples hold a multiple of this many."""
KEPT_BLOCK = _constant(32)
"""Each ray has a multiple of this many slots for the samples that it keeps."""
