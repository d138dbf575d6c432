"""What changes as the hash model trains.

A run starts coarse, with long steps along rays and small batches, which is worth most when time is short.
It grows finer by its count of steps, whatever its length. Only the learning rate is fitted to the length.
"""

import math

from nerfkit.kernels import Rates
from nerfkit.kernels.hash_types import LEVELS
from nerfkit.train.hashgrid.bounds import Scale

_WARM_UP_STEPS = 20
_HOLD, _LAST_RATE = 0.7, 0.02  # the share of the run at the full rate, and the share of that rate at the end
_FIRST_LEVELS, _ALL_LEVELS_AT = 2, 0.4
_TIGHTEN, _HELD_STEPS = 0.003, 300
_NETWORK_RATE = 1 / 6  # of the table's
_FIRST_BATCH, _BATCH_STEPS, _BATCH_POWER, _MOST_GROWTH = 4096, 1000, 0.3, 8
_GPU_BATCHES = 16  # times larger, since a card needs that much to be busy
_FIRST_STEPS_ACROSS, _SPACING_STEPS, _LEAST_SPACING_PIXELS = 75, 200, 1.0
_SPACINGS_IN_A_CELL, _MOST_CELLS = 3.5, 1 << 24
_SHORTEST_ROUND, _LONGEST_ROUND = 16, 512


def rates(lrate: float, step: int, progress: float, refining_poses: bool) -> Rates:
    fall = min(1.0, (1 - progress) / (1 - _HOLD))
    rate = lrate * min(1.0, (step + 1) / _WARM_UP_STEPS) * (_LAST_RATE + (1 - _LAST_RATE) * fall)
    # Fine levels would fit each wrong pose's picture where it is, and leave nothing to pull the pose right.
    levels = (
        int(_FIRST_LEVELS + (LEVELS - _FIRST_LEVELS) * progress / _ALL_LEVELS_AT)
        if refining_poses
        else LEVELS
    )
    return Rates(rate, rate * _NETWORK_RATE, levels)


def batch_samples(step: int, on_gpu: bool) -> float:
    """How many samples should get a gradient."""
    growth = min(_MOST_GROWTH, (1 + step / _BATCH_STEPS) ** _BATCH_POWER)
    return _FIRST_BATCH * growth * (_GPU_BATCHES if on_gpu else 1)


def spacing(step: int, scale: Scale) -> float:
    first = scale.size / _FIRST_STEPS_ACROSS
    return max(first / math.sqrt(1 + step / _SPACING_STEPS), min(first, _LEAST_SPACING_PIXELS * scale.pixel))


def tighten(spacing: float, scale: Scale, is_unbounded: bool) -> float:
    """`Draw.tighten`. Where a plain surface leaves the depth open, it keeps a model from settling for a cloud."""
    return _TIGHTEN * spacing / scale.distance if is_unbounded else 0.0


def may_grow(step: float, is_unbounded: bool) -> bool:
    """Density forms in the first place that will do, so it is kept out of the air until the far surfaces stand."""
    return step > _HELD_STEPS or not is_unbounded


def wants_finer_cells(side: float, cells: int, spacing: float) -> bool:
    return side > _SPACINGS_IN_A_CELL * spacing and 8 * cells <= _MOST_CELLS


def round_length(step: int) -> int:
    """The steps until the occupancy grid, the spacing and the choice of pixels are next brought up to date."""
    return min(max(_SHORTEST_ROUND, step // 8), _LONGEST_ROUND)
