"""A model's visible surface, from its depth in the training views.

The depths are fused into a truncated signed distance field (TSDF). What no view sees has no distance, so there are
no inner shells, and a floater that only some views see is outweighed by the rest.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import camera_rays
from nerfkit.cameras.rig import subject
from nerfkit.errors import RunError
from nerfkit.rendering.images import Renderer

log = logging.getLogger(__name__)

# In voxels: the distance's limit; how far behind a surface a view still counts; and how much every surface is
# thickened, so that a sheet with no thickness has an inside.
_TRUNCATION, _BEHIND, _THICKENING = 3.0, 2.5, 0.35
_FREE_WEIGHT = 0.1  # of a view that sees well past a voxel. A rope is missed by more pixels than hit it.
_LEAST_VIEWS, _LEAST_PART = 2, 0.002  # the second is a share of the faces, for a connected component
_POINTS_A_VIEW, _OUTLIERS, _VOXELS_AT_ONCE = 20_000, 2e-4, 1 << 20


class Mesh(NamedTuple):
    vertices: np.ndarray  # [vertices, 3]
    faces: np.ndarray  # [faces, 3] anticlockwise from outside
    colours: np.ndarray  # [vertices, 3] uint8


class _View(NamedTuple):
    camera: Camera
    colours: Tensor  # [pixels, 3] uint8
    depths: Tensor  # [pixels]

    def points(self) -> Tensor:
        hit = self.depths.nonzero()[:, 0]
        return camera_rays(self.camera, hit).at(self.depths[hit, None])[:, 0]

    def look_up(self, points: Tensor, side: float) -> tuple[Tensor, Tensor]:
        """Return each point's pixel, and its signed distance in voxels: NaN out of view, inf with no surface."""
        camera, matrix = self.camera, torch.from_numpy(self.camera.projection()).float()
        x, y, depth = torch.addmm(matrix[:, 3:], matrix[:, :3], points.T)
        x, y = x / depth, y / depth
        inside = (depth > 0) & (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
        pixels = torch.where(inside, y.long() * camera.width + x.long(), 0)
        seen = self.depths[pixels]
        return pixels, torch.where(inside, torch.where(seen > 0, seen - depth, torch.inf), torch.nan) / side


def visible_surface(
    renderer: Renderer, cameras: Sequence[Camera], resolution: int, bounds: np.ndarray | None
) -> Mesh:
    """Fuse pinhole views into a mesh, with `resolution` voxels on the longest side of `bounds` [2, 3]."""
    from skimage.measure import marching_cubes

    views = []
    for camera in tqdm(cameras, "Rendering depth", leave=False, unit="view", disable=None):
        rgba, depths = renderer.part(camera, range(camera.pixels), depth=True, cut_out=True)
        views.append(_View(camera, torch.from_numpy(rgba[:, :3]), torch.from_numpy(depths)))
    bounds = _found_bounds(views) if bounds is None else bounds
    side = float(np.ptp(bounds, axis=0).max()) / resolution
    low, shape = torch.from_numpy(bounds[0]).float(), (np.ptp(bounds, axis=0) / side + 2).astype(int).tolist()

    near = _near_a_surface(views, low, side, shape)
    distances, known = torch.ones(shape), torch.zeros(shape, dtype=torch.bool)
    for voxels in near.nonzero().split(_VOXELS_AT_ONCE):
        places = voxels.unbind(dim=1)
        distances[places], known[places] = _fused(views, low + voxels * side, side)
    if not (distances[known] < 0).any():
        raise RunError("the views agree on no surface within the bounds. Train for longer, or widen --bounds")
    vertices, faces = marching_cubes(distances.numpy(), 0.0, mask=near.numpy(), allow_degenerate=False)[:2]

    # A vertex lies on an edge between two voxels, and means nothing unless both were seen.
    first, second = (known.numpy()[tuple(end(vertices).astype(int).T)] for end in (np.floor, np.ceil))
    points = low + torch.from_numpy(vertices.copy()) * side
    colours, is_shown = _coloured(views, points, side)
    faces = _without_specks(faces[(first & second & is_shown)[faces].all(axis=1)], len(vertices))
    used, faces = np.unique(faces, return_inverse=True)
    return Mesh(points.numpy()[used].astype(float), faces.reshape(-1, 3), colours[used])


def _found_bounds(views: Sequence[_View]) -> np.ndarray:
    """Return a box round the surfaces no farther from the subject than the cameras. The rest is background."""
    each = (view.points() for view in views)
    points = torch.cat([found[:: 1 + len(found) // _POINTS_A_VIEW] for found in each]).double().numpy()
    if not len(points):
        raise RunError("the model shows no surface in any training view. Train for longer")
    cameras = [view.camera for view in views]
    middle, found = np.median(points, axis=0), subject(cameras)
    reach = float(np.median([np.linalg.norm(camera.position - middle) for camera in cameras]))
    centre = found[0] if found is not None and np.linalg.norm(found[0] - middle) < reach / 2 else middle
    distances = np.linalg.norm(points - centre, axis=1)
    within = distances < max(reach, np.quantile(distances, 0.5))
    low, high = np.quantile(points[within], [_OUTLIERS, 1 - _OUTLIERS], axis=0)
    if within.mean() < 0.99:
        text = "%.0f%% of what the views show is far background, and is left out. See --bounds."
        log.info(text, 100 - 100 * within.mean())
    return np.array([low, high]) + 0.05 * (high - low).max() * np.array([[-1], [1]])


def _near_a_surface(views: Sequence[_View], low: Tensor, side: float, shape: list[int]) -> Tensor:
    near = torch.zeros(shape, dtype=torch.bool)
    for view in views:
        voxels = ((view.points() - low) / side).round().long()
        near[voxels[((voxels >= 0) & (voxels < torch.tensor(shape))).all(dim=1)].unbind(dim=1)] = True
    for axis in [0, 1, 2] * 2:  # dilates by two voxels
        before, length = near.clone(), shape[axis] - 1
        for start in (0, 1):
            near.narrow(axis, start, length).bitwise_or_(before.narrow(axis, 1 - start, length))
    return near


def _fused(views: Sequence[_View], points: Tensor, side: float) -> tuple[Tensor, Tensor]:
    """Return the TSDF at each point, in voxels and positive outside, and whether enough views have seen it."""
    total, weights, count = torch.zeros(3, len(points))
    for view in views:
        _, sdf = view.look_up(points, side)
        weight = torch.where(sdf > _TRUNCATION, _FREE_WEIGHT, 1.0) * (sdf > -_BEHIND)
        total += weight * (sdf.nan_to_num().clamp(max=_TRUNCATION) - _THICKENING)
        weights += weight
        count += weight > 0
    return torch.where(weights > 0, total / weights, -1), count >= min(_LEAST_VIEWS, len(views))


def _coloured(views: Sequence[_View], points: Tensor, side: float) -> tuple[np.ndarray, np.ndarray]:
    """Return [N, 3] uint8 colours, from the views whose surface passes near each point, and whether any does."""
    total, weights = torch.zeros(len(points), 3), torch.zeros(len(points))
    for view in views:
        pixels, sdf = view.look_up(points, side)
        weight = (1 - sdf.abs() / _TRUNCATION).nan_to_num().clamp(min=0) ** 2
        total += weight[:, None] * view.colours[pixels]
        weights += weight
    return (total / weights.clamp(min=1e-12)[:, None]).round().byte().numpy(), (weights > 0).numpy()


def _without_specks(faces: np.ndarray, vertices: int) -> np.ndarray:
    from trimesh.graph import connected_component_labels

    if not len(faces):
        raise RunError("no part of the surface is seen from two views. Raise --views, or train for longer")
    parts = connected_component_labels(np.vstack([faces[:, :2], faces[:, 1:]]), vertices)[faces[:, 0]]
    sizes = np.bincount(parts)
    return faces[sizes[parts] >= min(_LEAST_PART * len(faces), sizes.max())]
