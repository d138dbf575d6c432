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
_MARGIN = 0.03  # as a share of the median depth


def find_obstacles(renderer: Renderer, cameras: Sequence[Camera]) -> Obstacles | None:
    """Return the surfaces that the training cameras see, or None if they see none."""
    count, across = _SLOW if renderer.model.renders_slowly else _USUAL
    views = render_depth_maps(renderer, subsample(cameras, count), min(across**2, cameras[0].pixels // 4))
    depths = torch.cat([view.depths for view in views])
    if not depths.any():
        return None
    depth = float(depths[depths > 0].median())
    margin = _MARGIN * depth

    def is_solid(points: np.ndarray) -> np.ndarray:
        """A floater is outvoted by the views that see through it, of which the nearest count most."""
        places = torch.from_numpy(points).float()
        votes = torch.zeros(len(points))
        for view in views:
            distances = view.look_up(places, margin)[1]
            weights = 1 / ((places - places.new_tensor(view.camera.position)).square().sum(dim=1) + margin**2)
            votes += weights * ((distances.abs() <= 1).float() - (distances > 1).float())
        return (votes > 0).numpy()

    return Obstacles(is_solid, margin, depth)
