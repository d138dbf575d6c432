"""What changes as the hash model trains.

A run starts coarse, with long steps along rays and small batches, which is worth most when time is short.
It grows finer by its count of steps, whatever its length. Only the learning rate is fitted to the length.
"""

import math

from nerfkit.host.threads import thread_count
from nerfkit.kernels import Backend, Rates
from nerfkit.kernels.hash_types import LEVELS
from nerfkit.train.hashgrid.bounds import Scale

_WARM_UP_STEPS = 20
_HOLD, _LAST_RATE = 0.7, 0.02  # the share of the run at the full rate, and the share of that rate at the end
_NETWORK_RATE = 1 / 6  # of the table's
_FIRST_LEVELS, _ALL_LEVELS_AT = 2, 0.4  # while poses are refined; the second is a share of the run
_FIRST_BATCH, _BATCH_STEPS, _BATCH_POWER, _MOST_GROWTH = 4096, 1000, 0.3, 8
_THREADS_A_BATCH, _MOST_BATCHES = 4, 16  # many cores, or a card, need a larger one to be busy
_FIRST_STEPS_ACROSS, _SPACING_STEPS, _LEAST_SPACING_PIXELS = 75, 200, 1.0
_SPACINGS_IN_A_CELL, _MOST_CELLS = 3.5, 1 << 24
_SHORTEST_ROUND, _LONGEST_ROUND = 16, 512
_TIGHTEN = 0.003  # for two samples that are as far apart as the cameras are from their subject
_HELD_STEPS, _MOST_HELD = 300, 0.15  # the second is a share of the run


def rates(lrate: float, step: int, progress: float, refining_poses: bool) -> Rates:
    fall = min(1.0, (1 - progress) / (1 - _HOLD))
    rate = lrate * min(1.0, (step + 1) / _WARM_UP_STEPS) * (_LAST_RATE + (1 - _LAST_RATE) * fall)
    # Fine levels would fit each wrong pose's picture where it is, and leave nothing to pull the pose right.
    growing = int(_FIRST_LEVELS + (LEVELS - _FIRST_LEVELS) * progress / _ALL_LEVELS_AT)
    return Rates(rate, rate * _NETWORK_RATE, growing if refining_poses else LEVELS)


def batch_samples(step: int) -> float:
    """How many samples should get a gradient, before `batch_scale`."""
    return _FIRST_BATCH * min(_MOST_GROWTH, (1 + step / _BATCH_STEPS) ** _BATCH_POWER)


def batch_scale(backend: Backend) -> float:
    """It goes by the host's cores, however they are divided among ranks."""
    batches = thread_count() * backend.team.local_size / _THREADS_A_BATCH
    return min(max(batches, 1), _MOST_BATCHES) if backend.device.type == "cpu" else _MOST_BATCHES


def spacing(step: int, scale: Scale) -> float:
    first = scale.size / _FIRST_STEPS_ACROSS
    return max(first / math.sqrt(1 + step / _SPACING_STEPS), min(first, _LEAST_SPACING_PIXELS * scale.pixel))


def tighten(spacing: float, scale: Scale) -> float:
    """`Draw.tighten`. Where a plain surface leaves the depth open, it keeps a model from settling for a cloud."""
    return _TIGHTEN * spacing / scale.distance


def may_grow(step: float, progress: float) -> bool:
    """Density forms in the first place that will do, so it is kept out of the air until the far surfaces stand."""
    return step > _HELD_STEPS or progress > _MOST_HELD


def wants_finer_cells(side: float, cells: int, spacing: float) -> bool:
    return side > _SPACINGS_IN_A_CELL * spacing and 8 * cells <= _MOST_CELLS


def round_length(step: int) -> int:
    """The steps until the occupancy grid, the spacing and the choice of pixels are next brought up to date."""
    return min(max(_SHORTEST_ROUND, step // 8), _LONGEST_ROUND)
