"""Segmenting a capture's subject from its surroundings: GrabCut on the fused mesh.

The prior is that the subject stays near the middle of the frame, and that large planes are background. Each label
has a colour model, and a cut is cheap along a concave crease.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch

from nerfkit.outputs.surface.depth_maps import VISIBLE_VOXELS, DepthMap
from nerfkit.outputs.surface.mesh import Mesh, unit_rows

_PRIOR_VIEWS = 0.12  # the share of extra views with centrality 0, which penalises vertices that few views see
_BEHIND = 1.25  # times a view's focus depth, beyond which centrality falls
_ROUNDS = 4
_COLOUR_BINS = 48
_FRAMING, _COLOUR, _PLANE, _SMOOTHNESS = 3.0, 0.5, 2.0, 10.0  # weights in the cut's energy
_PLANES, _TRIALS, _SAMPLES = 4, 300, 4000  # RANSAC's counts
_PLANE_VOXELS, _PLANE_COSINE = 1.5, 0.85  # its inlier thresholds
_MIN_PLANE = 0.04  # as a share of the vertices
_OUTER = 0.25  # the share of a plane that must be away from mid-frame, for it to be background
_BEHIND_VOXELS = 16  # how far behind a plane open space is looked for
_MIN_PART = 0.15  # of the best component's total unary term
_SIDE = 1.0  # the weight of a steep surface under the subject
_STEEP = 0.5  # the most that its normal points up or down
_OVERHANG_VOXELS = 3.0  # how far it may stand out
_TOUCH_VOXELS = 4.0  # the widest gap in the mesh between the subject and a part of it
_MAX_FLATNESS = 0.8  # the length of a limb's mean normal. That of a piece of wall is 1.
_WITHIN = 0.9  # the share of a support that is under the subject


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


def segment(
    mesh: Mesh, views: Sequence[DepthMap], voxel: float, up: np.ndarray
) -> tuple[np.ndarray, list[Plane]]:
    """Return the [V] mask of the subject's vertices, and the large planes around it."""
    normals = unit_rows(mesh.blurred(mesh.normals(), 2))
    centrality = _centrality(mesh, views, voxel)
    framing = (centrality / max(np.quantile(centrality, 0.98), 1e-6) - 0.6).clip(-0.5, 0.3)
    planes = []
    on_plane = np.zeros(len(normals), bool)
    for plane, inliers in _large_planes(mesh.vertices, normals, voxel):
        # A flat face of the subject is mid-frame, or else is a steep one with open space behind it.
        is_face = abs(plane.normal @ up) < _STEEP and _is_open_behind(
            mesh.vertices[inliers], plane, views, voxel
        )
        if (framing[inliers] < 0).mean() > _OUTER and not is_face:
            planes.append(plane)
            on_plane |= inliers
    prior = _FRAMING * framing - _PLANE * on_plane
    graph = CutGraph(mesh, normals)
    chosen = prior > 0
    for _ in range(_ROUNDS):
        if chosen.any() and not chosen.all():
            unary = prior + _COLOUR * colour_log_odds(mesh.colours, chosen)
            chosen = _best_parts(mesh, graph.cut(unary), unary)
    if chosen.any() and not chosen.all():
        is_side = _plinth_sides(mesh.vertices, normals, chosen, on_plane, up, voxel)
        unary = np.select([chosen, is_side], [_FRAMING, _SIDE], np.minimum(unary, -_SIDE))
        chosen = _best_parts(mesh, graph.cut(unary), unary)
        chosen |= _limbs_and_supports(mesh, normals, chosen, on_plane, up, voxel)
    return chosen, planes


def _plinth_sides(
    points: np.ndarray,
    normals: np.ndarray,
    chosen: np.ndarray,
    on_plane: np.ndarray,
    up: np.ndarray,
    voxel: float,
) -> np.ndarray:
    """Return the [V] steep vertices between the subject and the ground. The cut may take only a plinth's top."""
    is_under = _is_under(points, chosen, up, _OVERHANG_VOXELS * voxel)
    slopes = normals @ up
    heights = points @ up
    if not (is_ground := is_under & on_plane & (slopes > _PLANE_COSINE)).any():
        return is_ground
    return is_under & ~on_plane & (np.abs(slopes) < _STEEP) & (heights > np.median(heights[is_ground]))


def _limbs_and_supports(
    mesh: Mesh, normals: np.ndarray, chosen: np.ndarray, on_plane: np.ndarray, up: np.ndarray, voxel: float
) -> np.ndarray:
    """Return the [V] vertices of the subject that the cut leaves out because they are seldom mid-frame.

    Without the planes, the rest of the mesh falls into pieces. A limb, such as a head or a tail, is a rounded piece
    that touches only the subject. A support, such as a table's leg, is one that stands under it.
    """
    from scipy.spatial import KDTree

    rest = ~chosen & ~on_plane
    pieces = mesh.components(rest)
    sizes = np.bincount(pieces)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(pieces, values) / sizes

    points = mesh.vertices
    reach = _TOUCH_VOXELS * voxel
    touches = mean(KDTree(points[chosen]).query(points, distance_upper_bound=reach)[0] < reach) > 0
    stands = mean(mesh.adjacency() @ (on_plane & ~chosen)) > 0
    is_rounded = np.linalg.norm([mean(each) for each in normals.T], axis=0) < _MAX_FLATNESS
    heights = points @ up
    is_under = mean(_is_under(points, chosen, up, voxel)) > _WITHIN
    is_limb = touches & ~stands & is_rounded & (sizes < chosen.sum())
    is_support = is_under & is_rounded & (mean(heights < heights[chosen].min() - reach) > 0)
    return rest & (is_limb | is_support)[pieces]


def _is_under(points: np.ndarray, chosen: np.ndarray, up: np.ndarray, margin: float) -> np.ndarray:
    """Tell which of [N, 3] points are lower than the nearest `chosen` one in plan, and within `margin` of it."""
    from scipy.spatial import KDTree

    heights = points @ up
    plan = points - heights[:, None] * up
    nearest = KDTree(plan[chosen]).query(plan, distance_upper_bound=margin)[1]
    return heights < np.append(heights[chosen], -np.inf)[nearest]


def _centrality(mesh: Mesh, views: Sequence[DepthMap], voxel: float) -> np.ndarray:
    """Return each vertex's mean centrality in the views that see it: 1 mid-frame, and 0 at the edge.

    It is less in a view that has something well in front, since the background passes through mid-frame too.
    """
    points = torch.from_numpy(mesh.vertices).float()
    total, count = torch.zeros(2, len(points))
    for view in views:
        is_seen = view.look_up(points, voxel)[1].abs() < VISIBLE_VOXELS
        # Nearly everything is far from a fisheye's edge, so the frame is that of a pinhole of its focal length.
        camera = view.camera.pinhole()
        projection = camera.project(points)
        x = (projection.columns.floor() + 0.5) / camera.width
        y = (projection.rows.floor() + 0.5) / camera.height
        nearness = 1 - 2 * torch.maximum((x - 0.5).abs(), (y - 0.5).abs())
        nearness *= (_BEHIND * _focus_depth(view) / projection.depths).clamp(max=1) ** 2
        total += torch.where(is_seen & camera.in_frame(projection), nearness, 0)
        count += is_seen
    return (total / (count + _PRIOR_VIEWS * len(views))).numpy()


def _focus_depth(view: DepthMap) -> float:
    """Return the depth of the nearer things in the middle of a view, which are what its photo is of."""
    depths = view.depths.view(view.camera.height, view.camera.width)
    for axis, length in enumerate(depths.shape):
        depths = depths.narrow(axis, length // 3, length - 2 * (length // 3))
    return float(depths[depths > 0].quantile(0.25)) if depths.any() else math.inf


def _large_planes(points: np.ndarray, normals: np.ndarray, voxel: float) -> list[tuple[Plane, np.ndarray]]:
    """Find floors, tables and walls with RANSAC. Returns each with the [N] mask of the points that lie on it."""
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
    return bool((seeing.float().mean(dim=0) > _PRIOR_VIEWS).float().mean() > 0.5)


def colour_log_odds(colours: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return each colour's log likelihood ratio, of the `chosen` vertices against the rest."""
    from scipy.ndimage import gaussian_filter

    lab = cv2.cvtColor(np.ascontiguousarray(colours[None]), cv2.COLOR_RGB2Lab)[0].astype(float)
    # Shading changes lightness, so it gets coarser bins than hue does.
    coords = (lab - (0, 128, 128)) / (16, 2.5, 2.5) + (0, _COLOUR_BINS / 2, _COLOUR_BINS / 2)
    shape = 16, _COLOUR_BINS, _COLOUR_BINS
    bins = np.ravel_multi_index(tuple(coords.astype(int).T), shape, mode="clip")

    def likelihood(some: np.ndarray) -> np.ndarray:
        counts = np.bincount(bins[some], minlength=np.prod(shape)).reshape(shape)
        return gaussian_filter(counts / some.sum(), 0.7).ravel()[bins] + 2e-5

    return np.log(likelihood(chosen) / likelihood(~chosen)).clip(-3, 3)


class CutGraph:
    """The cost of cutting each edge, which is lowest at a concave crease or a change of colour."""

    def __init__(self, mesh: Mesh, normals: np.ndarray) -> None:
        self._first, self._second = first, second = mesh.adjacency().nonzero()
        along = unit_rows(mesh.vertices[second] - mesh.vertices[first])
        concavity = ((normals[first] - normals[second]) * along).sum(axis=1).clip(0)
        contrast = np.square(mesh.colours[first].astype(float) - mesh.colours[second]).sum(axis=1)
        ease = concavity / 0.05 + contrast / max(2 * contrast.mean(), 1e-6)
        self._costs = _SMOOTHNESS * (0.03 + np.exp(-ease))

    def cut(self, unary: np.ndarray) -> np.ndarray:
        """Return the [V] labels of minimum energy, where `unary` is each vertex's gain from being True."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import breadth_first_order, maximum_flow

        count = len(unary)
        vertices = np.arange(count)
        source, sink = count, count + 1
        rows = np.concatenate([self._first, np.where(unary > 0, source, vertices)]).astype(np.int32)
        columns = np.concatenate([self._second, np.where(unary > 0, vertices, sink)]).astype(np.int32)
        capacities = (20 * np.concatenate([self._costs, np.abs(unary)])).round().astype(np.int32)
        graph = csr_array((capacities, (rows, columns)), (count + 2, count + 2))
        residual = (graph - maximum_flow(graph, source, sink).flow) > 0
        return np.isin(vertices, breadth_first_order(residual, source, return_predecessors=False))


def _best_parts(mesh: Mesh, chosen: np.ndarray, unary: np.ndarray) -> np.ndarray:
    parts = mesh.components(chosen)
    totals = np.bincount(parts, unary * chosen)
    return chosen & (totals[parts] >= _MIN_PART * totals.max())
