"""Making poses, and converting them from other conventions."""

import numpy as np

_DIRECTIONS = {
    "R": (1, 0, 0),
    "L": (-1, 0, 0),
    "U": (0, 1, 0),
    "D": (0, -1, 0),
    "B": (0, 0, 1),
    "F": (0, 0, -1),
}


def from_axes(pose: np.ndarray, axes: str) -> np.ndarray:
    """The RUB pose of a [3, 4] camera-to-world matrix whose x, y and z point as `axes` says."""
    basis = np.array([_DIRECTIONS[letter] for letter in axes.upper()], float)
    return np.column_stack([pose[:, :3] @ basis, pose[:, 3]])


def look_at(position: np.ndarray, target: np.ndarray, up: np.ndarray) -> np.ndarray:
    back = unit(position - target)
    right = unit(np.cross(up, back))
    return np.column_stack([right, np.cross(back, right), back, position])


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
