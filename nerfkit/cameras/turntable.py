"""A camera path round a box, which stays among the cameras of the capture."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import look_at

_WIDEST_GAP = math.radians(70)  # between the cameras' bearings, that the path may cross
_BEARING_BLUR, _ELEVATION_BLUR = math.radians(35), math.radians(20)
_STEEPEST, _BOB = math.radians(65), 0.3  # the second is in standard deviations of the cameras' elevations
_MOST_ZOOM = 1.4  # over the capture's focal length, beyond which the picture is only softer


def bearings_of(cameras: Sequence[Camera], box: Box) -> np.ndarray:
    """Return each camera's angle round the box's y axis from its z axis, in radians."""
    x, _, z = box.to_local(np.array([camera.position for camera in cameras])).T
    return np.arctan2(x, z)


def covered_arc(bearings: np.ndarray) -> tuple[float, float]:
    """Return the first and last bearings of the arc that has most cameras and no wide gap. It may be a whole turn."""
    ordered = np.sort(bearings)
    gaps = np.diff(ordered, append=ordered[0] + math.tau)
    if gaps.max() < _WIDEST_GAP:
        return 0.0, math.tau
    start = ordered[(gaps.argmax() + 1) % len(ordered)]
    ordered = start + np.sort((bearings - start) % math.tau)
    arc = max(np.split(ordered, 1 + np.flatnonzero(np.diff(ordered) >= _WIDEST_GAP)), key=len)
    return float(arc[0]), float(arc[-1])


def turntable(cameras: Sequence[Camera], box: Box, frames: int) -> list[Camera]:
    """Return a loop that keeps the box in frame: a circle, or a swing to and fro if only part of one was captured."""
    offsets = box.to_local(np.array([camera.position for camera in cameras]))
    bearings, distances = bearings_of(cameras, box), np.linalg.norm(offsets, axis=1).clip(1e-12)
    elevations = np.arcsin(offsets[:, 1] / distances)
    # A full sphere of cameras has a median elevation of 0, and things look better from a little above.
    usual = max(np.median(elevations), min(0.25, np.quantile(elevations, 0.85)))
    (first, last), phases = covered_arc(bearings), np.linspace(0, math.tau, frames, endpoint=False)
    angles, bob = phases, np.zeros(frames)
    if last - first < math.tau:
        unwrapped = first + (bearings - first + 1e-9) % math.tau
        first, last = np.quantile(unwrapped[unwrapped <= last + 1e-6], [0.08, 0.92])
        angles = (first + last) / 2 + (last - first) / 2 * np.sin(phases)
        bob = _BOB * elevations.std() * np.cos(phases)

    # Each frame takes its height and distance from the cameras on its side, and less from close-ups and top views.
    apart = (np.cos(angles[:, None] - bearings) - 1) / _BEARING_BLUR**2
    weights = np.exp(apart - ((elevations - usual) / _ELEVATION_BLUR) ** 2 / 2) * distances**2
    weights /= weights.sum(axis=1, keepdims=True)
    rises, radii = (weights @ elevations + bob).clip(-_STEEPEST, _STEEPEST), weights @ distances
    radii = np.maximum(radii, 0.75 * np.linalg.norm(box.size))
    directions = np.column_stack(
        [np.sin(angles) * np.cos(rises), np.sin(rises), np.cos(angles) * np.cos(rises)]
    )
    positions = box.to_world(directions * radii[:, None])
    poses = [look_at(position, box.centre, box.rotation[:, 1]) for position in positions]

    # The focal length follows the distance, so that the subject keeps its size.
    lens, zooms = cameras[0].ideal(), radii / radii.mean()
    corners = np.array([(box.corners - pose[:, 3]) @ pose[:, :3] for pose in poses])
    reach = np.abs(corners[..., :2] / corners[..., 2:]) * (lens.fx / lens.cx, lens.fy / lens.cy)
    zooms *= min(_MOST_ZOOM, 1 / (reach.max(axis=(1, 2)) * zooms).max())
    return [replace(lens, pose=pose).zoomed(zoom) for pose, zoom in zip(poses, zooms, strict=True)]
