"""A camera path round a box, which stays among the cameras of the capture."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import look_at

_MAX_GAP = math.radians(70)  # in azimuth between cameras, that the path may cross
_AZIMUTH_SIGMA, _ELEVATION_SIGMA = math.radians(35), math.radians(20)  # for averaging over nearby cameras
_MAX_ELEVATION = math.radians(65)
_BOB = 0.3  # a swing's rise and fall, in standard deviations of the cameras' elevations
_PROBES = 48  # cameras from which the framing is chosen
_COVERAGE_DROP = 0.06  # below the best view's coverage, at which a swing turns back
_FILL = 0.94  # the fraction of the frame that the subject spans at its widest
_MAX_ZOOM = 1.4  # times the capture's focal length, beyond which the image only gets softer


def azimuths_of(cameras: Sequence[Camera], box: Box) -> np.ndarray:
    """Return each camera's azimuth: its angle round the box's y axis from its z axis, in radians."""
    x, _, z = box.to_local(np.array([camera.position for camera in cameras])).T
    return np.arctan2(x, z)


def covered_arc(azimuths: np.ndarray) -> tuple[float, float]:
    """Return the first and last azimuths of the arc that has most cameras and no wide gap. It may be a whole turn."""
    ordered = np.sort(azimuths)
    gaps = np.diff(ordered, append=ordered[0] + math.tau)
    if gaps.max() < _MAX_GAP:
        return 0.0, math.tau
    start = ordered[(gaps.argmax() + 1) % len(ordered)]
    ordered = start + np.sort((azimuths - start) % math.tau)
    arc = max(np.split(ordered, 1 + np.flatnonzero(np.diff(ordered) >= _MAX_GAP)), key=len)
    return float(arc[0]), float(arc[-1])


def turntable(
    cameras: Sequence[Camera], box: Box, frames: int, points: np.ndarray | None = None
) -> list[Camera]:
    """Return a loop of square frames: a circle, or a swing to and fro if only part of one was captured.

    It keeps the [N, 3] `points` of the subject in frame, or without them the whole box.
    """
    points = box.corners if points is None else points
    first, last = covered_arc(azimuths := azimuths_of(cameras, box))
    # Probe cameras go before the frames and decide the framing, so that it is the same for any number of frames.
    phases = np.concatenate([np.linspace(0, math.tau, count, endpoint=False) for count in (_PROBES, frames)])
    if last - first >= math.tau:
        return _framing(cameras, box, points, phases, 0 * phases)[_PROBES:]
    unwrapped = first + (azimuths - first + 1e-9) % math.tau
    first, last = np.quantile(unwrapped[unwrapped <= last + 1e-6], [0.05, 0.95])
    angles = np.linspace(first, last, _PROBES)
    # The swing ends where the photos stop covering the background, but keeps at least the middle third of the arc.
    probes = _framing(cameras, box, points, angles, 0 * angles)
    coverage = np.array([_coverage(probe, cameras, box) for probe in probes])
    poor = np.flatnonzero(coverage < coverage.max() - _COVERAGE_DROP)
    third = _PROBES // 3
    first = angles[max([0, *poor[poor < third] + 1])]
    last = angles[min([len(angles) - 1, *poor[poor > 2 * third] - 1])]
    swing = (first + last) / 2 + (last - first) / 2 * np.sin(phases)
    return _framing(cameras, box, points, swing, np.cos(phases))[_PROBES:]


def _framing(
    cameras: Sequence[Camera], box: Box, points: np.ndarray, angles: np.ndarray, bobs: np.ndarray
) -> list[Camera]:
    """Return cameras at these azimuths that just show the points. `bobs`, from -1 to 1, lower and raise them."""
    offsets = box.to_local(np.array([camera.position for camera in cameras]))
    distances = np.linalg.norm(offsets, axis=1).clip(1e-12)
    elevations = np.arcsin((offsets[:, 1] / distances).clip(-1, 1))
    # A full sphere of cameras has a median elevation of 0, and things look better from a little above.
    typical = max(np.median(elevations), min(0.25, np.quantile(elevations, 0.85)))
    # Each frame takes its height and distance from the cameras on its side, and less from close-ups and top views.
    closeness = (np.cos(angles[:, None] - azimuths_of(cameras, box)) - 1) / _AZIMUTH_SIGMA**2
    weights = np.exp(closeness - ((elevations - typical) / _ELEVATION_SIGMA) ** 2 / 2) * distances**2
    weights /= weights.sum(axis=1, keepdims=True)
    pitches = (weights @ elevations + _BOB * elevations.std() * bobs).clip(-_MAX_ELEVATION, _MAX_ELEVATION)
    radii = np.maximum(weights @ distances, 1.5 * np.linalg.norm(points - box.centre, axis=1).max())
    directions = [np.sin(angles) * np.cos(pitches), np.sin(pitches), np.cos(angles) * np.cos(pitches)]
    positions = box.to_world(np.column_stack(directions) * radii[:, None])
    up = box.rotation[:, 1]

    def projected(pose: np.ndarray) -> np.ndarray:
        """Return the points' [N, 2] image coordinates, rightward and upward, at a focal length of 1."""
        right, down, _ = Camera(pose, 1, 1, 0, 0, 1, 1).project(torch.tensor(points, dtype=torch.float64))
        return np.column_stack([right.numpy(), -down.numpy()])

    # Perspective makes the near side larger, so the aim is moved up or down to the middle of what is seen.
    heights = [projected(look_at(position, box.centre, up))[:, 1] for position in positions[:_PROBES]]
    middles = [(each.min() + each.max()) / 2 for each in heights]
    lift = np.mean(middles * radii[:_PROBES] / np.cos(pitches[:_PROBES]))
    poses = [look_at(position, box.centre + lift * up, up) for position in positions]
    # The focal length follows the distance, so that the subject keeps its size.
    zooms = radii / radii[:_PROBES].mean()
    reach = max(np.abs(projected(poses[index])).max() * zooms[index] for index in range(_PROBES))
    side = min(cameras[0].width, cameras[0].height)
    focals = (zooms * min(_FILL * side / 2 / reach, _MAX_ZOOM * cameras[0].fy)).tolist()
    return [Camera(pose, f, f, side / 2, side / 2, side, side) for pose, f in zip(poses, focals, strict=True)]


def _coverage(view: Camera, cameras: Sequence[Camera], box: Box) -> float:
    """Return the fraction of a view's frustum, from the box outward, that at least two cameras had in frame."""
    across = torch.linspace(0, 1, 8, dtype=torch.float64)
    depths = float(np.linalg.norm(box.centre - view.position)) * across.new_tensor([1, 1.5, 3])
    points = view.unproject(*torch.cartesian_prod(across * view.width, across * view.height, depths).T)
    counts = np.sum([camera.sees(points.numpy()) for camera in cameras], axis=0)
    return float(np.mean(counts >= 2))
