"""Where the page lets its camera go: near the capture's cameras, and clear of the surfaces that they saw.

All is in the embedded file's coordinates. scripts/orbit.js and scripts/walk.js apply the limits.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.ring import covered_arc
from nerfkit.data.scene import subsample
from nerfkit.outputs.scene_page.views import MAX_PITCH, angles_of, direction_at, rounded

_FLOATERS = 4  # surface points that may be nearer than a clearance

_COLUMNS, _ROWS, _STEPS = 37, 5, 24  # yaws, pitches and distances at which an orbit is tried
_NEIGHBOURHOOD = math.radians(25)  # the cameras within this angle of a direction set its limits
_MARGIN = math.radians(6)  # by which an orbit may pass the outermost camera
_NEAREST, _FARTHEST = 0.4, 1.2  # times the distances of those cameras
# These are shares of the scene's typical depth.
_CLEARANCE = 0.2  # between an orbit and a surface
_PAN = 0.2
_RADII = 0.06, 0.3  # of a ball in which one may walk

_BALL_SHARE = 0.6  # of the distance to the nearest surface
_WALK_CAMERAS = 200
_STRIDES = 2  # balls ahead of each camera
_LOOK_MARGIN = math.radians(15)


def orbit_limits(
    cameras: Sequence[Camera], tour: Sequence[Camera], centre: np.ndarray, surfaces: np.ndarray, depth: float
) -> dict[str, Any]:
    """Return the range of yaws, and for each of several, the range of pitches with their ranges of distances."""
    offsets = centre - np.array([camera.position for camera in (*cameras, *tour)])
    distances = np.linalg.norm(offsets, axis=1)
    yaws, pitches = angles_of(offsets)
    first, last = covered_arc(yaws)
    if last - first < math.tau:
        first -= _MARGIN
        last += _MARGIN
    columns = []
    for yaw in np.linspace(first, last, _COLUMNS):
        nearby = pitches[_neighbours(np.arccos(np.cos(yaws - yaw)))]
        rows = np.linspace(nearby.min() - _MARGIN, nearby.max() + _MARGIN, _ROWS).clip(-MAX_PITCH, MAX_PITCH)
        ranges = []
        for direction in direction_at(yaw, rows):
            angles = np.arccos((offsets @ direction / distances.clip(1e-9)).clip(-1, 1))
            own = distances[_neighbours(angles)]
            steps = np.linspace(_NEAREST * np.median(own), _FARTHEST * own.max(), _STEPS)
            is_clear = _clearances(centre - steps[:, None] * direction, surfaces) > _CLEARANCE * depth
            ranges.append(_longest_run(steps, is_clear))
        columns.append({"pitches": rounded(rows[[0, -1]]), "distances": rounded(np.array(ranges))})
    return {"centre": rounded(centre), "panRadius": _PAN * depth, "yaws": [first, last], "columns": columns}


def walk_limits(
    cameras: Sequence[Camera], tour: Sequence[Camera], surfaces: np.ndarray, depth: float
) -> dict[str, Any]:
    """Return overlapping balls of empty space, along the tour and ahead of the cameras, and the range of pitches."""

    def radii_at(centres: np.ndarray) -> np.ndarray:
        return (_BALL_SHARE * _clearances(centres, surfaces)).clip(*depth * np.array(_RADII))

    cameras = subsample(cameras, _WALK_CAMERAS)
    yaws, pitches = angles_of(np.array([camera.forward for camera in cameras]))
    route = np.array([camera.position for camera in tour])
    # A tour's frames may be further apart than the smallest balls reach.
    along = np.append(0, np.linalg.norm(np.diff(route, axis=0), axis=1).cumsum())
    even = np.linspace(0, along[-1], 2 + int(along[-1] / (_RADII[0] * depth)))
    route = np.column_stack([np.interp(even, along, axis) for axis in route.T])
    balls = [np.column_stack([route, radii_at(route)])]
    centres = np.array([camera.position for camera in cameras])
    for _ in range(1 + _STRIDES):
        radii = radii_at(centres)
        balls.append(np.column_stack([centres, radii]))
        is_open = radii > _RADII[0] * depth
        yaws = yaws[is_open]
        centres = centres[is_open] + radii[is_open, None] * direction_at(yaws, 0)
    looks = np.clip([pitches.min() - _LOOK_MARGIN, pitches.max() + _LOOK_MARGIN], -MAX_PITCH, MAX_PITCH)
    return {"balls": rounded(np.concatenate(balls)), "pitches": rounded(looks)}


def _neighbours(angles: np.ndarray) -> np.ndarray:
    """Mark the cameras that are at nearly the smallest of these angles."""
    return angles <= angles.min() + _NEIGHBOURHOOD


def _clearances(points: np.ndarray, surfaces: np.ndarray) -> np.ndarray:
    """Return the distance from each of [N, 3] points to the [M, 3] points on surfaces."""
    if len(surfaces) <= _FLOATERS:
        return np.full(len(points), np.inf)
    parts = torch.from_numpy(points).float().split(256)
    nearest = [
        torch.cdist(part, torch.from_numpy(surfaces)).topk(_FLOATERS + 1, largest=False) for part in parts
    ]
    return torch.cat([each.values[:, -1] for each in nearest]).numpy()


def _longest_run(steps: np.ndarray, is_clear: np.ndarray) -> np.ndarray:
    """Return the ends of the longest run of clear steps, and at least two steps."""
    indices = np.flatnonzero(is_clear) if is_clear.any() else np.array([len(steps) // 2])
    run = max(np.split(indices, 1 + np.flatnonzero(np.diff(indices) > 1)), key=len)
    last = max(run[-1], 1)
    return steps[[min(run[0], last - 1), last]]
