"""What the training cameras saw: the surfaces, and how much of a new view shows them."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import camera_rays
from nerfkit.data.scene import subsample
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.surface.depth_maps import render_depth_maps
from nerfkit.outputs.surface.subject import has_surroundings

_VIEWS, _PIXELS = 100, 400
_TOLERANCE = 0.25  # of a depth, within which two views show the same surface
_DISTANT = 6.0  # times the median depth. Beyond that, a sky's depths say nothing.
_SAME_SIDE = 0.7  # the cosine of the angle within which two views show a surface alike


class Coverage:
    """Its cameras and lengths are in the coordinates that the [4, 4] similarity `from_run` leads to."""

    def __init__(self, renderer: Renderer, cameras: Sequence[Camera], from_run: np.ndarray) -> None:
        self._renderer = renderer
        self._to_run = np.linalg.inv(from_run)
        self._maps = render_depth_maps(renderer, subsample(cameras, _VIEWS), _PIXELS)
        self.scale = float(np.cbrt(np.linalg.det(from_run)))
        self.has_surroundings = renderer.crop is None and has_surroundings(self._maps)
        depths = torch.cat([each.depths[each.depths > 0] for each in self._maps])
        self.depth = self.scale * (float(depths.median()) if len(depths) else renderer.model.far)
        points = (
            torch.cat([each.points() for each in self._maps]).numpy() @ from_run[:3, :3].T + from_run[:3, 3]
        )
        # A floater is a point that more cameras see through than see.
        gaps = self._gaps(points)
        is_floater = (gaps > _TOLERANCE).sum(dim=0) > (gaps.abs() <= _TOLERANCE).sum(dim=0)
        self.surfaces = points[~is_floater.numpy()]  # [N, 3]

    def render(self, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
        """Return the [height, width, 3] colours and [height, width] depths of a view."""
        image = self._renderer.render(camera.transformed(self._to_run), depth=True)
        return image.rgb, self.scale * image.depth

    def view_counts(self, camera: Camera) -> np.ndarray:
        """Return how many of the depth maps show each of a view's [height, width] pixels from the same side."""
        if not self.has_surroundings:
            return np.full((camera.height, camera.width), len(self._maps))
        camera = camera.transformed(self._to_run)
        own = torch.from_numpy(self._renderer.render(camera, depth=True).depth).ravel()
        points = camera_rays(camera, torch.arange(camera.pixels)).at(own[:, None])[:, 0]
        own_sights = F.normalize(points - points.new_tensor(camera.position), dim=1)
        distant = _DISTANT * self.depth / self.scale
        counts = torch.zeros(len(points))
        for each in self._maps:
            pixels, gaps = each.look_up(points, 1.0)
            depths = each.depths[pixels]
            are_distant = torch.minimum(depths, depths - gaps) > distant
            sights = F.normalize(points - points.new_tensor(each.camera.position), dim=1)
            is_alike = (sights * own_sights).sum(dim=1) > _SAME_SIDE
            counts += is_alike & ((gaps.abs() < _TOLERANCE * depths) | are_distant)
        return ((own > 0) * counts).view(camera.height, camera.width).numpy()

    def is_hidden(self, points: np.ndarray) -> np.ndarray:
        """Tell which of [N, 3] points are behind a surface for every camera that has them in frame, and some do."""
        gaps = self._gaps(points)
        return ((gaps < 0).any(dim=0) & ~(gaps > 0).any(dim=0)).numpy()

    def is_empty(self, points: np.ndarray) -> np.ndarray:
        """Tell which of [N, 3] points some camera saw through."""
        return (self._gaps(points) > 0).any(dim=0).numpy()

    def _gaps(self, points: np.ndarray) -> Tensor:
        """Return [maps, N] distances from points to the surfaces behind them, as shares of the typical depth."""
        places = torch.from_numpy(points @ self._to_run[:3, :3].T + self._to_run[:3, 3]).float()
        return torch.stack([each.look_up(places, self.depth / self.scale)[1] for each in self._maps])
