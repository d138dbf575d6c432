"""Gaussians as plain arrays, and moving them to other coordinates."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.polynomial import Legendre

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import to_quaternion
from nerfkit.errors import InputError
from nerfkit.host.limits import require_memory

PARAMETERS = "means", "log_scales", "quaternions", "opacity_logits", "sh_dc", "sh_rest"
MAX_DEGREE = 3
SH_DC = 0.5 / math.sqrt(math.pi)  # the harmonic of degree 0
MAX_COUNT = 1 << 25  # in a file that is read
_BYTES = 1000  # for each Gaussian, at the peak of opening a file


@dataclass(frozen=True, eq=False)
class Splats:
    """N Gaussians in float32, under the names of the splat model's parameters."""

    means: np.ndarray  # [N, 3], and float64 only in surveyed coordinates
    log_scales: np.ndarray  # [N, 3] natural logarithms of the standard deviations
    quaternions: np.ndarray  # [N, 4] as w, x, y, z, of any length
    opacity_logits: np.ndarray  # [N]
    sh_dc: np.ndarray  # [N, 3]
    sh_rest: np.ndarray  # [N, K, 3], where K is 0, 3, 8 or 15
    is_antialiased: bool = False  # whether a Gaussian is to fade as the rasteriser's blur widens it
    cameras: tuple[Camera, ...] = ()  # of the photos, if they are known. No file holds them.

    def __len__(self) -> int:
        return len(self.means)

    @property
    def degree(self) -> int:
        return math.isqrt(self.sh_rest.shape[1] + 1) - 1

    @property
    def opacities(self) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(self.opacity_logits / 2)

    @property
    def unit_quaternions(self) -> np.ndarray:
        return self.quaternions / np.linalg.norm(self.quaternions, axis=1, keepdims=True)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in PARAMETERS}

    def take(self, chosen: np.ndarray) -> "Splats":
        """Return those that an array of indices, or an [N] mask, chooses."""
        arrays: dict[str, Any] = {name: array[chosen] for name, array in self.arrays().items()}
        return replace(self, **arrays)

    def up_to_degree(self, degree: int) -> "Splats":
        return replace(self, sh_rest=self.sh_rest[:, : harmonics_count(degree)])

    def transformed(self, matrix: np.ndarray) -> "Splats":
        """Return them after a [4, 4] similarity. They look the same to a camera that `Camera.transformed` moved."""
        scale = float(np.cbrt(np.linalg.det(matrix)))
        rotation = matrix[:3, :3] / scale
        w, x, y, z = to_quaternion(rotation)
        product = np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]], np.float32)
        count = self.sh_rest.shape[1]
        turn = _harmonics_rotation(rotation)[:count, :count].astype(np.float32)
        return replace(
            self,
            means=(self.means @ matrix[:3, :3].T + matrix[:3, 3]).astype(np.float32),
            log_scales=self.log_scales + math.log(scale),
            quaternions=self.quaternions @ product.T,
            sh_rest=turn @ self.sh_rest,
            cameras=tuple(camera.transformed(matrix) for camera in self.cameras),
        )


def require_room(count: int) -> None:
    """Refuse the count in a file's header, before anything is allocated, if it is 0 or too large."""
    if not count:
        raise InputError("it holds no Gaussians")
    if count > MAX_COUNT:
        raise InputError(f"its {count:,} Gaussians are over the limit of {MAX_COUNT:,}")
    require_memory(count * _BYTES, f"opening its {count:,} Gaussians", "Use a smaller file")


def harmonics_count(degree: int) -> int:
    """Return how many harmonics there are above degree 0."""
    return (degree + 1) ** 2 - 1


def _harmonics_rotation(rotation: np.ndarray) -> np.ndarray:
    """Return the [15, 15] matrix that turns the higher harmonics' coefficients.

    A turned harmonic is a sum of those of its own degree, so a least-squares fit at enough directions is exact.
    """
    directions = np.random.default_rng(0).normal(size=(64, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return np.linalg.lstsq(harmonics(directions @ rotation.T), harmonics(directions), rcond=None)[0]


def harmonics(directions: np.ndarray) -> np.ndarray:
    """Return the [D, 15] real spherical harmonics with the Condon-Shortley phase, which are Inria's."""
    x, y, z = directions.T
    columns = []
    for degree in range(1, MAX_DEGREE + 1):
        for order in range(-degree, degree + 1):
            m = abs(order)
            square = (
                (2 * degree + 1) / (4 * math.pi) * math.factorial(degree - m) / math.factorial(degree + m)
            )
            polar = math.sqrt(2 * square if m else square) * Legendre.basis(degree).deriv(m)(z)
            around = (-x - 1j * y) ** m
            columns.append(polar * (around.imag if order < 0 else around.real))
    return np.column_stack(columns)
