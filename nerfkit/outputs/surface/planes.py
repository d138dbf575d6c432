"""Finding the floors, tables and walls around a subject."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from nerfkit.outputs.surface.depth_maps import VISIBLE_VOXELS, DepthMap

STEEP = 0.5  # the most that a steep surface's normal points up or down
_PLANES, _TRIALS, _SAMPLES = 4, 300, 4000  # RANSAC's counts
_PLANE_VOXELS, _PLANE_COSINE = 1.5, 0.85  # its inlier thresholds
_MIN_PLANE = 0.04  # as a share of the vertices
_OUTER = 0.25  # the share of a plane that must be away from mid-frame, for it to be background
_BEHIND_VOXELS = 16  # how far behind a plane open space is looked for
_SEVERAL = 0.12  # as a share of the views


class Plane(NamedTuple):
    normal: np.ndarray  # [3], towards the side that is seen
    offset: float

    @classmethod
    def through(cls, points: np.ndarray, towards: np.ndarray) -> "Plane":
        """Fit a plane to [N, 3] points by least squares, with its normal on the side of `towards`."""
        normal = np.linalg.eigh(np.cov(points.T))[1][:, 0]
        normal *= np.copysign(1, normal @ towards)
        return cls(normal, points.mean(axis=0) @ normal)

    def heights(self, points: np.ndarray) -> np.ndarray:
        return points @ self.normal - self.offset


def background_planes(
    points: np.ndarray,
    normals: np.ndarray,
    is_outer: np.ndarray,
    views: Sequence[DepthMap],
    up: np.ndarray,
    voxel: float,
) -> tuple[list[Plane], np.ndarray]:
    """Return the large planes that are not the subject's, and which of [N, 3] points lie on one.

    A flat face of the subject has few points that are `is_outer`, or else is steep with open space behind it.
    """
    planes = []
    on_any = np.zeros(len(points), bool)
    for plane, inliers in _large_planes(points, normals, voxel):
        is_steep = abs(plane.normal @ up) < STEEP
        if is_outer[inliers].mean() <= _OUTER or (
            is_steep and _is_open_behind(points[inliers], plane, views, voxel)
        ):
            continue
        planes.append(plane)
        on_any |= inliers
    return planes, on_any


def _large_planes(points: np.ndarray, normals: np.ndarray, voxel: float) -> list[tuple[Plane, np.ndarray]]:
    """Find planes with RANSAC. Returns each with the [N] mask of the points that lie on it."""
    rng = np.random.default_rng(0)
    planes: list[tuple[Plane, np.ndarray]] = []
    free = np.ones(len(points), bool)

    def fits(plane: Plane, which: np.ndarray | slice) -> np.ndarray:
        is_near = np.abs(plane.heights(points[which])) < _PLANE_VOXELS * voxel
        return is_near & (normals[which] @ plane.normal > _PLANE_COSINE)

    while len(planes) < _PLANES and free.mean() > _MIN_PLANE:
        sample = rng.choice(np.flatnonzero(free), _SAMPLES)
        guesses = (Plane(normals[each], points[each] @ normals[each]) for each in sample[:_TRIALS])
        plane = max(guesses, key=lambda guess: fits(guess, sample).sum())
        for _ in range(3):
            if len(on := points[free & fits(plane, slice(None))]) >= 3:
                plane = Plane.through(on, plane.normal)
        inliers = free & fits(plane, slice(None))
        if inliers.mean() < _MIN_PLANE:
            break
        free &= ~inliers
        planes.append((plane, inliers))
    return planes


def _is_open_behind(points: np.ndarray, plane: Plane, views: Sequence[DepthMap], voxel: float) -> bool:
    """Return whether several views see through most of the space behind [N, 3] points of a plane."""
    behind = torch.from_numpy(points - _BEHIND_VOXELS * voxel * plane.normal).float()
    seeing = torch.stack([view.look_up(behind, voxel)[1] > VISIBLE_VOXELS for view in views])
    return bool((seeing.float().mean(dim=0) > _SEVERAL).float().mean() > 0.5)
