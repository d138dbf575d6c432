"""Simplifying a mesh, unwrapping it, and baking the model's colours into a texture."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.camera import Camera, Projection
from nerfkit.host.progress import progress_bar
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.surface.depth_maps import VISIBLE_VOXELS, DepthMap, scaled
from nerfkit.outputs.surface.mesh import Mesh, unit_rows

_GUTTER = 3  # texels round each chart, which filtering reads
_PIECE_FACES = 1300
_MIN_GAIN = 0.003  # in the vertices' mean score, for which another view is rendered
_WORST = 0.75  # the score, as a share of a vertex's best, below which a view has no weight there
_BLUR = 4  # rounds of averaging the scores over neighbouring vertices
_SUPERSAMPLING = 1.25  # pixels for each of a photo's, beyond which a view shows nothing more
_PLAIN_WEIGHT = 0.01  # of the vertex colours, where the best view's is 1
_CHUNK = 1 << 16


class Textured(NamedTuple):
    mesh: Mesh  # whose vertices are doubled along the seams
    normals: np.ndarray  # [V, 3], smooth across the seams
    uv: np.ndarray  # [V, 2] from 0 to 1, starting at the image's top left corner
    image: np.ndarray  # [height, width, 3] uint8


def simplified(mesh: Mesh, faces: int) -> Mesh:
    """Return the mesh with about this many faces, or fewer, after Taubin's smoothing and quadric edge collapse."""
    from fast_simplification import simplify
    from scipy.spatial import KDTree

    if len(mesh.faces) <= faces:
        return mesh
    vertices = mesh.vertices
    adjacency = mesh.adjacency()
    neighbours = adjacency.sum(axis=1)[:, None]
    for step in (0.5, -0.53) * 8:
        vertices = vertices + step * (adjacency @ vertices / neighbours - vertices)
    # The library's error thresholds are absolute, so it is given a mesh of a fixed size.
    middle = vertices.mean(axis=0)
    scale = np.ptp(vertices, axis=0).max() / 10
    points, triangles = simplify((vertices - middle) / scale, mesh.faces, target_count=faces)
    points = points * scale + middle
    return Mesh(points, triangles, mesh.colours[KDTree(vertices).query(points)[1]]).with_faces(triangles)


def textured(mesh: Mesh, renderer: Renderer, views: Sequence[DepthMap], voxel: float, size: int) -> Textured:
    """Bake a `size` x `size` texture for a mesh that was fused from `views`, with voxels of size `voxel`.

    Some of the views are rendered again in detail, and each texel blends the few that see it best. Their weights
    change smoothly over the surface, so there are no seams. What no view sees keeps its vertex colours.
    """
    normals = unit_rows(mesh.blurred(mesh.normals(), 2))
    sources, faces, uv = _unwrapped(mesh, size)
    coords, owners = _rasterised(uv[faces] * size, size)
    texels = _Texels(mesh._replace(faces=sources[faces]), uv[faces] * size, coords, owners)
    texel = math.sqrt(mesh.area() / len(owners))
    total = torch.zeros(len(owners), 4)  # weighted colours, and their weight
    for view, weights in progress_bar(_best_views(mesh, normals, views, voxel), "Baking the texture"):
        if not len(indices := texels.near(weights > 0)):
            continue
        points, weight = texels.blend(np.column_stack([mesh.vertices, weights]), indices).split([3, 1], dim=1)
        colours, misses = _rendered_at(points, renderer, view.photo, texel)
        weight = weight.clamp(min=0) / (1 + (misses[:, None] / (VISIBLE_VOXELS * voxel)) ** 4)
        total.index_add_(0, indices, torch.cat([colours * weight, weight], dim=1))
    image = np.empty((size, size, 3), np.uint8)
    image[:] = mesh.colours.mean(axis=0)
    for indices in torch.arange(len(owners)).split(_CHUNK):
        sums, weight = total[indices].split([3, 1], dim=1)
        colours = (sums + _PLAIN_WEIGHT * texels.blend(mesh.colours, indices)) / (weight + _PLAIN_WEIGHT)
        columns, rows = coords[indices.numpy()].T
        image[rows, columns] = colours.clamp(0, 255).round().byte().numpy()
    return Textured(Mesh(mesh.vertices[sources], faces, mesh.colours[sources]), normals[sources], uv, image)


def _best_views(
    mesh: Mesh, normals: np.ndarray, views: Sequence[DepthMap], voxel: float
) -> list[tuple[DepthMap, np.ndarray]]:
    """Choose views that together see the mesh well, and return each with its [V] weights."""
    points = torch.from_numpy(mesh.vertices).float()
    scores = np.empty((len(points), len(views)), np.float32)
    for index, view in enumerate(views):
        offsets = view.camera.position - mesh.vertices
        distances = np.linalg.norm(offsets, axis=1)
        facing = (np.einsum("vi,vi->v", offsets, normals) / distances).clip(0)
        is_seen = (view.look_up(points, voxel)[1].abs() < VISIBLE_VOXELS).numpy()
        scores[:, index] = is_seen * facing * np.sqrt(view.photo.fy / distances)
    scores = mesh.blurred(scores, _BLUR)
    scores /= scores.max(axis=1, keepdims=True).clip(1e-30)
    chosen: list[int] = []
    best = np.zeros((len(points), 1))
    while (gains := (scores - best).clip(0).mean(axis=0)).max() > _MIN_GAIN:
        chosen.append(int(gains.argmax()))
        best = np.maximum(best, scores[:, chosen[-1:]])
    weights = ((scores[:, chosen] / best.clip(1e-30) - _WORST) / (1 - _WORST)).clip(0) ** 2
    return [(views[index], each) for index, each in zip(chosen, weights.T, strict=True)]


def _rendered_at(points: Tensor, renderer: Renderer, photo: Camera, texel: float) -> tuple[Tensor, Tensor]:
    """Return the [N, 3] colours that a view shows at [N, 3] points, and how far its [N] depths are from theirs."""
    x, y, depths = photo.project(points)
    camera = scaled(photo, min(_SUPERSAMPLING, float(depths.median()) / photo.fy / texel))
    where = torch.column_stack([x / photo.width, y / photo.height]).nan_to_num_().clamp_(0, 1)
    columns, rows = (where * where.new_tensor([camera.width - 1, camera.height - 1])).round().long().T
    needed = np.zeros((camera.height, camera.width), np.uint8)
    needed[rows, columns] = 1
    mask = torch.from_numpy(cv2.dilate(needed, np.ones((3, 3), np.uint8)) > 0)
    rgba, seen = renderer.render(camera, depth=True, cut_out=True, mask=mask)
    planes = torch.from_numpy(np.dstack([rgba[..., :3], seen])).permute(2, 0, 1)
    found = F.grid_sample(planes[None], 2 * where[None, None] - 1, padding_mode="border", align_corners=False)
    colours, seen_depths = found[0, :3, 0].T, found[0, 3, 0]
    return colours, torch.where(photo.in_frame(Projection(x, y, depths)), seen_depths - depths, torch.inf)


class _Texels:
    """The texels in use, each as a point of a triangle."""

    def __init__(self, mesh: Mesh, triangles: np.ndarray, coords: np.ndarray, owners: np.ndarray) -> None:
        """`triangles` are the mesh's faces in the image, and `owners` are the faces of the texels at `coords`."""
        self._faces = torch.from_numpy(mesh.faces)
        self._owners = torch.from_numpy(owners).long()
        flat, centres = torch.from_numpy(triangles).float(), torch.from_numpy(coords) + 0.5
        chunks = zip(self._owners.split(_CHUNK), centres.split(_CHUNK), strict=True)
        self._weights = torch.cat([_barycentric(flat[some], points) for some, points in chunks])

    def near(self, vertices: np.ndarray) -> Tensor:
        """Return the indices of the texels whose face has one of the [V] marked vertices."""
        return torch.from_numpy(vertices)[self._faces].any(dim=1)[self._owners].nonzero()[:, 0]

    def blend(self, values: np.ndarray, indices: Tensor) -> Tensor:
        """Interpolate [V, C] values of the vertices at some of the texels."""
        corners = self._faces.index_select(0, self._owners.index_select(0, indices))
        weights = self._weights.index_select(0, indices)
        return F.embedding_bag(
            corners, torch.from_numpy(values).float(), mode="sum", per_sample_weights=weights
        )


def _unwrapped(mesh: Mesh, texels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each new vertex's old index, the new faces, and the [V, 2] texture coordinates."""
    import xatlas

    atlas = xatlas.Atlas()
    # xatlas takes a face for degenerate by its absolute area.
    points = (mesh.vertices - mesh.vertices.mean(axis=0)) * (100 / np.ptp(mesh.vertices, axis=0).max())
    used = []
    for piece in _pieces(mesh.faces, points[mesh.faces].mean(axis=1)):
        indices, faces = np.unique(piece, return_inverse=True)
        atlas.add_mesh(points[indices].astype(np.float32), faces.reshape(-1, 3).astype(np.uint32))
        used.append(indices)
    packing = xatlas.PackOptions()
    packing.resolution = texels
    packing.padding = _GUTTER - 1
    atlas.generate(pack_options=packing)
    parts = []
    count = 0
    for index, indices in enumerate(used):
        sources, faces, uv = atlas[index]
        parts.append((indices[sources], faces.astype(int) + count, uv.astype(float)))
        count += len(sources)
    sources, faces, uv = map(np.concatenate, zip(*parts, strict=True))
    return sources, faces, uv


def _pieces(faces: np.ndarray, centres: np.ndarray) -> list[np.ndarray]:
    """Halve [F, 3] faces across their longest side until each piece is small. xatlas's time is quadratic in that."""
    if len(faces) <= _PIECE_FACES:
        return [faces]
    halves = np.array_split(centres[:, np.ptp(centres, axis=0).argmax()].argsort(), 2)
    return [piece for half in halves for piece in _pieces(faces[half], centres[half])]


def _rasterised(triangles: np.ndarray, texels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the [N, 2] columns and rows of the texels in or near [F, 3, 2] triangles, and the [N] triangle of each."""
    from scipy.ndimage import distance_transform_edt

    owners = np.full((texels, texels), -1, np.int32)
    for index, corners in enumerate(((triangles - 0.5) * 16).round().astype(np.int32)):
        cv2.fillConvexPoly(owners, corners, (index,), shift=4)
    distances, nearest = distance_transform_edt(owners < 0, return_indices=True)
    rows, columns = np.nonzero(distances <= _GUTTER)
    return np.column_stack([columns, rows]), owners[tuple(nearest[:, rows, columns])]


def _barycentric(triangles: Tensor, points: Tensor) -> Tensor:
    """Return [N, 3] barycentric weights of [N, 2] points in, or a little outside, [N, 3, 2] triangles."""
    offsets = triangles - points[:, None]
    first, second = offsets.roll(-1, dims=1), offsets.roll(-2, dims=1)
    areas = first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
    areas *= torch.where(areas.sum(dim=1, keepdim=True) < 0, -1, 1)
    areas = torch.maximum(areas, -0.2 * areas.sum(dim=1, keepdim=True)) + 1e-9
    return areas / areas.sum(dim=1, keepdim=True)
