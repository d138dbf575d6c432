"""How well cameras explain matches: the two rays of a match should meet, in front of both.

M  matches
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import axes_basis
from nerfkit.cameras.rays import camera_table, local_directions
from nerfkit.data.calibration.matches import Matches

_USUAL_SIDE = 800  # errors are in the pixels of an image no larger than this
_LEAST_PARALLAX = math.radians(1.5)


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
