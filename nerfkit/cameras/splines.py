"""A smooth path through key cameras."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import from_quaternion, look_at, to_quaternion


def through(keys: Sequence[Camera], frames: int) -> list[Camera]:
    """From the first key to the last at a nearly even pace. Position, turn and zoom each follow a cubic spline."""
    turns = np.array([to_quaternion(key.pose[:, :3]) for key in keys])
    # A quaternion and its negative are the same turn, and the one nearer to the last takes the short way.
    turns[1:] *= np.cumprod(np.where((turns[1:] * turns[:-1]).sum(axis=1) < 0, -1, 1))[:, None]
    positions = np.array([key.position for key in keys])
    values = np.column_stack(
        [positions, turns, [np.log(key.fy / key.height) for key in keys], [key.forward for key in keys]]
    )
    weights = np.array([1 / (np.ptp(positions, axis=0).max() or 1)] * 3 + [1] * 5 + [0] * 3)
    gaps = np.linalg.norm(np.diff(values, axis=0) * weights, axis=1)
    values, times = values[np.append(True, gaps > 1e-9)], np.append(0, gaps[gaps > 1e-9].cumsum())
    if len(values) == 1:
        return [keys[0]] * frames

    slopes, at = np.gradient(values, times, axis=0), np.linspace(0, times[-1], frames)
    before = (np.searchsorted(times, at, side="right") - 1).clip(max=len(times) - 2)
    span = np.diff(times)[before, None]
    t = (at - times[before])[:, None] / span
    rows = values[before] + t * t * (3 - 2 * t) * (values[before + 1] - values[before])
    rows += span * t * (1 - t) * ((1 - t) * slopes[before] - t * slopes[before + 1])
    return [replace(keys[0], pose=_pose(row)).zoomed(np.exp(row[7] - values[0, 7])) for row in rows]


def _pose(row: np.ndarray) -> np.ndarray:
    """The quaternion alone would look away from the subject where the camera rolls, as it does overhead.

    So the aim has a spline of its own, and the quaternion's counts only as that one vanishes, in an about-turn.
    """
    turn, aim = from_quaternion(row[3:7]), row[8:]
    return look_at(row[:3], row[:3] + aim - max(0.0, 1 - float(np.linalg.norm(aim))) * turn[:, 2], turn[:, 1])
