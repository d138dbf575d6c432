"""Cutting the subject out of a fine mesh, and closing it where it stood on the ground or no camera saw it."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from nerfkit.cameras.box import Box
from nerfkit.outputs.surface.fusion import Volume, without_specks
from nerfkit.outputs.surface.mesh import Mesh, unit_rows
from nerfkit.outputs.surface.segmentation import CutGraph, colour_log_odds
from nerfkit.outputs.surface.subject import SubjectMesh

_BAND_VOXELS = 2.0  # within this distance of the subject's surface, the fused distances are kept
# The winding number's threshold. 0.5 would span a hole with a flat film, and less bulges a little.
_INSIDE = 0.4
_WINDING_CELLS = 96
_PADDING = 0.3
_WINDING_SLOPE = 12.0
_MIN_PART = 0.01  # as a share of the faces
_SLACK = 0.1  # by which a neighbour may be farther than the nearest, which makes the search much quicker
_RIM_BLUR = 60  # rounds of averaging that smooth the cut


def subject_in(mesh: Mesh, subject: SubjectMesh) -> np.ndarray:
    """Transfer the subject's labels to a finer mesh's [V] vertices, snapping the cut to its creases."""
    from scipy.spatial import KDTree

    if subject.chosen.all():
        return np.ones(len(mesh.vertices), bool)
    limit = 4 * subject.voxel
    trees = (KDTree(subject.mesh.vertices[some]) for some in (subject.chosen, ~subject.chosen))
    inside, outside = (_nearest(tree, mesh.vertices, limit)[0].clip(max=limit) for tree in trees)
    unary = (outside - inside) / subject.voxel - 0.2
    if (unary > 0).all() or (unary <= 0).all():
        return unary > 0
    graph = CutGraph(mesh, unit_rows(mesh.blurred(mesh.normals(), 2)))
    chosen = graph.cut(0.5 * unary + 0.3 * colour_log_odds(mesh.colours, unary > 0))
    return mesh.blurred(chosen[:, None].astype(float), _RIM_BLUR)[:, 0] > 0.5


def closed(volume: Volume, mesh: Mesh, chosen: np.ndarray, box: Box) -> Mesh:
    """Return a watertight mesh through the `chosen` vertices of a volume's mesh, within `box`.

    Away from them, a voxel is inside if their generalised winding number is high enough, which spans
    each hole smoothly. New surface takes the colours of the nearest that was seen.
    """
    from scipy.ndimage import binary_fill_holes, gaussian_filter
    from scipy.spatial import KDTree
    from skimage.measure import marching_cubes

    part = without_specks(mesh.only(chosen), _MIN_PART)
    part = part._replace(vertices=volume.to_grid(part.vertices))
    field = (_WINDING_SLOPE * (_INSIDE - _winding_numbers(part, volume.distances.shape))).clip(-2, 2)
    voxels = np.argwhere(volume.known)
    tree = KDTree(part.vertices)
    near = tuple(voxels[_nearest(tree, voxels, _BAND_VOXELS)[0] < np.inf].T)
    field[near] = volume.distances[near].clip(-2, 2)
    field[binary_fill_holes(field < 0) & (field >= 0)] = -1
    field = gaussian_filter(field, 0.7)
    ends = volume.to_grid(box.corners[[0, -1]])
    for axis, length in enumerate(field.shape):
        coords = np.arange(length, dtype=np.float32).reshape([-1 if each == axis else 1 for each in range(3)])
        outside = np.maximum(ends[0, axis] - coords, coords - ends[1, axis])
        np.maximum(field, outside, out=field, casting="same_kind")
    if field.min() >= 0:
        return mesh.only(chosen)
    vertices, faces = marching_cubes(field, 0.0, allow_degenerate=False)[:2]
    distances, nearest = _nearest(tree, vertices)
    solid = Mesh(volume.to_world(vertices), faces, part.colours[nearest])
    colours = solid.colours.astype(float)
    colours = np.where(distances[:, None] < 1, colours, solid.blurred(colours, 40))
    return without_specks(solid._replace(colours=colours.round().astype(np.uint8)), _MIN_PART)


def _nearest(tree: Any, points: np.ndarray, limit: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance to, and the index of, a k-d tree's nearest point within `limit` of each of [N, 3] points."""
    return tree.query(points, eps=_SLACK, distance_upper_bound=limit, workers=torch.get_num_threads())


def _winding_numbers(mesh: Mesh, shape: tuple[int, ...]) -> np.ndarray:
    """Return the mesh's winding number at each voxel, by solving Poisson's equation for its normals with an FFT."""
    cell = max(1.0, max(shape) / _WINDING_CELLS)
    margin = _PADDING * max(shape)
    cells = [2 * round((length + 2 * margin) / cell / 2) for length in shape]
    a, b, c = (mesh.vertices[mesh.faces.T] + margin) / cell
    bins = np.ravel_multi_index(tuple(((a + b + c) / 3).round().astype(int).T), cells)
    frequencies = *map(np.fft.fftfreq, cells[:2]), np.fft.rfftfreq(cells[2])
    waves = np.meshgrid(*frequencies, indexing="ij", sparse=True)
    divergence = sum(
        2j * np.pi * wave * np.fft.rfftn(np.bincount(bins, area, np.prod(cells)).reshape(cells))
        for wave, area in zip(waves, np.cross(b - a, c - a).T / 2, strict=True)
    )
    squares = 4 * np.pi**2 * sum(wave**2 for wave in waves)
    numbers = np.fft.irfftn(divergence * np.exp(-squares / 2) / np.maximum(squares, 1e-9), cells, (0, 1, 2))
    numbers -= np.median(numbers)  # most of the padded grid is far outside
    resampled = torch.from_numpy(numbers).float()
    for axis, length in enumerate(shape):
        coords = (torch.arange(length) + margin) / cell
        weights = F.relu(1 - (coords[:, None] - torch.arange(cells[axis])).abs())
        resampled = torch.tensordot(resampled, weights, dims=([0], [1]))
    return resampled.numpy()
