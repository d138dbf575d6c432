"""An oriented bounding box: its sides need not lie along the world's axes."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays

_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))


@dataclass(frozen=True, eq=False)
class Box:
    centre: np.ndarray  # [3]
    size: np.ndarray  # [3] along its own axes
    rotation: np.ndarray  # [3, 3], whose columns are those axes

    @classmethod
    def between(cls, low: np.ndarray, high: np.ndarray, rotation: np.ndarray | None = None) -> "Box":
        """Return the box between two corners, which are measured from the world's origin along the box's axes."""
        rotation = np.eye(3) if rotation is None else rotation
        return cls(rotation @ (low + high) / 2, high - low, rotation)

    @classmethod
    def around(cls, points: np.ndarray, rotation: np.ndarray) -> "Box":
        turned = points @ rotation
        return cls.between(turned.min(axis=0), turned.max(axis=0), rotation)

    @property
    def corners(self) -> np.ndarray:
        """The [8, 3] corners, with the box's z changing fastest."""
        return self.to_world(_CORNERS * self.size)

    def to_local(self, points: np.ndarray) -> np.ndarray:
        """Return [N, 3] points of the world as offsets from the centre, along the box's axes."""
        return (points - self.centre) @ self.rotation

    def to_world(self, points: np.ndarray) -> np.ndarray:
        return points @ self.rotation.T + self.centre

    def local_camera(self, camera: Camera) -> Camera:
        pose = np.column_stack([self.rotation.T @ camera.pose[:, :3], self.to_local(camera.position)])
        return replace(camera, pose=pose)

    def grown(self, margin: float) -> "Box":
        return replace(self, size=self.size + 2 * margin)

    def transformed(self, scale: float, shift: np.ndarray) -> "Box":
        """Return the box in coordinates that are scaled and then shifted."""
        return Box(self.centre * scale + shift, self.size * scale, self.rotation)

    def depths(self, rays: Rays) -> tuple[Tensor, Tensor]:
        """Return the [R] depths at which each ray enters and leaves the box. For a miss, enter > leave."""
        centre, half, rotation = map(rays.origins.new_tensor, (self.centre, self.size / 2, self.rotation))
        return Rays((rays.origins - centre) @ rotation, rays.directions @ rotation).box_depths(-half, half)
