"""Making poses, and converting them from other conventions."""

import numpy as np

_RIGHT, _UP, _BACK = np.eye(3, dtype=int)
_DIRECTIONS = {"R": _RIGHT, "L": -_RIGHT, "U": _UP, "D": -_UP, "B": _BACK, "F": -_BACK}


def axes_basis(axes: str) -> np.ndarray:
    """Return the [3, 3] matrix that takes a direction in RUB to the same one in `axes`."""
    return np.array([_DIRECTIONS[letter] for letter in axes.upper()], float)


def from_axes(pose: np.ndarray, axes: str) -> np.ndarray:
    """Return the RUB pose of a [3, 4] camera-to-world matrix whose x, y and z point as `axes` says."""
    return np.column_stack([pose[:, :3] @ axes_basis(axes), pose[:, 3]])


def inverse(pose: np.ndarray) -> np.ndarray:
    """Turn a [3, 4] camera-to-world pose into world-to-camera, or back."""
    return np.column_stack([pose[:, :3].T, -pose[:, :3].T @ pose[:, 3]])


def from_quaternion(quaternion: np.ndarray) -> np.ndarray:
    """Convert [..., 4] quaternions, with w first and of any length, to [..., 3, 3] rotations."""
    w, x, y, z = np.moveaxis(quaternion / np.linalg.norm(quaternion, axis=-1, keepdims=True), -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def to_quaternion(rotation: np.ndarray) -> np.ndarray:
    """Invert `from_quaternion`, up to sign. As an eigenvector, the result is stable for a half turn too."""
    trace = np.trace(rotation)
    skew = (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]]
    products = np.block([[trace, skew], [skew[:, None], rotation + rotation.T - trace * np.eye(3)]])
    return np.linalg.eigh(products)[1][:, -1]


def look_at(position: np.ndarray, target: np.ndarray, up: np.ndarray) -> np.ndarray:
    back = unit(position - target)
    right = unit(np.cross(up, back))
    return np.column_stack([right, np.cross(back, right), back, position])


def point_text(point: np.ndarray, extent: float = 0.0) -> str:
    """Format a point with enough digits to place it in a scene of that extent, however far out it is."""
    digits = 4 + int(np.log10(max(1.0, np.abs(point).max() / extent))) if extent else 12
    return ", ".join(f"{value:.{digits}g}" for value in point)


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def similarity(source: np.ndarray, target: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the scale, rotation and translation that best align [N, 3] points with others (Umeyama's method)."""
    a, b = source - source.mean(axis=0), target - target.mean(axis=0)
    left, values, right = np.linalg.svd(b.T @ a)
    signs = np.array([1, 1, np.sign(np.linalg.det(left @ right))])
    scale = float(values @ signs / (a**2).sum())
    rotation = left * signs @ right
    return scale, rotation, target.mean(axis=0) - scale * rotation @ source.mean(axis=0)
