"""The part of a contracted space that the cameras see, for scenes whose pictures give no hull."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import camera_rays
from nerfkit.data.scene import spread
from nerfkit.render.occupancy import Occupancy
from nerfkit.render.space import contract, expand

_MOST_VIEWS, _RAYS_ACROSS, _DEPTHS = 60, 32, 96
_FARTHEST = 40  # radii. All that lies beyond is in the outermost cells.
_LEAST_SHARE = 0.2  # of the views that see the best-seen cell
_PARTS_ACROSS, _IN_FRONT = 32, 0.9


def seen_space(
    cameras: Sequence[Camera],
    depths: tuple[float, float],
    centre: Tensor,
    radius: float,
    resolution: int,
) -> Occupancy:
    """With `resolution` cells across the whole ball.

    Close to a camera, space that few others see is left out: a model would paint that camera's picture there, and
    leave a floater. Farther off, one view is enough, since whatever it alone shows must be somewhere.
    """
    side, shape = 4 * radius / resolution, (resolution + 4,) * 3
    corner, far = -2 * radius - 2 * side, min(depths[1], depths[0] + _FARTHEST * radius)
    along = torch.logspace(-2, 0, _DEPTHS) - 0.01
    along = depths[0] + (far - depths[0]) * along / along[-1]
    counts, behind = torch.zeros(shape, dtype=torch.int32), torch.zeros(shape, dtype=torch.bool)
    for camera in (cameras[index] for index in spread(len(cameras), _MOST_VIEWS)):
        rays = camera_rays(camera.resized(_RAYS_ACROSS, _RAYS_ACROSS))
        points = rays._replace(origins=rays.origins - centre).at(along.expand(len(rays.origins), -1))
        x, y, z = ((contract(points, radius) - corner) / side).long().unbind(dim=2)
        flat = (x * shape[1] + y) * shape[2] + z
        counts += torch.zeros_like(behind).view(-1).index_fill_(0, flat.view(-1), True).view(shape)
        distant = along > min(0.7 * float((rays.origins[0] - centre).norm()), (depths[0] + far) / 2)
        behind.view(-1).index_fill_(0, flat[:, distant].reshape(-1), True)
    seen = behind | (counts >= max(1.0, _LEAST_SHARE * int(counts.max())))
    places = F.max_pool3d(seen[None].float(), 3, stride=1, padding=1)[0].nonzero()
    first = places.amin(dim=0) - 1  # leaves an empty layer all round
    cells = torch.zeros((places.amax(dim=0) - first + 2).tolist(), dtype=torch.bool)
    cells[(places - first).unbind(dim=1)] = True
    return Occupancy(cells, corner + side * first, side)


def likely_cells(
    grid: Occupancy, cameras: Sequence[Camera], points: Tensor, centre: Tensor, radius: float
) -> Tensor:
    """`grid.cells`, less those that two views see in front of all the known points in that part of the picture.

    A plain surface has no points, and would be lost with them, so this is only where a model starts.
    """
    places = grid.cells.nonzero()
    middles = centre + expand(grid.low + grid.side * (places + 0.5), radius)
    votes = torch.zeros(len(places), dtype=torch.int32)
    for camera in (cameras[index] for index in spread(len(cameras), _MOST_VIEWS)):
        coarse = camera.shrunk(max(camera.width, camera.height) / _PARTS_ACROSS)
        _, parts, depths = _project(points, coarse)
        nearest = torch.zeros(coarse.pixels).scatter_reduce_(0, parts, 1 / depths, "amax")  # inverse depths
        nearest = F.max_pool2d(nearest.view(1, coarse.height, coarse.width), 3, stride=1, padding=1).view(-1)
        inside, parts, depths = _project(middles, coarse)
        votes[inside] += (nearest[parts] > 0) & (depths * nearest[parts] < _IN_FRONT)
    return grid.cells.index_put(places[votes >= 2].unbind(dim=1), torch.tensor(False))


def _project(points: Tensor, camera: Camera) -> tuple[Tensor, Tensor, Tensor]:
    """Which points are in the frame, and the pixel and the depth of each of those."""
    projection = torch.from_numpy(camera.projection()).float()
    x, y, depths = torch.addmm(projection[:, 3:], projection[:, :3], points.T)
    x, y = x / depths, y / depths
    inside = (depths > 0) & (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
    return inside, y[inside].long() * camera.width + x[inside].long(), depths[inside]
