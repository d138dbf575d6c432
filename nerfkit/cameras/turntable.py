"""A camera path round a box, which stays among the cameras of the capture."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import look_at

_WIDEST_GAP = math.radians(70)  # between the cameras' bearings, that the path may cross
_BEARING_BLUR, _ELEVATION_BLUR = math.radians(35), math.radians(20)
_STEEPEST, _BOB = math.radians(65), 0.3  # the second is in standard deviations of the cameras' elevations
_FRAMED_FROM, _UNSEEN_SHARE, _LEAST_VIEWS = 48, 0.06, 2
_FILL = 0.94  # of the frame, by the subject at its widest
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


def turntable(
    cameras: Sequence[Camera], box: Box, frames: int, points: np.ndarray | None = None
) -> list[Camera]:
    """Return a loop of square frames: a circle, or a swing to and fro if only part of one was captured.

    It keeps the [N, 3] `points` of the subject in frame, or without them the whole box.
    """
    points = box.corners if points is None else points
    first, last = covered_arc(bearings := bearings_of(cameras, box))
    # The path is framed from cameras of its own, so that it is the same for any count of frames.
    phases = np.concatenate(
        [np.linspace(0, math.tau, count, endpoint=False) for count in (_FRAMED_FROM, frames)]
    )
    if last - first >= math.tau:
        return _framing(cameras, box, points, phases, 0 * phases)[_FRAMED_FROM:]
    unwrapped = first + (bearings - first + 1e-9) % math.tau
    first, last = np.quantile(unwrapped[unwrapped <= last + 1e-6], [0.05, 0.95])
    angles = np.linspace(first, last, _FRAMED_FROM)
    # The swing ends where the background runs out, but keeps at least the middle third of the arc.
    shares = np.array(
        [_seen_share(each, cameras, box) for each in _framing(cameras, box, points, angles, 0 * angles)]
    )
    poor = np.flatnonzero(shares < shares.max() - _UNSEEN_SHARE)
    third = _FRAMED_FROM // 3
    first = angles[max([0, *poor[poor < third] + 1])]
    last = angles[min([len(angles) - 1, *poor[poor > 2 * third] - 1])]
    return _framing(
        cameras, box, points, (first + last) / 2 + (last - first) / 2 * np.sin(phases), np.cos(phases)
    )[_FRAMED_FROM:]


def _framing(
    cameras: Sequence[Camera], box: Box, points: np.ndarray, angles: np.ndarray, bobs: np.ndarray
) -> list[Camera]:
    """Return cameras at these bearings that just show the points. `bobs`, from -1 to 1, lower and raise them."""
    offsets = box.to_local(np.array([camera.position for camera in cameras]))
    distances = np.linalg.norm(offsets, axis=1).clip(1e-12)
    elevations = np.arcsin((offsets[:, 1] / distances).clip(-1, 1))
    # A full sphere of cameras has a median elevation of 0, and things look better from a little above.
    usual = max(np.median(elevations), min(0.25, np.quantile(elevations, 0.85)))
    # Each frame takes its height and distance from the cameras on its side, and less from close-ups and top views.
    apart = (np.cos(angles[:, None] - bearings_of(cameras, box)) - 1) / _BEARING_BLUR**2
    weights = np.exp(apart - ((elevations - usual) / _ELEVATION_BLUR) ** 2 / 2) * distances**2
    weights /= weights.sum(axis=1, keepdims=True)
    rises = (weights @ elevations + _BOB * elevations.std() * bobs).clip(-_STEEPEST, _STEEPEST)
    radii = np.maximum(weights @ distances, 1.5 * np.linalg.norm(points - box.centre, axis=1).max())
    directions = np.column_stack(
        [np.sin(angles) * np.cos(rises), np.sin(rises), np.cos(angles) * np.cos(rises)]
    )
    positions, up = box.to_world(directions * radii[:, None]), box.rotation[:, 1]

    def slopes(pose: np.ndarray) -> np.ndarray:
        """Return the points' [N, 2] places, rightward and upward, at a focal length of 1."""
        right, down, _ = Camera(pose, 1, 1, 0, 0, 1, 1).project(torch.tensor(points, dtype=torch.float64))
        return np.column_stack([right.numpy(), -down.numpy()])

    # Perspective makes the near side larger, so the aim is moved up or down to the middle of what is seen.
    some = slice(_FRAMED_FROM)
    heights = [slopes(look_at(position, box.centre, up))[:, 1] for position in positions[some]]
    lift = np.mean([(each.min() + each.max()) / 2 for each in heights] * radii[some] / np.cos(rises[some]))
    poses = [look_at(position, box.centre + lift * up, up) for position in positions]
    # The focal length follows the distance, so that the subject keeps its size.
    side, zooms = min(cameras[0].width, cameras[0].height), radii / radii[some].mean()
    reach = max(np.abs(slopes(pose)).max() * zoom for pose, zoom in zip(poses[some], zooms, strict=False))
    focals = zooms * min(_FILL * side / 2 / reach, _MOST_ZOOM * cameras[0].fy)
    return [
        Camera(pose, f, f, side / 2, side / 2, side, side)
        for pose, f in zip(poses, focals.tolist(), strict=True)
    ]


def _seen_share(view: Camera, cameras: Sequence[Camera], box: Box) -> float:
    """Return the share of the space in a view, from the box on, which some cameras had in frame."""
    across = torch.linspace(0, 1, 8, dtype=torch.float64)
    depths = float(np.linalg.norm(box.centre - view.position)) * across.new_tensor([1, 1.5, 3])
    places = view.unproject(
        *torch.cartesian_prod(across * view.width, across * view.height, depths).T
    ).numpy()
    counts = np.sum([camera.sees(places) for camera in cameras], axis=0)
    return float(np.mean(counts >= _LEAST_VIEWS))
