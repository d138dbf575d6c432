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
from nerfkit.outputs.scene_page.coverage import Coverage
from nerfkit.outputs.scene_page.views import MAX_PITCH, angles_of, direction_at, rounded

_FLOATERS = 4  # surface points that may be nearer than a clearance

_COLUMNS, _ROWS, _STEPS = 37, 5, 24  # yaws, pitches and distances at which an orbit is tried
_MIN_RUN = 3  # of those distances
_NEIGHBOURHOOD = math.radians(
    15
)  # the standard deviation of the angle over which cameras set a direction's limits
_OUTLIERS = 0.08  # the share of those cameras that may lie beyond a limit
_YAW_MARGIN = math.radians(5)  # by which an orbit may pass the cameras
_PITCH_MARGINS = math.radians(-8), math.radians(1)  # above and below them. Haze gathers near the ground.
_NEAREST, _FARTHEST = 0.35, 1.08  # times the cameras' greatest distance
_WITHOUT_SURROUNDINGS = 1.6  # in place of _FARTHEST, where there is nothing to back into
# These are shares of the scene's typical depth.
_CLEARANCE = 0.1  # between an orbit and a surface
_PAN = 0.2
_RADII = 0.06, 0.3  # of a ball in which one may walk

_BALL_SHARE = 0.5  # of the distance to the nearest surface
_WALK_CAMERAS = 200
_STRIDES = 1  # balls ahead of each camera
_LOOK_MARGIN = math.radians(12)


def orbit_limits(
    cameras: Sequence[Camera], tour: Sequence[Camera], centre: np.ndarray, coverage: Coverage, depth: float
) -> dict[str, Any]:
    """Return the range of yaws, and for each of several, the range of pitches with their ranges of distances."""
    offsets = centre - np.array([camera.position for camera in (*cameras, *tour)])
    distances = np.linalg.norm(offsets, axis=1).clip(1e-9)
    yaws, pitches = angles_of(offsets)
    is_tour = np.arange(len(offsets)) >= len(cameras)
    # The tour counts for as much as a quarter of the cameras, which keeps it within the limits.
    shares = np.where(is_tour, len(cameras) / len(tour) / 3, 1)
    first, last = covered_arc(yaws)
    if last - first < math.tau:
        first -= _YAW_MARGIN
        last += _YAW_MARGIN
    factors = np.linspace(_NEAREST, _FARTHEST if coverage.has_surroundings else _WITHOUT_SURROUNDINGS, _STEPS)
    column_yaws = np.linspace(first, last, _COLUMNS)
    ends = np.array([_extent(pitches, shares * _closeness(np.cos(yaws - yaw))) for yaw in column_yaws])
    ends = (ends + _PITCH_MARGINS).clip(-MAX_PITCH, MAX_PITCH)
    directions = direction_at(
        column_yaws[:, None], np.linspace(ends[:, 0], ends[:, 1], _ROWS, axis=1)
    ).reshape(-1, 3)
    reaches = [_extent(distances, shares * _closeness(offsets @ each / distances))[1] for each in directions]
    steps = np.outer(reaches, factors)
    eyes = (centre - steps[..., None] * directions[:, None]).reshape(-1, 3)
    is_clear = (_clearances(eyes, coverage.surfaces) > _CLEARANCE * depth) & ~coverage.is_hidden(eyes)
    ranges = np.array([_first_run(*each) for each in zip(steps, is_clear.reshape(steps.shape), strict=True)])
    columns = [
        {"pitches": rounded(own_ends), "distances": rounded(own_ranges)}
        for own_ends, own_ranges in zip(ends, ranges.reshape(_COLUMNS, _ROWS, 2), strict=True)
    ]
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
    low, high = _extent(pitches, np.ones(len(pitches)))
    looks = np.clip([low - _LOOK_MARGIN, high + _LOOK_MARGIN], -MAX_PITCH, MAX_PITCH)
    return {"balls": rounded(np.concatenate(balls)), "pitches": rounded(looks)}


def _closeness(cosines: np.ndarray) -> np.ndarray:
    """Return weights for cameras that are at angles with these cosines from a direction."""
    return np.exp((cosines - cosines.max()) / _NEIGHBOURHOOD**2)


def _extent(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the least and the greatest of weighted values, but for outliers."""
    order = values.argsort()
    shares = (weights[order].cumsum() - weights[order] / 2) / weights.sum()
    return np.interp([_OUTLIERS, 1 - _OUTLIERS], shares, values[order])


def _clearances(points: np.ndarray, surfaces: np.ndarray) -> np.ndarray:
    """Return the distance from each of [N, 3] points to the [M, 3] points on surfaces."""
    if len(surfaces) <= _FLOATERS:
        return np.full(len(points), np.inf)
    parts = torch.from_numpy(points).float().split(256)
    nearest = [
        torch.cdist(part, torch.from_numpy(surfaces).float()).topk(_FLOATERS + 1, largest=False)
        for part in parts
    ]
    return torch.cat([each.values[:, -1] for each in nearest]).numpy()


def _first_run(steps: np.ndarray, is_clear: np.ndarray) -> np.ndarray:
    """Return the ends of the first run of clear steps, since a later one is behind something. A tiny gap is no run."""
    runs = np.flatnonzero(np.diff(is_clear, prepend=False, append=False)).reshape(-1, 2)
    first, end = next(
        (run for run in runs if run[1] - run[0] >= _MIN_RUN), (len(steps) - _MIN_RUN, len(steps))
    )
    return steps[[first, end - 1]]
