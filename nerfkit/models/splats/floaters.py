"""Finding the points that hang just in front of a camera."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rig import subject
from nerfkit.data.scene import subsample

_MAX_CAMERAS, _MAX_VIEWS = 400, 100  # that are sampled
_AT_ONCE = 4096  # points, whose distances from the cameras fit in the cache
_ZOOM = 0.6  # of the frames, since a Gaussian just outside one reaches into it
_CORNER = 1.5  # the distance of such a frame's corner, in depths
_MAX_SHARE = 0.6  # of the way to the subject, which a close-up may have nearer than `near`


def camera_distances(points: Tensor, cameras: Sequence[Camera]) -> Tensor:
    """Return the [N] distances from [N, 3] points to the nearest camera."""
    eyes = points.new_tensor(np.array([camera.position for camera in subsample(cameras, _MAX_CAMERAS)]))
    middle = eyes.mean(dim=0)
    points, eyes = points - middle, eyes - middle
    squares = eyes.square().sum(dim=1, keepdim=True)
    nearest = [torch.addmm(squares, eyes, part.T, alpha=-2).amin(dim=0) for part in points.split(_AT_ONCE)]
    return (torch.cat(nearest) + points.square().sum(dim=1)).clamp_(min=0).sqrt_()


def is_before_near(points: Tensor, distances: Tensor, cameras: Sequence[Camera], near: float) -> Tensor:
    """Mark the points in front of a photo's near plane. `distances` is from `camera_distances`.

    A NeRF can put another view's background there, since it never samples that space for this photo, but a rasteriser
    draws it. None is marked unless the cameras face one subject: a walk passes real walls that closely.
    """
    marks = torch.zeros_like(distances, dtype=torch.bool)
    close = (distances < _CORNER * near).nonzero()[:, 0]
    if not len(close) or (found := subject(cameras)) is None:
        return marks
    candidates = points[close]
    for camera in subsample(cameras, _MAX_VIEWS):
        wider = camera.zoomed(_ZOOM)
        projection = wider.project(candidates)
        limit = min(near, _MAX_SHARE * float(np.linalg.norm(camera.position - found.point)))
        marks[close] |= wider.in_frame(projection) & (projection.depths < limit)
    return marks
