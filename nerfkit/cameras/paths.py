"""Camera paths for videos."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import look_at, unit
from nerfkit.cameras.rig import subject, up_direction


def orbit(cameras: Sequence[Camera], frames: int) -> list[Camera]:
    """A circle round the cameras' subject at their usual distance and height.

    Cameras without a common subject have no orbit, and give a choice of their own views instead.
    """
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
