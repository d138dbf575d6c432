"""Where the page lets its camera go: near the capture's cameras, and clear of the surfaces that they saw.

All is in the embedded file's coordinates. scripts/orbit.js and scripts/walk.js apply the limits.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.ring import covered_arc
from nerfkit.data.scene import subsample
from nerfkit.outputs.scene_page.coverage import Coverage
from nerfkit.outputs.scene_page.views import MAX_PITCH, PageView, angles_of, direction_at, rounded

_FLOATERS = 4  # surface points that may be nearer than a clearance
_OUTLIERS = 0.08  # the share of the cameras that may lie beyond a limit

_COLUMNS, _ROWS, _STEPS = 37, 5, 24  # yaws, pitches and distances at which an orbit is tried
_MIN_RUN = 3  # of those distances
_NEIGHBOURHOOD = math.radians(15)  # within about which the cameras set a direction's limits
_YAW_MARGIN = math.radians(5)  # by which an orbit may pass the cameras
_PITCH_MARGINS = math.radians(-8), math.radians(1)  # above and below them. Haze gathers near the ground.
_NEAREST, _FARTHEST = 0.35, 1.08  # times the cameras' greatest distance
_WITHOUT_SURROUNDINGS = 1.6  # in place of _FARTHEST, where there is nothing to back into

_BALL_SHARE = 0.75  # a ball's radius, as a share of the distance to the nearest surface
_WALK_CAMERAS = 200
_SPREADS = 2  # times that new balls are put on the edges of the last
_LOOK_MARGIN = math.radians(12)

# These are shares of the scene's typical depth.
_CLEARANCE = 0.1  # between a surface and an orbit, or a link
_PAN = 0.2
_MIN_RADIUS, _MAX_RADIUS = 0.1, 0.25  # of a ball
_MAX_LINK = 1.5  # between two cameras


class OrbitLimits(NamedTuple):
    centre: np.ndarray
    pan_radius: float
    yaws: np.ndarray  # [_COLUMNS] evenly spaced
    pitches: np.ndarray  # [_COLUMNS, _ROWS] evenly spaced, for each yaw
    distances: np.ndarray  # [_COLUMNS, _ROWS, 2] the nearest and the farthest

    def farthest(self, view: PageView) -> float:
        column = np.cos(self.yaws - view.yaw).argmax()
        return float(np.interp(view.pitch, self.pitches[column], self.distances[column, :, 1]))

    def data(self) -> dict[str, Any]:
        columns = [
            {"pitches": rounded(pitches[[0, -1]]), "distances": rounded(distances)}
            for pitches, distances in zip(self.pitches, self.distances, strict=True)
        ]
        yaws = self.yaws[[0, -1]].tolist()
        return {
            "centre": rounded(self.centre),
            "panRadius": self.pan_radius,
            "yaws": yaws,
            "columns": columns,
        }


def orbit_limits(
    cameras: Sequence[Camera], tour: Sequence[Camera], centre: np.ndarray, coverage: Coverage, depth: float
) -> OrbitLimits:
    """Return the range of yaws, and for each of several, the range of pitches with their ranges of distances."""
    offsets = centre - np.array([camera.position for camera in (*cameras, *tour)])
    distances = np.linalg.norm(offsets, axis=1).clip(1e-9)
    yaws, pitches = angles_of(offsets)
    # The tour has a quarter of the weight, which keeps it within the limits.
    weights = np.repeat([3 / len(cameras), 1 / len(tour)], [len(cameras), len(tour)])
    first, last = covered_arc(yaws)
    margin = _YAW_MARGIN if last - first < math.tau else 0
    columns = np.linspace(first - margin, last + margin, _COLUMNS)
    ends = np.array([_extent(pitches, weights * _closeness(np.cos(yaws - yaw))) for yaw in columns])
    lowest, highest = (ends + _PITCH_MARGINS).clip(-MAX_PITCH, MAX_PITCH).T
    rows = np.linspace(lowest, highest, _ROWS, axis=1)

    directions = direction_at(columns[:, None], rows).reshape(-1, 3)
    reaches = [_extent(distances, weights * _closeness(offsets @ each / distances))[1] for each in directions]
    farthest = _FARTHEST if coverage.has_surroundings else _WITHOUT_SURROUNDINGS
    steps = np.outer(reaches, np.linspace(_NEAREST, farthest, _STEPS))
    eyes = (centre - steps[..., None] * directions[:, None]).reshape(-1, 3)
    is_clear = (_clearances(eyes, coverage.surfaces) > _CLEARANCE * depth) & ~coverage.is_hidden(eyes)
    ranges = np.array([_first_run(*each) for each in zip(steps, is_clear.reshape(steps.shape), strict=True)])
    return OrbitLimits(centre, _PAN * depth, columns, rows, ranges.reshape(_COLUMNS, _ROWS, 2))


def walk_limits(cameras: Sequence[Camera], tour: Sequence[Camera], coverage: Coverage) -> dict[str, Any]:
    """Return the range of pitches, and overlapping balls of empty space.

    The balls lie along the tour, on the clear lines from a camera to its neighbours, and in the empty space nearby.
    """
    depth = coverage.depth
    spacing = _MIN_RADIUS * depth

    def radii_at(centres: np.ndarray) -> np.ndarray:
        return (_BALL_SHARE * _clearances(centres, coverage.surfaces)).clip(spacing, _MAX_RADIUS * depth)

    cameras = subsample(cameras, _WALK_CAMERAS)
    positions = np.array([camera.position for camera in cameras])
    _, pitches = angles_of(np.array([camera.forward for camera in cameras]))
    centres = [positions, _evenly_along(np.array([camera.position for camera in tour]), spacing)]
    edge = positions
    for _ in range(_SPREADS):
        steps = radii_at(edge)[:, None, None] * direction_at(np.linspace(0, math.tau, 8, endpoint=False), 0)
        edge = _thinned((edge[:, None] + steps).reshape(-1, 3), 2 * spacing)
        edge = edge[coverage.is_empty(edge) & (radii_at(edge) > spacing)]
        centres.append(edge)
    gaps = np.linalg.norm(positions[:, None] - positions, axis=2)
    for index, nearest in enumerate(gaps.argsort(axis=1)[:, 1:3]):
        for other in {*nearest, min(index + 1, len(positions) - 1)}:
            if 2 * spacing < gaps[index, other] < _MAX_LINK * depth:
                line = _evenly_along(positions[[index, other]], spacing)
                if _clearances(line, coverage.surfaces).min() > _CLEARANCE * depth:
                    centres.append(line)
    distinct = _thinned(np.concatenate(centres), spacing / 4)
    looks = _extent(pitches, np.ones(len(pitches))) + _LOOK_MARGIN * np.array([-1, 1])
    return {
        "balls": rounded(np.column_stack([distinct, radii_at(distinct)])),
        "pitches": rounded(looks.clip(-MAX_PITCH, MAX_PITCH)),
    }


def _thinned(points: np.ndarray, cell: float) -> np.ndarray:
    """Keep one of the [N, 3] points in each cell of a grid."""
    return points[np.unique(np.floor(points / cell), axis=0, return_index=True)[1]]


def _evenly_along(corners: np.ndarray, spacing: float) -> np.ndarray:
    """Return points at most `spacing` apart on the straight lines through [N, 3] corners."""
    along = np.append(0, np.linalg.norm(np.diff(corners, axis=0), axis=1).cumsum())
    even = np.linspace(0, along[-1], 2 + int(along[-1] / spacing))
    return np.column_stack([np.interp(even, along, axis) for axis in corners.T])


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
    targets = torch.from_numpy(surfaces).float()
    parts = torch.from_numpy(points).float().split(256)
    nearest = [torch.cdist(part, targets).topk(_FLOATERS + 1, largest=False).values for part in parts]
    return torch.cat(nearest)[:, -1].numpy()


def _first_run(steps: np.ndarray, is_clear: np.ndarray) -> np.ndarray:
    """Return the ends of the first run of clear steps, since a later one is behind something. A tiny gap is no run."""
    runs = np.flatnonzero(np.diff(is_clear, prepend=False, append=False)).reshape(-1, 2)
    runs = runs[runs[:, 1] - runs[:, 0] >= _MIN_RUN]
    first, end = runs[0] if len(runs) else (len(steps) - _MIN_RUN, len(steps))
    return steps[[first, end - 1]]
