"""A camera's pose, intrinsics and lens."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nerfkit.cameras.lens import Lens

# The columns of `Camera.row`. The 3 x 4 pose comes first, by rows, and the terms of a `Lens` come last.
FX, FY, CX, CY, WIDTH, HEIGHT, LENS = range(12, 19)
FISHEYE, ROW_LENGTH = 24, 25
NO_LENS = Lens()


@dataclass(frozen=True, eq=False)
class Camera:
    pose: np.ndarray  # [3, 4] camera to world
    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    lens: Lens = NO_LENS

    @classmethod
    def with_fov(cls, pose: np.ndarray, fov_x: float, width: int, height: int) -> "Camera":
        """Return a centred camera with square pixels. `fov_x` is in degrees."""
        focal = focal_length(fov_x, width)
        return cls(pose, focal, focal, width / 2, height / 2, width, height)

    @classmethod
    def from_row(cls, row: np.ndarray) -> "Camera":
        fx, fy, cx, cy, width, height = row[FX:LENS].tolist()
        pose, lens = row[:FX].reshape(3, 4), Lens(*row[LENS:].tolist())
        return cls(pose, fx, fy, cx, cy, round(width), round(height), lens)

    def row(self) -> np.ndarray:
        """Return [ROW_LENGTH] numbers: the pose by rows; fx, fy, cx, cy, width and height; and the lens."""
        intrinsics = self.fx, self.fy, self.cx, self.cy, self.width, self.height
        return np.array([*self.pose.ravel(), *intrinsics, *self.lens])

    @property
    def position(self) -> np.ndarray:
        return self.pose[:, 3]

    @property
    def forward(self) -> np.ndarray:
        return -self.pose[:, 2]

    @property
    def fov_x(self) -> float:
        return math.degrees(2 * math.atan(self.width / 2 / self.fx))

    @property
    def fov_y(self) -> float:
        return math.degrees(2 * math.atan(self.height / 2 / self.fy))

    @property
    def pixels(self) -> int:
        return self.width * self.height

    def resized(self, width: int, height: int) -> "Camera":
        """Return the same view at another resolution."""
        sx, sy = width / self.width, height / self.height
        fx, fy, cx, cy = self.fx * sx, self.fy * sy, self.cx * sx, self.cy * sy
        return Camera(self.pose, fx, fy, cx, cy, width, height, self.lens)

    def shrunk(self, factor: float) -> "Camera":
        """Return the view downscaled by `factor`, rounded down. A factor of 1 or less changes nothing."""
        if factor <= 1:
            return self
        return self.resized(max(1, int(self.width / factor)), max(1, int(self.height / factor)))

    def ideal(self) -> "Camera":
        """Return the camera with a centred principal point and no distortion. A fisheye stays one."""
        return replace(self, cx=self.width / 2, cy=self.height / 2, lens=Lens(fisheye=self.lens.fisheye))

    def zoomed(self, scale: float) -> "Camera":
        return replace(self, fx=self.fx * scale, fy=self.fy * scale)

    def moved(self, offset: np.ndarray) -> "Camera":
        return replace(self, pose=np.column_stack([self.pose[:, :3], self.position + offset]))

    def shifted(self, pixels: float) -> "Camera":
        """Return the camera with its principal point moved right and down by `pixels`."""
        return replace(self, cx=self.cx + pixels, cy=self.cy + pixels)

    def projection(self) -> np.ndarray:
        """Return the [3, 4] matrix from a homogeneous world point to (x, y, 1) * depth in pixels, undistorted."""
        intrinsics = np.array([[self.fx, 0, -self.cx], [0, -self.fy, -self.cy], [0, 0, -1]])
        to_camera = np.linalg.inv(self.pose[:, :3])
        return intrinsics @ np.column_stack([to_camera, -to_camera @ self.position])

    def project(self, points: np.ndarray) -> np.ndarray:
        """Return [3, N]: x * depth, y * depth and depth, for [N, 3] points of the world."""
        return self.projection() @ np.vstack([points.T, np.ones(len(points))])

    def sees(self, points: np.ndarray) -> np.ndarray:
        """Tell which of [N, 3] points are in the frame, leaving out the lens's distortion."""
        x, y, depth = self.project(points)
        return (x > 0) & (x < depth * self.width) & (y > 0) & (y < depth * self.height)


def focal_length(fov: float, size: float) -> float:
    """Return the focal length in pixels, for `size` pixels that span `fov` degrees."""
    return size / 2 / math.tan(math.radians(fov) / 2)
