"""Pruning the Gaussians that show least, and splitting those that lie under the most error.

N  Gaussians
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.host.process import trim_heap

from .floaters import camera_distances, is_before_near
from .kernels import types as t
from .kernels.optimizer import SparseAdam
from .kernels.packing import taken, with_padding
from .kernels.reference import rotation_matrices
from .kernels.types import GaussianRows

_MIN_WEIGHT = 2.0  # pixels, over all the photos
_MIN_OPACITY = 0.02
# Haze is faint Gaussians that are large beside their distance from a camera. One goes if its opacity is less than this
# times its longest deviation over that distance.
_HAZE = 2.5
_MAX_GROWTH = 0.6  # of the count, at one time
# Two halves, this many deviations from the middle of the longest axis, look much like the whole.
_SHIFT, _SHRINK, _FADE = 0.6, 0.75, 0.75
_LARGE = 2.0  # pixels
_YOUNG = 3.0  # updates that the halves are taken to have had, so that their mean squares adapt quickly


def densify(
    optimizer: SparseAdam,
    count: int,
    goal: int,
    is_kept: Tensor,
    epochs: float,
    cameras: Sequence[Camera],
    near: float,
) -> tuple[GaussianRows, int]:
    """Return new Gaussians, as near to `goal` as one round gets, and their count. The optimiser is bound to them.

    It goes by the sums that the optimiser has gathered over `epochs`, and by the cameras and the scene's `near`.
    Those that `is_kept` marks are never pruned.
    """
    rows, moments = optimizer.gaussians.rows[:count], optimizer.moments[:count]
    sizes = rows[:, t.LOG_SCALE : t.QUATERNION].amax(dim=1).exp()
    weights = (moments[:, t.WEIGHT] / epochs).masked_fill_(is_kept, math.inf)
    means = rows[:, t.MEAN : t.LOG_SCALE]
    distances = camera_distances(means, cameras)
    weights.masked_fill_(is_before_near(means, distances, cameras, near) & ~is_kept, 0)
    min_opacities = (_HAZE * sizes / distances).clamp_(min=_MIN_OPACITY)
    is_alive = (weights > _MIN_WEIGHT) & (rows[:, t.LOGIT].sigmoid() > min_opacities) | is_kept
    if goal < is_alive.sum():
        is_alive &= _largest(weights * is_alive, goal)
    alive = int(is_alive.sum())
    # Halving a Gaussian gains little once it is as small as a pixel.
    pixels = sizes / moments[:, t.ROW + t.PIXEL]
    errors = moments[:, t.ERROR] * pixels.clamp(max=_LARGE).sqrt() * is_alive
    is_split = _largest(errors, min(goal - alive, int(_MAX_GROWTH * alive))) & (errors > 0)

    # The halves stay side by side, so neighbours in space remain neighbours in memory.
    copies = is_alive.long() + is_split
    sources = torch.repeat_interleave(copies)
    seconds = (copies.cumsum(dim=0) - 1)[is_split]
    trim_heap()
    # One at a time, so that the old moments are freed before the Gaussians are copied.
    optimizer.bind(optimizer.gaussians, moments := taken(moments, sources))
    gaussians = GaussianRows._make(taken(part, sources) for part in optimizer.gaussians)
    with_padding(gaussians, len(sources))
    moments[:, t.WEIGHT : t.ROW] = 0
    for places, half in zip((seconds - 1, seconds), _halves(gaussians.rows[seconds]), strict=True):
        gaussians.rows[places] = half
        moments[places, t.ROW + t.AGE] = _YOUNG
    optimizer.bind(gaussians, moments)
    return gaussians, len(sources)


def _halves(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Split Gaussians across their longest axes."""
    log_scales = rows[:, t.LOG_SCALE : t.QUATERNION]
    longest, axis = log_scales.max(dim=1, keepdim=True)
    axes = rotation_matrices(rows[:, t.QUATERNION : t.LOGIT])
    offsets = _SHIFT * longest.exp() * axes.gather(2, axis[:, None].expand(-1, 3, 1))[..., 0]
    log_scales.scatter_(1, axis, longest + math.log(_SHRINK))
    rows[:, t.LOGIT] = (_FADE * rows[:, t.LOGIT].sigmoid()).logit()
    other = rows.clone()
    rows[:, t.MEAN : t.LOG_SCALE] += offsets
    other[:, t.MEAN : t.LOG_SCALE] -= offsets
    return rows, other


def _largest(values: Tensor, count: int) -> Tensor:
    """Mark the `count` largest of [N] values."""
    marks = np.zeros(len(values), bool)
    if count > 0:
        marks[np.argpartition(values.cpu().numpy(), -count)[-count:]] = True
    return torch.from_numpy(marks).to(values.device)
