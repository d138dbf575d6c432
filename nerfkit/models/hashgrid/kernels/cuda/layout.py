"""The sizes that the kernels share, and where they find their numbers.

The numbers that may change between replays of a graph are in two tensors, `integers` and `floats`.
"""

import triton.language as tl

from nerfkit.compute.triton_language import constants

from .. import types

TRAINED_LEVELS, SIZES, INTEGERS = map(tl.constexpr, (0, 1, 4))  # the grid has three sizes
# These are the numbers of a Marching, in their order.
LOW, SIDE, NEAR, FAR, SPACING, THICKNESS = map(tl.constexpr, (0, 3, 4, 5, 6, 7))
MIN_TRANSMITTANCE, MIN_WEIGHT, CENTRE, RADIUS, FLOATS = map(tl.constexpr, (8, 9, 10, 13, 14))

LEVELS, FEATURES, ENCODED = constants(types, "LEVELS FEATURES ENCODED")
WIDTH, GEOMETRY, VIEW = constants(types, "WIDTH GEOMETRY VIEW")
PADDED_LEVELS, PADDED = tl.constexpr(8), tl.constexpr(8 * types.FEATURES)  # a block's sides are powers of two

SAMPLE_BLOCK = tl.constexpr(64)
"""Tables of packed samples hold a multiple of this many."""
KEPT_BLOCK = tl.constexpr(32)
"""Each ray has a multiple of this many slots for the samples that it keeps."""
