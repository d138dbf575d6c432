"""Scenes of blocks on a floor, whose true surfaces stand in for a trained model. z is up."""

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import look_at
from nerfkit.cameras.rays import camera_rays
from nerfkit.models.base import Representation
from nerfkit.outputs.renderer import Renderer
from nerfkit.rays.output import Sight
from tests.helpers import small_settings

UP = np.array([0.0, 0, 1])
_FLOOR = (-40, -40, -1), (40, 40, 0)
_GREEN, _GREY = (0.3, 0.5, 0.2), (0.6, 0.6, 0.6)
_SKY_DEPTH = 60.0


class Blocks(Representation):
    """Grey blocks, each given by its low and its high corner. It renders whole images, as splats do."""

    def __init__(self, blocks):
        super().__init__()
        self.corners = torch.tensor([_FLOOR, *blocks], dtype=torch.float32)
        self.configure(small_settings())
        self.prepare(self.settings.compute)

    def colours(self, points, is_floor):
        return torch.where(is_floor[:, None], torch.tensor(_GREEN), torch.tensor(_GREY))

    def render(self, camera, options):
        rays = camera_rays(camera)
        spans = [rays.box_depths(low, high) for low, high in self.corners]
        hits = [torch.where((enter > 0) & (enter < leave), enter, _SKY_DEPTH) for enter, leave in spans]
        depths, nearest = torch.stack(hits).min(dim=0)
        colours = self.colours(rays.at(depths[:, None])[:, 0], nearest == 0)
        size = camera.height, camera.width
        return Sight(colours.view(*size, 3), torch.ones(size), depths.view(size))


def renderer_of_blocks(*blocks):
    return Renderer(Blocks(blocks))


def looking(position, target, side=48):
    return Camera.with_fov(look_at(np.array(position, float), np.array(target, float), UP), 55, side, side)


def circling(degrees, radius, height, target=(0, 0, 1), side=48):
    """Cameras at these angles from the x axis, which all look at the target."""
    places = ((radius * np.cos(angle), radius * np.sin(angle), height) for angle in np.radians(degrees))
    return [looking(place, target, side) for place in places]


def crosses(block, starts, ends):
    """Tell which of the lines between [N, 3] points go through a block."""
    points = np.linspace(starts, ends, 200)
    return ((block[0] < points) & (points < block[1])).all(axis=-1).any(axis=0)
