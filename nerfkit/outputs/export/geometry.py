"""Writing a run's surface as a mesh or a point cloud."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerfkit.cameras.camera import NO_LENS
from nerfkit.data.scene import subsample
from nerfkit.outputs.export.fusion import Mesh, visible_surface
from nerfkit.outputs.layers import write_bytes
from nerfkit.rendering.images import Renderer
from nerfkit.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# The views, and their pixels for each voxel across. The classic model takes seconds for a view on a CPU.
_USUAL_VIEWS, _SLOW_VIEWS = (100, 2.0), (32, 0.8)


class MeshOptions(NamedTuple):
    resolution: int = 256
    views: int | None = None
    bounds: tuple[float, ...] | None = None  # least x, y and z, then greatest, in the data's coordinates


def surface_of(checkpoint: Checkpoint, renderer: Renderer, shape: MeshOptions) -> Mesh:
    """Return the model's visible surface, in the coordinates of the data's files."""
    count, fineness = _SLOW_VIEWS if renderer.model.renders_slowly else _USUAL_VIEWS
    cameras = []
    for camera in subsample(checkpoint.training_cameras, shape.views or count):
        scale = fineness * shape.resolution / camera.pixels**0.5
        size = (max(1, round(side * scale)) for side in (camera.width, camera.height))
        cameras.append(replace(camera.resized(*size), lens=NO_LENS))
    log.info("Fusing the depth of %d views of %dx%d.", len(cameras), cameras[0].width, cameras[0].height)
    *centre, scale = checkpoint.normalisation
    bounds = None if shape.bounds is None else (np.reshape(shape.bounds, (2, 3)) - centre) * scale
    mesh = visible_surface(renderer, cameras, shape.resolution, bounds)
    return mesh._replace(vertices=mesh.vertices / scale + centre)


def write_geometry(path: Path, mesh: Mesh, points: int | None) -> str:
    """Write the mesh, or `points` samples of it, and return a description of what was written."""
    import trimesh

    kind, colours = path.suffix.lower()[1:], mesh.colours
    if kind == "glb":  # whose colours are linear
        srgb = colours / 255
        colours = np.round(255 * np.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92))
    rgba = np.column_stack([colours, np.full(len(colours), 255)]).astype(np.uint8)
    shape: Any = trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_colors=rgba, process=False)
    words = f"a mesh of {len(mesh.faces):,} triangles"
    if points:
        random = np.random.default_rng(0)
        corners = mesh.faces[random.choice(len(mesh.faces), points, p=shape.area_faces / shape.area)]
        shares = random.dirichlet(np.ones(3), points)[..., None]
        shape = trimesh.PointCloud((mesh.vertices[corners] * shares).sum(axis=1))
        shape.colors = (rgba[corners] * shares).sum(axis=1).round().astype(np.uint8)
        words = f"{points:,} points"
    options = {"include_normals": True} if kind == "glb" and not points else {}
    content = shape.export(file_type=kind, **options)
    write_bytes(path, content.encode() if isinstance(content, str) else content)
    low, high = (", ".join(f"{value:.4g}" for value in end) for end in shape.bounds)
    return f"{words}, from ({low}) to ({high})"
