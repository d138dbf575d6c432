"""Camera paths for videos."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import look_at, unit
from nerfkit.cameras.rig import subject, up_direction

_ONE_WAY = 0.8  # the length of the mean of the cameras' axes


def orbit(cameras: Sequence[Camera], frames: int) -> list[Camera]:
    """A circle round the cameras' subject at their usual distance and height.

    Cameras that all face one way give a loop among themselves, and others without a common subject give a
    choice of their own views.
    """
    mean = np.mean([camera.pose for camera in cameras], axis=0)
    if np.linalg.norm(mean[:, 2]) > _ONE_WAY:
        return _loop(cameras, mean, frames)
    if (found := subject(cameras)) is None:
        return [cameras[index * len(cameras) // frames] for index in range(frames)]
    centre, up = found[0], up_direction(cameras)
    offsets = np.array([camera.position for camera in cameras]) - centre
    distances = np.linalg.norm(offsets, axis=1)
    # A full sphere of cameras has a median height of 0, and things look better from a little above.
    rise = float(np.clip(np.median(offsets @ up / np.maximum(distances, 1e-12)), 0.25, 0.85))
    side = unit(np.cross(up, np.eye(3)[np.abs(up).argmin()]))
    path = []
    for angle in np.linspace(0, 2 * math.pi, frames, endpoint=False):
        level = side * math.cos(angle) + np.cross(up, side) * math.sin(angle)
        position = centre + np.median(distances) * (level * math.sqrt(1 - rise**2) + up * rise)
        path.append(replace(cameras[0], pose=look_at(position, centre, up)))
    return path


def _loop(cameras: Sequence[Camera], mean: np.ndarray, frames: int) -> list[Camera]:
    middle, found = look_at(mean[:, 3], mean[:, 3] - mean[:, 2], mean[:, 1]), subject(cameras)
    radii = np.std([(camera.position - mean[:, 3]) @ middle[:, :2] for camera in cameras], axis=0)
    path = []
    for angle in np.linspace(0, 2 * math.pi, frames, endpoint=False):
        position = mean[:, 3] + middle[:, :2] @ (radii * (math.cos(angle), math.sin(angle)))
        target = position - middle[:, 2] if found is None else found[0]
        path.append(replace(cameras[0], pose=look_at(position, target, middle[:, 1])))
    return path
