"""How well cameras explain matches, the reading of them that fits best, and the frames that do not fit.

M  matches
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import axes_basis
from nerfkit.cameras.rays import camera_table, local_directions
from nerfkit.data.calibration.matches import Matches

_USUAL_SIDE = 800  # errors are in the pixels of an image no larger than this
_LEAST_PARALLAX = math.radians(1.5)
ALL_AXES = tuple(
    "".join(order) for sides in itertools.product("RL", "UD", "BF") for order in itertools.permutations(sides)
)
_ZOOMS = (0.5, 0.63, 0.8, 1.0, 1.25, 1.6, 2.0)
_ZOOM_PRECISION = 1e-4
_WRONG_PIXELS, _WRONG_FACTOR, _LEAST_WITNESSES = 4.0, 8.0, 2


class Reading(NamedTuple):
    """One way to understand a file's cameras."""

    axes: str
    inverted: bool  # its poses are world to camera
    zoom: float  # the factor on its focal lengths


class Evidence:
    def __init__(self, cameras: Sequence[Camera], matches: Matches) -> None:
        self.matches, table = matches, camera_table(cameras)
        self._cameras = table[torch.from_numpy(matches.views.ravel())]
        self._pixels = torch.from_numpy(matches.places.reshape(-1, 2)) * self._cameras[:, 16:18]
        self._poses = self._cameras[:, :12].numpy().reshape(-1, 2, 3, 4)
        shrink = (_USUAL_SIDE / self._cameras[::2, 16:18].amax(dim=1)).clamp(max=1)
        self._focal = (self._cameras[::2, 12] * shrink).numpy()
        self._local: dict[float, np.ndarray] = {}

    def errors(self, reading: Reading) -> np.ndarray:
        """[M] in pixels."""
        return self._meet(reading)[0]

    def cost(self, reading: Reading) -> float:
        """Like a mean square for errors under a pixel, and hardly moved by false matches."""
        return float(np.log1p(self.errors(reading) ** 2).mean())

    def points(self, reading: Reading, most_error: float) -> np.ndarray:
        """[N, 3] where the rays of the good matches meet."""
        errors, points, parallax = self._meet(reading)
        return points[(errors < most_error) & (parallax > _LEAST_PARALLAX)]

    def _meet(self, reading: Reading) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rotations, origins = self._poses[..., :3], self._poses[..., 3]
        if reading.inverted:
            rotations = rotations.swapaxes(2, 3)
            origins = -np.einsum("mvij,mvj->mvi", rotations, origins)
        local = self._directions(reading.zoom) @ axes_basis(reading.axes).T
        first, second = np.einsum("mvij,mvj->vmi", rotations, local)
        baseline = origins[:, 1] - origins[:, 0]
        cosine, along_first, along_second = _dot(first, second), _dot(baseline, first), _dot(baseline, second)
        depths = np.array([along_first - cosine * along_second, cosine * along_first - along_second])
        across = 2 * _dot(baseline, baseline) - along_first**2 - along_second**2
        sideways = np.abs(_dot(baseline, np.cross(first, second))) / np.sqrt(np.maximum(across / 2, 1e-300))
        parallax = np.linalg.norm(first - second, axis=1)
        # Rays that would meet behind a camera are at best a point at infinity, for which they should be parallel.
        in_front = (depths > 0).all(axis=0)
        errors = np.where(in_front, sideways, parallax) * self._focal * reading.zoom
        points = origins[:, 0] + first * (depths[0] / np.maximum(1 - cosine**2, 1e-12))[:, None]
        return errors, points, parallax * in_front

    def _directions(self, zoom: float) -> np.ndarray:
        if zoom not in self._local:
            cameras = self._cameras.clone()
            cameras[:, 12:14] *= zoom
            directions = local_directions(cameras, *self._pixels.T)
            self._local[zoom] = torch.nn.functional.normalize(directions, dim=1).numpy().reshape(-1, 2, 3)
        return self._local[zoom]


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("mi,mi->m", a, b)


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
