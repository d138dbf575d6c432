"""Letting a camera go farther from the subject, or nearer to it, than any of the scene's own.

A model samples from `near` to `far`, which suit the scene's cameras. From elsewhere the subject would be cut off, so
the rays' origins slide along them by the difference.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays
from nerfkit.cameras.rig import subject
from nerfkit.kernels import Backend, Sight
from nerfkit.render.classic import ClassicModel
from nerfkit.render.look import Look
from nerfkit.render.models import Model

_SLACK, _NEAREST = 1.001, 0.02  # the second is a share of `near`


class Reach(NamedTuple):
    centre: np.ndarray
    least: float  # of the scene's cameras' distances from it
    most: float

    @classmethod
    def of(cls, model: Model, cameras: Mapping[str, Sequence[Camera]]) -> "Reach | None":
        """None if there is no subject, or the model's rays have no end."""
        is_endless = model.space.is_ndc if isinstance(model, ClassicModel) else bool(model.contraction[3])
        if is_endless or (found := subject(cameras["train"])) is None:
            return None
        distances = [
            np.linalg.norm(camera.position - found[0]) for split in cameras.values() for camera in split
        ]
        return cls(found[0], float(min(distances)) / _SLACK, float(max(distances)) * _SLACK)

    def shifts(self, origins: Tensor, near: float) -> Tensor:
        distances = (origins - origins.new_tensor(self.centre)).norm(dim=1)
        return (distances - distances.clamp(self.least, self.most)).clamp(min=(_NEAREST - 1) * near)


def see(model: Model, rays: Rays, backend: Backend, look: Look, reach: Reach | None) -> Sight:
    """`model.see` from anywhere, with less in flight if memory runs out."""
    shifts = reach and reach.shifts(rays.origins, model.near)
    if shifts is None or not shifts.any():
        return backend.room.retrying(lambda: model.see(rays, backend, look))
    sight = see(
        model, Rays(rays.origins + shifts[:, None] * rays.directions, rays.directions), backend, look, None
    )
    return sight._replace(depth=sight.depth + shifts * (sight.depth > 0))
