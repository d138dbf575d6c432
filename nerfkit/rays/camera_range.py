"""Keeping the subject between a ray model's near and far, from cameras that are not the scene's own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rig import subject

NEAREST = 0.02
"""Nothing is sampled closer to a camera than this share of `near`."""
_SLACK = 1.001


class CameraRange(NamedTuple):
    """How far the scene's cameras are from their subject.

    A model samples from `near` to `far`, which suit those cameras. From elsewhere the subject would be cut off, so the
    rays' origins slide along them by the difference.
    """

    centre: np.ndarray
    nearest: float
    farthest: float

    @classmethod
    def of(cls, cameras: Mapping[str, Sequence[Camera]]) -> "CameraRange | None":
        """Return None if the cameras, which are given by split, have no common subject."""
        if (found := subject(cameras["train"])) is None:
            return None
        distances = [np.linalg.norm(each.position - found[0]) for split in cameras.values() for each in split]
        return cls(found[0], float(min(distances)) / _SLACK, float(max(distances)) * _SLACK)

    def shifts(self, origins: Tensor, near: float) -> Tensor:
        """Return the [R] depths by which rays from [R, 3] origins slide."""
        if len(origins) > 1 and not origins.stride(0):  # one camera's
            return self.shifts(origins[:1], near).expand(len(origins))
        distances = (origins - origins.new_tensor(self.centre)).norm(dim=1)
        return (distances - distances.clamp(self.nearest, self.farthest)).clamp(min=(NEAREST - 1) * near)
