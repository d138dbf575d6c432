"""The hash model's shape, and what its kernels take and give.

R  rays      N  samples      E  entries in the table

The reference kernels get these tuples filled with tensors, and the CPU kernels with NumPy views of them.
"""

import itertools
from typing import NamedTuple

from nerfkit.kernels.pixel_types import Array
from nerfkit.kernels.types import Work

# The kernels are compiled for this shape, and checkpoints hold it: a change needs a new format version.
LEVELS, FEATURES, CORNERS = 6, 8, 4
ENCODED, WIDTH, GEOMETRY, VIEW = LEVELS * FEATURES, 64, 16, 16
DENSITY_LAYERS = ((ENCODED, WIDTH), (WIDTH, GEOMETRY))
COLOUR_LAYERS = ((GEOMETRY + VIEW, WIDTH), (WIDTH, 4))  # the fourth output is padding
LAYERS = DENSITY_LAYERS + COLOUR_LAYERS
"""Inputs and outputs of each layer. None has a bias, and all but the last of each network have a ReLU."""
LAYER_STARTS = (0, *itertools.accumulate(inputs * outputs for inputs, outputs in LAYERS))
WEIGHTS = LAYER_STARTS[-1]
DENSITY_FLOPS = 2 * LAYER_STARTS[len(DENSITY_LAYERS)]
COLOUR_FLOPS, FLOPS = 2 * WEIGHTS - DENSITY_FLOPS, 2 * WEIGHTS

LOGIT_LIMIT = 30.0
"""A logarithm of density is clamped to this either way, so that nothing overflows."""
BETAS, EPSILON = (0.9, 0.99), 1e-15  # Adam's
SURFACE_WEIGHT, TIME_TO_LIVE = 0.02, 3
"""A sample that gives this much of its pixel's colour keeps its cell occupied for this many updates of the grid."""

# The columns of a rendered ray. Distances along it are counted in marching steps.
OPACITY = 3  # it follows the colour, which is over black
STEP_SUM = 4  # of each sample's weight times its step
DISTORTION = 5
GRADIENT_COLUMNS = 6
"""The columns up to here have a gradient."""
MIDDLE = 6  # the step at the `middle` of the weights
KEPT = 7  # the count of samples that have a colour
VALID = 8  # 0 if they did not fit a fixed buffer, and the ray is empty for that reason
RENDERED_COLUMNS = 9


class HashNet(NamedTuple):
    table: Array  # [E, FEATURES] the levels one after another
    weights: Array  # [WEIGHTS] each layer's [inputs, outputs] matrix, one after another
    scales: Array  # [LEVELS] lattice cubes in a unit of length
    hashing: Array  # [LEVELS, 5] int32: three multipliers, the right shift, and the level's first entry


class Marching(NamedTuple):
    """Where a ray is sampled, and which samples count."""

    low: tuple[float, float, float]  # the corner of the occupancy grid. Points are measured from it.
    side: float  # of its cells
    near: float
    far: float
    spacing: float  # between samples
    thickness_scale: float  # the optical thickness of a sample whose logit is 0
    min_transmittance: float  # a ray stops when its transmittance falls to this
    min_weight: float  # fainter samples are merged into one of this weight
    # If `radius` is not 0, the grid lies in a space that is contracted about `centre`. See `rendering.space.contract`.
    centre: tuple[float, float, float] = (0.0, 0.0, 0.0)
    radius: float = 0.0


def count_work(work: Work, evaluated: int, kept: int) -> None:
    """Count a forward pass, in which every sample evaluated has a density, and those kept have a colour too."""
    work.forward(evaluated, DENSITY_FLOPS)
    work.flops += kept * COLOUR_FLOPS
