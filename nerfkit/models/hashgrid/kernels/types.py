"""The hash model's shape, and what its kernels take and give.

R  rays      N  samples      E  entries in the table

The reference kernels get these tuples filled with tensors, and the CPU kernels with NumPy views of them.
"""

import itertools
from typing import NamedTuple

from torch import Tensor

from nerfkit.compute.work import Work
from nerfkit.rays.kernels.types import Array, Tiles, TrainingImages

CORNERS, GEOMETRY, VIEW = 4, 16, 16
DENSITY_DEPTH = 2  # the layers of the density network, which the colour network's follow


class HashShape(NamedTuple):
    levels: int
    features: int  # in an entry of the table
    width: int  # of each network's hidden layer

    @property
    def layers(self) -> tuple[tuple[int, int], ...]:
        """The inputs and outputs of each layer. None has a bias, and all but the last of each network have a ReLU."""
        encoded, width = self.levels * self.features, self.width
        # The last output is padding.
        return (encoded, width), (width, GEOMETRY), (GEOMETRY + VIEW, width), (width, 4)

    @property
    def layer_starts(self) -> tuple[int, ...]:
        """The place of each layer among the weights, and then their count."""
        return 0, *itertools.accumulate(inputs * outputs for inputs, outputs in self.layers)

    @property
    def flops(self) -> tuple[int, int]:
        """The operations of the density network and of the colour network, for one sample."""
        starts = self.layer_starts
        return 2 * starts[DENSITY_DEPTH], 2 * (starts[-1] - starts[DENSITY_DEPTH])


TUNED = LEVELS, FEATURES, WIDTH = HashShape(6, 8, 64)
"""The Numba and Triton kernels are compiled for this shape. Their twins take any."""
ENCODED = LEVELS * FEATURES
LAYERS, LAYER_STARTS = TUNED.layers, TUNED.layer_starts
WEIGHTS = LAYER_STARTS[-1]
FLOPS = sum(TUNED.flops)

LOGIT_LIMIT = 30.0
"""A logarithm of density is clamped to this either way, so that nothing overflows."""
BETA, EPSILON = 0.9, 1e-15  # of the running means in RMSprop and Muon, and of their divisors
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
"""Muon replaces each singular value x by a x + b x^3 + c x^5, in each such step. These are its authors' a, b, c."""
SURFACE_WEIGHT = 0.02  # a sample that gives this much of its pixel's colour keeps its cell occupied
TIME_TO_LIVE = 3  # for this many updates of the grid
ROULETTE_SLOTS = 4096
"""A ray's jitter times this leaves a fraction, which is its random number for Russian roulette."""

NETWORK_CHECK, RMSPROP_CHECK = "the small network", "sparse RMSprop"
"""The self-test's names for the Triton kernels whose twins can run in their place."""

# The columns of a rendered ray. Distances along it are counted in marching steps.
OPACITY = 3  # columns 0 to 2 are the colour, over black
STEP_SUM = 4  # of each sample's weight times its step
DISTORTION = 5
GRADIENT_COLUMNS = 6
"""The columns up to here have a gradient."""
MIDDLE = 6  # the step at the `middle` of the weights
KEPT = 7  # the count of samples left after thinning, or in training of those kept for the backward pass
VALID = 8  # 0 if they did not fit a fixed buffer, so that the ray has no gradient
RENDERED_COLUMNS = 9


class HashNet(NamedTuple):
    table: Array  # [E, FEATURES] the levels one after another
    weights: Array  # [WEIGHTS] each layer's [inputs, outputs] matrix, one after another
    scales: Array  # [LEVELS] lattice cubes in a unit of length
    hashing: Array  # [LEVELS, 5] int32: three multipliers, the right shift, and the level's first entry

    @property
    def shape(self) -> HashShape:
        levels, features = len(self.scales), self.table.shape[1]
        weights_per_unit = HashShape(levels, features, 1).layer_starts[-1]
        return HashShape(levels, features, len(self.weights) // weights_per_unit)


class Marching(NamedTuple):
    """Where a ray is sampled, and which samples count."""

    low: tuple[float, float, float]  # the corner of the occupancy grid. Points are measured from it.
    side: float  # of its cells
    near: float
    far: float
    spacing: float  # between samples
    thickness_scale: float  # the optical thickness of a sample whose logit is 0
    min_transmittance: float  # at which a ray stops, or in training starts its roulette
    min_weight: float  # fainter samples are merged into one, or in training are kept only by chance
    # If `radius` is not 0, the grid lies in a space that is contracted about `centre`. See `rays.space.contract`.
    centre: tuple[float, float, float] = (0.0, 0.0, 0.0)
    radius: float = 0.0


class FusedInputs(NamedTuple):
    """What the fused step needs to sample its own batch, and the gradients that it adds to."""

    images: TrainingImages
    tiles: Tiles
    errors: Array  # [T] the error map, which the step brings up to date
    key: int
    rays: int
    pose_gradient: Array  # [images, 6], to which the step adds, or empty
    gains: Array  # [images, 3] for exposure and white balance, or empty
    gain_gradient: Array  # [images, 3], to which the step adds


def count_work(work: Work, evaluated: int, coloured: int, shape: HashShape = TUNED) -> None:
    """Count a forward pass, in which every sample evaluated has a density, and some have a colour too."""
    for_density, for_colour = shape.flops
    work.forward(evaluated, for_density)
    work.flops += coloured * for_colour


def matrices(weights: Tensor, shape: HashShape = TUNED) -> list[Tensor]:
    """Return a view of each layer's [inputs, outputs] matrix."""
    parts = weights.tensor_split(shape.layer_starts[1:-1])
    return [part.view(sizes) for part, sizes in zip(parts, shape.layers, strict=True)]
