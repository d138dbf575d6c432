"""Where a scene is, from its cameras, its points and what its files state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rig import depth_range, subject
from nerfkit.data.scene import Scene, spread, subsample

_MOST_VIEWS, _MOST_POINTS, _LEAST_SEEN = 100, 20_000, 10
_NEAR_MARGIN, _FAR_MARGIN = 0.75, 1.25


class Subject(NamedTuple):
    centre: np.ndarray = np.zeros(3)  # what the capture is about
    distance: float = 1.0  # of the cameras from it, usually
    points: np.ndarray | None = None  # [N, 3] on surfaces


def scene_depths(scene: Scene) -> tuple[float, float] | None:
    """Return the near and far bounds, or None if neither the files, the points nor the cameras give them."""
    if scene.depths:
        return _NEAR_MARGIN * scene.depths[0], scene.depths[1]
    cameras = scene.cameras("train")
    around, seen = depth_range(cameras), _point_depths(cameras, scene.points)
    if seen is None:
        return around
    near, far = _range_of(seen)
    has_fisheye = any(camera.lens.fisheye for camera in cameras)
    if has_fisheye and (middle := _point_depths(_without_periphery(cameras), scene.points)):
        near = min(near, _range_of(middle)[0])
    if around and not scene.is_capture:  # plain surfaces give no points, and a rendered object has many
        if around[0] < near / _NEAR_MARGIN and far / _FAR_MARGIN < around[1]:
            return around
        near, far = min(near, around[0]), max(far, around[1])
    return float(f"{near:.2g}"), float(f"{far:.2g}")


def scene_subject(scene: Scene, near: float, far: float) -> Subject:
    cameras = scene.cameras("train")
    positions = np.array([camera.position for camera in cameras])
    seen = _point_depths(_without_periphery(cameras), scene.points)
    depth = float(np.median(np.concatenate(seen))) if seen else 2 / (1 / max(near, far / 100) + 1 / far)
    found = subject(cameras)
    if found is not None and (not seen or 0.5 < np.median(found[1]) / depth < 2):
        centre = found[0]
    else:
        centre = (positions + depth * np.array([camera.forward for camera in cameras])).mean(axis=0)
    # Cameras that look outward stand at the centre, and what they see sets the scale.
    least = depth / 2 if seen or not found else 0
    points = None if scene.points is None else scene.points[spread(len(scene.points), _MOST_POINTS)]
    return Subject(centre, max(float(np.median(np.linalg.norm(positions - centre, axis=1))), least), points)


def _range_of(seen: list[np.ndarray]) -> tuple[float, float]:
    """Return near and far, from the depths of each view's points."""
    # Each view's nearest points, but not those of the one view in twenty that has a stray point in its face.
    near = _NEAR_MARGIN * float(np.quantile([np.quantile(depths, 0.01) for depths in seen], 0.05))
    far = _FAR_MARGIN * float(np.quantile([np.quantile(depths, 0.99) for depths in seen], 0.95))
    return near, far


def _without_periphery(cameras: Sequence[Camera]) -> list[Camera]:
    """Keep only the middle of a fisheye's view. The points in the rest would outnumber the subject's."""
    return [camera.pinhole() if camera.lens.fisheye else camera for camera in cameras]


def _point_depths(cameras: Sequence[Camera], points: np.ndarray | None) -> list[np.ndarray] | None:
    """Return, for each of some of the cameras, the depths of the points in its view."""
    if points is None:
        return None
    some = torch.tensor(points[spread(len(points), _MOST_POINTS)], dtype=torch.float64)
    seen = []
    for camera in subsample(cameras, _MOST_VIEWS):
        projection = camera.project(some)
        if (inside := camera.in_frame(projection)).sum() >= _LEAST_SEEN:
            seen.append(projection.depths[inside].numpy())
    return seen or None
