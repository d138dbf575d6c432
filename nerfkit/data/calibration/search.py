"""The reading of the cameras that fits the matches best, and the frames that fit no reading."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from nerfkit.data.calibration.epipolar import Evidence, Reading

ALL_AXES = tuple(
    "".join(order) for sides in itertools.product("RL", "UD", "BF") for order in itertools.permutations(sides)
)
_ZOOMS = (0.5, 0.63, 0.8, 1.0, 1.25, 1.6, 2.0)
_ZOOM_PRECISION = 1e-4
_WRONG_PIXELS, _WRONG_FACTOR, _LEAST_WITNESSES = 4.0, 8.0, 2


def misfit(evidence: Evidence, reading: Reading) -> float:
    """An error in pixels that three matches in four stay under. A wrong focal length spares many of them."""
    return float(np.quantile(evidence.errors(reading), 0.75))


def best_convention(evidence: Evidence, conventions: Iterable[tuple[str, bool]]) -> Reading:
    """Each gets its best rough zoom, so that a wrong focal length does not decide the axes."""
    return min(
        (Reading(*convention, zoom) for convention in conventions for zoom in _ZOOMS), key=evidence.cost
    )


def best_zoom(evidence: Evidence, reading: Reading) -> Reading:
    """By ever finer grids, since the cost can have more than one dip."""
    step, centre, reach = 0.07, 0.0, 13
    while step > _ZOOM_PRECISION:
        trials = [centre + step * offset for offset in range(-reach, reach + 1)]
        centre = min(trials, key=lambda trial: evidence.cost(reading._replace(zoom=math.exp(trial))))
        step, reach = step / 3, 2
    return reading._replace(zoom=round(math.exp(centre), 5))


def wrong_frames(evidence: Evidence, reading: Reading) -> list[int]:
    """The frames that disagree with every partner, where at least two of those agree with someone else."""
    errors, views = evidence.errors(reading), evidence.matches.views
    pairs, starts = np.unique(views, axis=0, return_index=True)
    typical = np.array([np.quantile(part, 0.4) for part in np.split(errors, starts[1:])])
    limit = max(_WRONG_PIXELS, _WRONG_FACTOR * float(np.median(typical)))
    sound = set(pairs[typical < limit / 2].ravel().tolist())
    quarrels = Counter(
        view
        for pair in pairs[typical > limit].tolist()
        for view, other in (pair, pair[::-1])
        if other in sound
    )
    return sorted(view for view, count in quarrels.items() if count >= _LEAST_WITNESSES and view not in sound)
