"""Finding the surfaces that a camera path must avoid, from small depth maps of the training views."""

from collections.abc import Sequence

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.obstacles import Obstacles
from nerfkit.data.scene import subsample
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.surface.depth_maps import render_depth_maps

# The count of depth maps, and their size. The classic model on a CPU is slow.
_USUAL, _SLOW = (64, 48), (24, 16)
_MARGIN, _ELBOW_ROOM = 0.03, 0.15  # round a surface and round a camera, as shares of the median depth
# How thick a surface may be, as a share of its distance. Under a half, a subject never reaches the cameras beyond it.
_THICKNESS = 0.35
_CHUNK = 4096


def find_obstacles(renderer: Renderer, cameras: Sequence[Camera]) -> Obstacles | None:
    """Return the surfaces that the training cameras see, or None if they see none."""
    count, across = _SLOW if renderer.model.renders_slowly else _USUAL
    views = render_depth_maps(renderer, subsample(cameras, count), min(across**2, cameras[0].pixels // 4))
    depths = torch.cat([view.depths for view in views])
    if not depths.any():
        return None
    depth = float(depths[depths > 0].median())
    margin = _MARGIN * depth
    positions = torch.tensor(np.array([camera.position for camera in cameras]), dtype=torch.float32)

    def is_solid(points: np.ndarray) -> np.ndarray:
        """A floater is outvoted by the views that see through it, of which the nearest count most."""
        places = torch.from_numpy(points).float()
        votes = torch.zeros(len(points))
        is_hidden = torch.zeros(len(points), dtype=torch.bool)
        for view in views:
            _, gaps = view.look_up(places, 1.0)
            distances = (places - places.new_tensor(view.camera.position)).norm(dim=1) + margin
            is_hit = gaps.abs() <= margin
            is_passed = gaps > margin
            votes += (is_hit.float() - is_passed.float()) / distances**2
            is_hidden |= (gaps < 0) & (gaps > -_THICKNESS * distances)
        # What was only ever hidden may be the inside of a wall, unless a camera stood there.
        is_hidden &= votes == 0
        for some in is_hidden.nonzero()[:, 0].split(_CHUNK):
            is_hidden[some] = torch.cdist(places[some], positions).amin(dim=1) > _ELBOW_ROOM * depth
        return ((votes > 0) | is_hidden).numpy()

    return Obstacles(is_solid, margin, depth)
