"""Refining the training poses by gradient descent.

I  training images
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera, with_poses
from nerfkit.cameras.poses import from_quaternion, similarity
from nerfkit.compute.backend import Backend
from nerfkit.rays.batch import RayBatch
from nerfkit.training.corrections.base import Correction, falling_rate

_RATES = 1e-3, 1e-5  # radians in a step, at first and at last
_BETAS = 0.9, 0.99
# How much a camera's turn counts against its place in the alignment, as a share of the distance to the subject.
_ARM = 0.1


class PoseRefiner(Correction):
    """Adam for the poses, in which each camera can turn, swing round its subject, and move along its axis.

    Turning and stepping sideways move an image almost alike, so as coordinates they would leave a long, narrow valley.
    A swing is the difference of the two, and changes only the parallax.
    """

    def __init__(
        self,
        cameras: Sequence[Camera],
        distance: float,
        pivot: np.ndarray,
        backend: Backend,
        state: Mapping[str, Tensor],
    ) -> None:
        """`distance` is from the cameras to their subject. `state` is a checkpoint's training state, or empty."""
        self._cameras = cameras
        self._distance = distance
        self._pivot = pivot
        self._world = backend.world
        self._given = np.array([camera.pose for camera in cameras])
        self.poses = self._given.copy()  # [I, 3, 4]
        self._moments = np.zeros((2, len(cameras), 6))
        # A shift of each image's rays, and a turn about `pivot`. They stay 0, and are there for their gradient.
        super().__init__(torch.zeros(len(cameras), 6, device=backend.device))
        self._centre = self.gradient.new_tensor(pivot)
        if "poses.refined" in state:
            self.poses[:] = state["poses.refined"].numpy()
            self._moments[:] = state["poses.moments"].numpy()
            self._distance = float(state["poses.distance"])
        if "forces" in state and state["forces"].shape == self.gradient.shape and self._world.is_main:
            self.gradient.copy_(state["forces"].float())

    def state(self) -> dict[str, Tensor]:
        parts = {"refined": self.poses, "moments": self._moments, "distance": self._distance}
        state = {f"poses.{name}": torch.tensor(part, dtype=torch.float64) for name, part in parts.items()}
        return state | {"forces": self._world.sum_(self.gradient.cpu().double())}

    def correct(self, batch: RayBatch) -> RayBatch:
        """Return the same rays, through which a loss reaches the poses of their images."""
        shift, turn = self.leaf.index_select(0, batch.image).split(3, dim=1)
        origins = batch.origins + shift + torch.linalg.cross(turn, batch.origins - self._centre)
        directions = batch.directions + torch.linalg.cross(turn, batch.directions)
        return replace(batch, origins=origins, directions=directions)

    def take_gradient(self) -> np.ndarray:
        """Return the [I, 6] gradient of all the ranks since the last call."""
        gradient = self._world.sum_(self.gradient.cpu().double()).numpy()
        self.gradient.zero_()
        return gradient

    def cameras(self) -> list[Camera]:
        return with_poses(self._cameras, self.poses.copy())

    def step(self, twists: np.ndarray, progress: float) -> None:
        """Take a step of Adam, for a gradient from `take_gradient`."""
        seen = np.flatnonzero(twists.any(axis=1) & np.isfinite(twists).all(axis=1))
        rotations, positions = self.poses[seen, :, :3], self.poses[seen, :, 3]
        shift = twists[seen, :3]
        arms = -rotations[..., 2] * self._distance  # from each camera to its subject
        turn = twists[seen, 3:] - np.cross(positions - self._pivot, shift)
        turn, swing, shift = (
            np.einsum("nij,ni->nj", rotations, v) for v in (turn, turn - np.cross(arms, shift), shift)
        )
        gradient = np.column_stack([turn, swing[:, :2], shift[:, 2] * self._distance])

        mean, square = self._moments[:, seen]
        mean = mean + (1 - _BETAS[0]) * (gradient - mean)
        square = square + (1 - _BETAS[1]) * (gradient**2 - square)
        self._moments[:, seen] = mean, square
        rate = falling_rate(*_RATES, progress)
        move = -rate * mean / np.sqrt(square + 1e-40)

        swung = rotations @ _rotation(np.pad(move[:, 3:5], ((0, 0), (0, 1))))
        self.poses[seen, :, 3] = positions + arms + swung[..., 2] * self._distance * (1 + move[:, 5:])
        self.poses[seen, :, :3] = swung @ _rotation(move[:, :3])
        self._align()

    def _align(self) -> None:
        """Align the poses with those given. Moving them with the scene changes no image, so they would drift."""

        def marks(poses: np.ndarray) -> np.ndarray:
            arms = poses[..., :3].swapaxes(1, 2) * _ARM * self._distance
            return (poses[:, None, :, 3] + np.concatenate([arms, -arms], axis=1)).reshape(-1, 3)

        scale, rotation, offset = similarity(marks(self.poses), marks(self._given))
        self.poses = rotation @ self.poses
        self.poses[..., 3] = scale * self.poses[..., 3] + offset


def _rotation(vectors: np.ndarray) -> np.ndarray:
    """Turn [N, 3] small rotation vectors into [N, 3, 3] matrices."""
    return from_quaternion(np.column_stack([np.ones(len(vectors)), vectors / 2]))
