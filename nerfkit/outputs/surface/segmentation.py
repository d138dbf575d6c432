"""Telling a capture's subject from its surroundings, by a graph cut on the fused mesh.

It is GrabCut on a surface. The photographer gives the first guess, by keeping the subject near the middle of the
frame. Large planes are background, each side has its own colours, and a cut is cheap along a concave crease.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch

from nerfkit.outputs.surface.depth_maps import VISIBLE_VOXELS, DepthMap
from nerfkit.outputs.surface.mesh import Mesh, unit_rows

# This share of the views is counted as having each vertex at the edge, against those that few see.
_UNSEEN = 0.12
_ROUNDS, _COLOUR_BINS = 4, 48
_FRAMING, _COLOUR, _PLANE, _SMOOTHNESS = 3.0, 0.5, 2.0, 10.0  # weights in the cut's energy
_PLANES, _TRIALS, _SAMPLES = 4, 300, 4000
_PLANE_VOXELS, _PLANE_COSINE, _LEAST_PLANE = 1.5, 0.85, 0.04  # the last is a share of the vertices
_LEAST_PART = 0.15  # of the best component's pull to the subject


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


def segment(mesh: Mesh, views: Sequence[DepthMap], side: float) -> tuple[np.ndarray, list[Plane]]:
    """Return which of the [V] vertices are the subject's, and the large planes around it. `side` is a voxel's."""
    normals = unit_rows(mesh.blurred(mesh.normals(), 2))
    centrality = _centrality(mesh, views, side)
    middle = np.quantile(centrality, 0.98)
    framing = (centrality / max(middle, 1e-6) - 0.6).clip(-0.5, 0.3)
    planes, on_plane = _background_planes(mesh.vertices, normals, framing < 0, side)
    prior = _FRAMING * framing - _PLANE * on_plane
    graph, chosen = CutGraph(mesh, normals), prior > 0
    for _ in range(_ROUNDS):
        if chosen.any() and not chosen.all():
            pull = prior + _COLOUR * colour_odds(mesh.colours, chosen)
            chosen = _best_parts(mesh, graph.cut(pull), pull)
    return chosen, planes


def _centrality(mesh: Mesh, views: Sequence[DepthMap], side: float) -> np.ndarray:
    """Return how near the middle of the frame each vertex is in the views that see it: 1 there, and 0 at the edge."""
    points = torch.from_numpy(mesh.vertices).float()
    total, count = torch.zeros(2, len(points))
    for view in views:
        is_seen = view.look_up(points, side)[1].abs() < VISIBLE_VOXELS
        # Nearly everything is far from a fisheye's edge, so the frame is that of a pinhole of its focal length.
        camera = view.camera.pinhole()
        projection = camera.project(points)
        x = (projection.columns.floor() + 0.5) / camera.width
        y = (projection.rows.floor() + 0.5) / camera.height
        nearness = 1 - 2 * torch.maximum((x - 0.5).abs(), (y - 0.5).abs())
        total += torch.where(is_seen & camera.in_frame(projection), nearness, 0)
        count += is_seen
    return (total / (count + _UNSEEN * len(views))).numpy()


def _background_planes(
    points: np.ndarray, normals: np.ndarray, is_outer: np.ndarray, side: float
) -> tuple[list[Plane], np.ndarray]:
    """Find floors, tables and walls with RANSAC. Returns them, and which points lie on one.

    A flat side of the subject is told apart because it does not reach the points that are `is_outer`.
    """
    random, planes = np.random.default_rng(0), list[Plane]()
    left, on_any = np.ones(len(points), bool), np.zeros(len(points), bool)

    def fits(plane: Plane, which: np.ndarray | slice) -> np.ndarray:
        is_near = np.abs(plane.heights(points[which])) < _PLANE_VOXELS * side
        return is_near & (normals[which] @ plane.normal > _PLANE_COSINE)

    while len(planes) < _PLANES and left.mean() > _LEAST_PLANE:
        sample = random.choice(np.flatnonzero(left), _SAMPLES)
        guesses = (Plane(normals[each], points[each] @ normals[each]) for each in sample[:_TRIALS])
        plane = max(guesses, key=lambda guess: fits(guess, sample).sum())
        for _ in range(3):
            if len(on := points[left & fits(plane, slice(None))]) >= 3:
                plane = Plane.through(on, plane.normal)
        inliers = left & fits(plane, slice(None))
        if inliers.mean() < _LEAST_PLANE:
            break
        left &= ~inliers
        if is_outer[inliers].mean() > 0.25:
            planes.append(plane)
            on_any |= inliers
    return planes, on_any


def colour_odds(colours: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return the log of how much likelier each colour is among the `chosen` than among the rest."""
    from scipy.ndimage import gaussian_filter

    lab = cv2.cvtColor(np.ascontiguousarray(colours[None]), cv2.COLOR_RGB2Lab)[0].astype(float)
    # Shading changes lightness, so it gets coarser bins than hue does.
    places = (lab - (0, 128, 128)) / (16, 2.5, 2.5) + (0, _COLOUR_BINS / 2, _COLOUR_BINS / 2)
    shape = 16, _COLOUR_BINS, _COLOUR_BINS
    bins = np.ravel_multi_index(tuple(places.astype(int).T), shape, mode="clip")

    def likelihood(some: np.ndarray) -> np.ndarray:
        counts = np.bincount(bins[some], minlength=np.prod(shape)).reshape(shape)
        return gaussian_filter(counts / some.sum(), 0.7).ravel()[bins] + 2e-5

    return np.log(likelihood(chosen) / likelihood(~chosen)).clip(-3, 3)


class CutGraph:
    """Holds the cost of parting each edge's two vertices, which is least at a concave crease or a change of colour."""

    def __init__(self, mesh: Mesh, normals: np.ndarray) -> None:
        self._first, self._second = first, second = mesh.adjacency().nonzero()
        along = unit_rows(mesh.vertices[second] - mesh.vertices[first])
        concavity = ((normals[first] - normals[second]) * along).sum(axis=1).clip(0)
        contrast = np.square(mesh.colours[first].astype(float) - mesh.colours[second]).sum(axis=1)
        ease = concavity / 0.05 + contrast / max(2 * contrast.mean(), 1e-6)
        self._costs = _SMOOTHNESS * (0.03 + np.exp(-ease))

    def cut(self, pull: np.ndarray) -> np.ndarray:
        """Return the [V] labels of least energy, where `pull` is each vertex's gain from being True."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import breadth_first_order, maximum_flow

        count, vertices = len(pull), np.arange(len(pull))
        source, sink = count, count + 1
        rows = np.concatenate([self._first, np.where(pull > 0, source, vertices)]).astype(np.int32)
        columns = np.concatenate([self._second, np.where(pull > 0, vertices, sink)]).astype(np.int32)
        capacities = (20 * np.concatenate([self._costs, np.abs(pull)])).round().astype(np.int32)
        graph = csr_array((capacities, (rows, columns)), (count + 2, count + 2))
        residual = (graph - maximum_flow(graph, source, sink).flow) > 0
        return np.isin(vertices, breadth_first_order(residual, source, return_predecessors=False))


def _best_parts(mesh: Mesh, chosen: np.ndarray, pull: np.ndarray) -> np.ndarray:
    parts = mesh._replace(faces=mesh.faces[chosen[mesh.faces].all(axis=1)]).components()
    pulls = np.bincount(parts, pull * chosen)
    return chosen & (pulls[parts] >= _LEAST_PART * pulls.max())
