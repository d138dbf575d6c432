"""The space that several cameras see, for scenes whose pictures give no hull."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from nerfkit.cameras.camera import Camera
from nerfkit.data.scene import spread
from nerfkit.render.occupancy import Occupancy

_MOST_VIEWS = 100
_LEAST_SHARE = 0.1  # of the views that see the best-seen cell. Where fewer look, a model paints floaters.


def shared_view(cameras: Sequence[Camera], near: float, far: float, resolution: int) -> Occupancy:
    """The cells that enough cameras sample, out of `resolution` along the longest side of all that they sample."""
    grid = Occupancy.around(cameras, near, far, resolution)
    centres = (grid.low + grid.side * (grid.cells.nonzero() + 0.5)).T
    radius, counts = grid.side * math.sqrt(3) / 2, torch.zeros(centres.shape[1], dtype=torch.int32)
    for camera in (cameras[index] for index in spread(len(cameras), _MOST_VIEWS)):
        projection = torch.from_numpy(camera.projection()).float()
        x, y, depth = torch.addmm(projection[:, 3:], projection[:, :3], centres)
        across = (x - depth * camera.width / 2).abs() < depth * camera.width / 2 + radius * camera.fx
        down = (y - depth * camera.height / 2).abs() < depth * camera.height / 2 + radius * camera.fy
        counts += across & down & (depth > near - radius) & (depth < far + radius)
    places = grid.cells.nonzero()[counts >= max(1.0, _LEAST_SHARE * int(counts.max()))]
    first = places.amin(dim=0)
    cells = torch.zeros((places.amax(dim=0) - first + 1).tolist(), dtype=torch.bool)
    cells[(places - first).unbind(dim=1)] = True
    return Occupancy(F.pad(cells, (1,) * 6), grid.low + grid.side * (first - 1), grid.side)
