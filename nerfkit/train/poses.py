"""Refining the training poses by gradient descent.

I  training images
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import from_quaternion, similarity

# Radians in a step, and the share of the run at the first rate.
_FIRST_RATE, _LAST_RATE, _HOLD = 1e-3, 1e-5, 0.3
_DECAYS = 0.9, 0.99
_ARM = (
    0.1  # of the distance to the subject: how much a camera's turn counts against its place, in the alignment
)


class PoseRefiner:
    """Each camera can turn about itself, swing round its subject, and move along its axis.

    Turning and stepping sideways move a picture almost alike, so as coordinates they would leave a long, narrow valley.
    A swing is the difference of the two, and changes only the parallax.
    """

    def __init__(self, cameras: Sequence[Camera], distance: float, state: dict[str, Tensor]) -> None:
        """`distance` is from the cameras to their subject. `state` is a checkpoint's training state."""
        self._cameras, self._distance = cameras, distance
        self._given = np.array([camera.pose for camera in cameras])
        self.poses = self._given.copy()  # [I, 3, 4]
        self._moments = np.zeros((2, len(cameras), 6))
        if "poses.refined" in state:
            self.poses[:], self._moments[:] = state["poses.refined"].numpy(), state["poses.moments"].numpy()
            self._distance = float(state["poses.distance"])

    def state(self) -> dict[str, Tensor]:
        parts = {"refined": self.poses, "moments": self._moments, "distance": self._distance}
        return {f"poses.{name}": torch.tensor(part, dtype=torch.float64) for name, part in parts.items()}

    def cameras(self) -> list[Camera]:
        return [
            replace(camera, pose=pose.copy()) for camera, pose in zip(self._cameras, self.poses, strict=True)
        ]

    def write_into(self, table: Tensor) -> None:
        """Set the poses of a `camera_table`."""
        table.numpy()[:, :12] = self.poses.reshape(-1, 12)

    def step(self, forces: np.ndarray, pivot: np.ndarray, progress: float) -> None:
        """`forces` [I, 6] are the gradients for shifting each camera's rays, and turning them about `pivot`."""
        seen = np.flatnonzero(forces.any(axis=1) & np.isfinite(forces).all(axis=1))
        rotations, positions, push = self.poses[seen, :, :3], self.poses[seen, :, 3], forces[seen, :3]
        arms = -rotations[..., 2] * self._distance  # from each camera to its subject
        turn = forces[seen, 3:] - np.cross(positions - pivot, push)
        turn, swing, push = (
            np.einsum("nij,ni->nj", rotations, v) for v in (turn, turn - np.cross(arms, push), push)
        )
        gradient = np.column_stack([turn, swing[:, :2], push[:, 2] * self._distance])

        mean, square = self._moments[:, seen]
        mean = mean + (1 - _DECAYS[0]) * (gradient - mean)
        square = square + (1 - _DECAYS[1]) * (gradient**2 - square)
        self._moments[:, seen] = mean, square
        rate = _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** max(0.0, (progress - _HOLD) / (1 - _HOLD))
        move = -rate * mean / np.sqrt(square + 1e-40)

        swung = rotations @ _rotation(np.pad(move[:, 3:5], ((0, 0), (0, 1))))
        self.poses[seen, :, 3] = positions + arms + swung[..., 2] * self._distance * (1 + move[:, 5:])
        self.poses[seen, :, :3] = swung @ _rotation(move[:, :3])
        self._align()

    def _align(self) -> None:
        """Moving the cameras and the scene together changes no picture, so nothing else holds them in place."""

        def marks(poses: np.ndarray) -> np.ndarray:
            arms = poses[..., :3].swapaxes(1, 2) * _ARM * self._distance
            return (poses[:, None, :, 3] + np.concatenate([arms, -arms], axis=1)).reshape(-1, 3)

        scale, rotation, shift = similarity(marks(self.poses), marks(self._given))
        self.poses = rotation @ self.poses
        self.poses[..., 3] = scale * self.poses[..., 3] + shift


def _rotation(vectors: np.ndarray) -> np.ndarray:
    """[N, 3] small rotation vectors -> [N, 3, 3]."""
    return from_quaternion(np.column_stack([np.ones(len(vectors)), vectors / 2]))
