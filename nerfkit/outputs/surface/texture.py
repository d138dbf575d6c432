"""Simplifying a mesh, unwrapping it, and baking the model's colours into a texture."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.host.progress import progress_bar
from nerfkit.models.base import RenderOptions
from nerfkit.models.ray_model import RayModel
from nerfkit.outputs.renderer import Renderer, without_background
from nerfkit.outputs.surface.depth_maps import VISIBLE_VOXELS, DepthMap
from nerfkit.outputs.surface.mesh import Mesh, unit_rows

_GUTTER = 3  # texels round each chart, which filtering reads
_ABOVE_VOXELS, _BELOW_VOXELS = 4.0, 24.0
_MEAN_SHIFT = 2, 12, 24  # the concentration of each round's kernel on the sphere
_CHUNK = 1 << 17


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

    Each texel is a short ray from the mean direction of the cameras that saw it. That direction changes smoothly,
    so there are no seams between views. What no camera saw keeps its vertex colours.
    """
    normals = mesh.normals()
    directions, seen = _view_directions(mesh, normals, views, voxel)
    values = np.column_stack([mesh.vertices, directions, mesh.colours, seen]).astype(np.float32)
    sources, faces, uv = _unwrapped(mesh, size)
    coords, owners = _rasterised(uv[faces] * size, size)
    image = np.zeros((size, size, 3), np.uint8)
    image[:] = mesh.colours.mean(axis=0)
    for start in progress_bar(range(0, len(owners), _CHUNK), "Baking the texture"):
        pixels = coords[start : start + _CHUNK]
        corners = faces[owners[start : start + _CHUNK]]
        weights = _barycentric(uv[corners] * size, pixels + 0.5).astype(np.float32)
        blended = np.einsum("nc,ncv->nv", weights, values[sources[corners]])
        points, towards, plain, weight = torch.from_numpy(blended).split([3, 3, 3, 1], dim=1)
        towards = torch.nn.functional.normalize(towards, dim=1)
        colour, opacity = _render_shell(renderer, points, towards, voxel)
        colour = torch.lerp(plain, 255 * colour, weight.clamp(0, 1) * (2 * opacity[:, None]).clamp(max=1))
        image[pixels[:, 1], pixels[:, 0]] = colour.clamp(0, 255).round().byte().numpy()
    return Textured(Mesh(mesh.vertices[sources], faces, mesh.colours[sources]), normals[sources], uv, image)


@torch.no_grad()
def _render_shell(renderer: Renderer, points: Tensor, dirs: Tensor, voxel: float) -> tuple[Tensor, Tensor]:
    """Return the colour and the opacity of a thin shell around [N, 3] points, seen from these unit directions."""
    model = renderer.model
    device = renderer.backend.device
    assert isinstance(model, RayModel)
    # Rays start far enough back for the shell to lie beyond the model's near plane.
    ahead = model.near + _ABOVE_VOXELS * voxel
    span = torch.tensor([ahead - _ABOVE_VOXELS * voxel, ahead + _BELOW_VOXELS * voxel], device=device)
    rays = Rays(points + ahead * dirs, -dirs).to(device)
    options = RenderOptions(depth=False, camera_range=renderer.camera_range)
    colour, opacity, _ = RayModel.render_rays(model, rays, options, span.expand(len(points), 2))
    return without_background(colour, opacity, model.background).cpu(), opacity.cpu()


def _view_directions(
    mesh: Mesh, normals: np.ndarray, views: Sequence[DepthMap], voxel: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the [V, 3] mean directions to the cameras that see each vertex best, and [V, 1] how surely any does."""
    points = torch.from_numpy(mesh.vertices).float()
    smooth = unit_rows(mesh.blurred(normals, 2))
    sees = [(view.look_up(points, voxel)[1].abs() < VISIBLE_VOXELS).numpy()[:, None] for view in views]
    directions = smooth
    # The mean of a ring of cameras is a direction that none had, so mean shift then moves it to the nearest of them.
    for sharpness in _MEAN_SHIFT:
        total = 1e-30 * smooth
        count = np.zeros((len(points), 1))
        for view, is_seen in zip(views, sees, strict=True):
            towards = unit_rows(view.camera.position - mesh.vertices)
            facing = (towards * smooth).sum(axis=1, keepdims=True).clip(0) * is_seen
            nearness = np.exp(sharpness * ((towards * directions).sum(axis=1, keepdims=True) - 1))
            total = total + facing**2 * nearness * towards
            count += facing
        directions = unit_rows(mesh.blurred(unit_rows(total) * (count.clip(0, 1) + 1e-3), 6))
    return directions, mesh.blurred(count.clip(0, 1), 1)


def _unwrapped(mesh: Mesh, texels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each new vertex's old index, the new faces, and the [V, 2] texture coordinates."""
    import xatlas

    atlas = xatlas.Atlas()
    # xatlas takes a face for degenerate by its absolute area.
    points = (mesh.vertices - mesh.vertices.mean(axis=0)) * (100 / np.ptp(mesh.vertices, axis=0).max())
    atlas.add_mesh(points.astype(np.float32), mesh.faces.astype(np.uint32))
    packing = xatlas.PackOptions()
    packing.resolution = texels
    packing.padding = _GUTTER - 1
    atlas.generate(pack_options=packing)
    sources, faces, uv = atlas[0]
    return sources.astype(int), faces.astype(int), uv.astype(float)


def _rasterised(triangles: np.ndarray, texels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the [N, 2] columns and rows of the texels in or near [F, 3, 2] triangles, and the [N] triangle of each."""
    from scipy.ndimage import distance_transform_edt

    owners = np.full((texels, texels), -1, np.int32)
    for index, corners in enumerate(((triangles - 0.5) * 16).round().astype(np.int32)):
        cv2.fillConvexPoly(owners, corners, (index,), shift=4)
    distances, nearest = distance_transform_edt(owners < 0, return_indices=True)
    rows, columns = np.nonzero(distances <= _GUTTER)
    owners = owners[tuple(nearest[:, rows, columns])]
    order = owners.argsort(kind="stable")  # rays that are near each other read the same parts of the model
    return np.column_stack([columns, rows])[order], owners[order]


def _barycentric(triangles: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return [N, 3] barycentric weights of [N, 2] points in, or a little outside, [N, 3, 2] triangles."""
    offsets = triangles - points[:, None]
    first, second = np.roll(offsets, -1, axis=1), np.roll(offsets, -2, axis=1)
    areas = first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
    areas *= np.where(areas.sum(axis=1, keepdims=True) < 0, -1, 1)
    areas = np.maximum(areas, -0.2 * areas.sum(axis=1, keepdims=True)) + 1e-9
    return areas / areas.sum(axis=1, keepdims=True)
