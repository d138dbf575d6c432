"""The hash model's shape, and what its kernels take and give.

R  rays      N  samples      E  entries in the table      T  tiles of the training images

The reference kernels get these tuples filled with tensors, and the CPU kernels with NumPy views of them.
"""

import itertools
import math
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from nerfkit.cameras.rays import Rays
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
COLOUR_FLOPS = 2 * WEIGHTS - DENSITY_FLOPS

LOGIT_LIMIT = 30.0
"""A logarithm of density is clamped to this either way, so that nothing overflows."""
DECAYS, EPSILON_SQUARED = (0.9, 0.99), 1e-30  # Adam's
TILE_MEMORY = 0.2
"""A drawn pixel's share in its tile's error. Of several in one batch, the last counts."""
SURFACE_WEIGHT, LEASE = 0.02, 3
"""A sample that gives this much of its pixel's colour keeps its cell occupied for this many rounds."""

Array = Any  # a tensor or a NumPy array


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
    fog: float  # the optical thickness of a sample whose logit is 0
    least_light: float  # a ray stops when no more than this is left
    least_weight: float  # fainter samples are merged into one of this weight
    # If `radius` is not 0, the grid lies in a space that is contracted about `centre`. See `render.space.contract`.
    centre: tuple[float, float, float] = (0.0, 0.0, 0.0)
    radius: float = 0.0


class Shots(NamedTuple):
    """Rays to trace."""

    origins: Array  # [R, 3]
    directions: Array  # [R, 3]
    dice: Array  # [R, 2] in [0, 1): shift the samples, and choose among the faint ones
    backgrounds: Array  # [R, 3]


class Targets(NamedTuple):
    colours: Array  # [R, 3] the true pixels, over the shots' backgrounds
    tiles: Array  # [R] int32
    pixels: Array  # [R] int64 places in `Pictures.rgba`
    counted: Array  # [R] 1, or 0 for a masked pixel


class Pictures(NamedTuple):
    """The training images. Pixels are drawn by way of square tiles."""

    rgba: Array  # [pixels, 4] uint8, over `background`
    usable: Array  # [pixels] bool, or empty if all are
    starts: Array  # [images] int64: each one's first pixel
    tiles: Array  # [T, 3] int32: the image, and the column and row of the first pixel
    side: int  # of a tile
    cameras: Array  # [images, ROW_LENGTH] float32, as `Camera.row`
    background: float


class Deck(NamedTuple):
    """How often each tile is drawn, and what its error then counts for."""

    cards: Array  # int32 tiles, in order, each as many times as its chance demands
    weights: Array  # [T] in the loss
    worth: Array  # [T] makes a mean over drawn pixels one over all pixels
    errors: Array  # [T] recent and squared. Training keeps them up to date.


class Source(NamedTuple):
    pictures: Pictures
    deck: Deck


class Draw(NamedTuple):
    """One step's batch."""

    key: int  # 32 bits that decide every random choice, together with a ray's index
    rays: int
    tint: float  # how far the backgrounds go from the pictures' own towards random colours
    tighten: float = 0.0  # the loss for each step between two samples of a ray, times both their weights
    parts: int = 1  # where memory grows with the batch, it is traced in at least this many


class Ledger(NamedTuple):
    """What a step changes besides the network and the deck's errors."""

    table: Array  # [E, 2, FEATURES] Adam's moments, or only those of this rank's `Team.share` of the entries
    weights: Array  # [2, WEIGHTS] likewise
    life: Array  # [X, Y, Z] uint8, set to LEASE in each cell where a sample has more than SURFACE_WEIGHT
    # [images, 6] float64, on the CPU, or empty if they are not wanted. The loss's gradients are added: for shifting
    # each image's rays, and for turning them about `Marching.centre`. Changes in the view direction are left out.
    forces: Array


class Rates(NamedTuple):
    table: float
    weights: float
    levels: int = LEVELS  # the finer ones are left as they are
    clip: float = math.inf  # the largest norm of the whole gradient


class Outcome(NamedTuple):
    """Of a whole batch. A card reports one from a few steps ago."""

    error: float  # the mean square that it implies for all the pixels, or NaN if the step was skipped
    kept: int  # samples that had a colour and a gradient
    rays: int


def count_work(work: Work, evaluated: int, kept: int, backward: bool = False) -> None:
    """Every sample evaluated has a density, and those kept have a colour too."""
    work.forward(evaluated, DENSITY_FLOPS)
    work.flops += kept * COLOUR_FLOPS
    if backward:
        work.backward(kept, DENSITY_FLOPS + COLOUR_FLOPS)


class Tracer(Protocol):
    """A backend's kernels, bound to one network, which they read and train in place."""

    def enter(self, cells: Tensor, marching: Marching) -> None:
        """Trace through this [X, Y, Z] bool occupancy grid from now on."""

    def logits(self, points: Tensor, work: Work) -> Tensor:
        """[N, 3] -> [N] logarithms of density."""

    def render(self, rays: Rays, background: float, work: Work) -> Tensor:
        """[R, 5]: the colour, the opacity, and the step that is the `middle` of each ray's weight."""

    def learn(self, source: Source, ledger: Ledger, draw: Draw, rates: Rates, work: Work) -> Outcome:
        """Draw a batch, trace this rank's share, and step down the whole loss unless that is not finite."""

    def settle(self) -> None:
        """Bring the deck's errors and the ledger's forces up to date. They and the cameras may then be changed."""
