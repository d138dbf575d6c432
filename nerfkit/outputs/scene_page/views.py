"""The page's views, which are level cameras. scripts/view.js is their other half.

All is in the embedded file's coordinates, where y points down.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import look_at

UP = np.array([0.0, -1, 0])
MAX_PITCH = math.radians(85)


class Framing(NamedTuple):
    """What a canvas of any shape shows, as tangents of half the fields of view."""

    core: float  # it shows this both across and down,
    widest: float  # unless it would then show more than this across,
    tallest: float  # or more than this down

    def focal_length(self, width: int, height: int) -> float:
        return max(min(width, height) / self.core, width / self.widest, height / self.tallest) / 2


class PageView(NamedTuple):
    """A camera that looks at its pivot from a distance, which is 0 for one that walks."""

    pivot: np.ndarray
    yaw: float  # to the right from the z axis
    pitch: float  # upward
    distance: float
    zoom: float = 1.0  # times the framing's focal length

    @classmethod
    def of(cls, camera: Camera, distance: float, zoom: float = 1.0) -> "PageView":
        yaw, pitch = angles_of(camera.forward)
        pitch = pitch.clip(-MAX_PITCH, MAX_PITCH)
        return cls(
            camera.position + distance * direction_at(yaw, pitch), float(yaw), float(pitch), distance, zoom
        )

    def camera(self, focal: float, width: int, height: int) -> Camera:
        forward = direction_at(self.yaw, self.pitch)
        eye = self.pivot - self.distance * forward
        focal *= self.zoom
        return Camera(look_at(eye, eye + forward, UP), focal, focal, width / 2, height / 2, width, height)

    def numbers(self) -> list[float]:
        return rounded([*self.pivot, *self[1:]])


def angles_of(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the yaws and pitches of [..., 3] directions."""
    x, y, z = np.moveaxis(directions, -1, 0)
    return np.arctan2(x, z), np.arctan2(-y, np.hypot(x, z))


def direction_at(yaw: np.ndarray | float, pitch: np.ndarray | float) -> np.ndarray:
    """Invert `angles_of`."""
    parts = np.sin(yaw) * np.cos(pitch), -np.sin(pitch), np.cos(yaw) * np.cos(pitch)
    return np.stack(np.broadcast_arrays(*parts), axis=-1)


def rounded(values: np.ndarray | Sequence[float]) -> list:
    """Return nested lists with few enough digits for a page."""
    return np.round(values, 4).tolist()
