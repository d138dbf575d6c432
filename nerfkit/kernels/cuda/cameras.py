"""The ray of a pixel. The twin is `cameras.rays.pixel_rays`."""

import triton
import triton.language as tl

from nerfkit.cameras import camera, lens
from nerfkit.kernels.cuda.language import Ptr, Val, load3, store3

CAMERA_ROW, _NEWTON_STEPS = tl.constexpr(camera.ROW_LENGTH), tl.constexpr(lens.NEWTON_STEPS)


@triton.jit
def aim(rows: Ptr, column: Val, row: Val, origins: Ptr, directions: Ptr, mask: Val) -> None:
    """`rows` point at each ray's `Camera.row`."""
    x = (column.to(tl.float32) + 0.5 - tl.load(rows + 14)) / tl.load(rows + 12)
    y = (row.to(tl.float32) + 0.5 - tl.load(rows + 15)) / tl.load(rows + 13)
    x, y = _undistort(x, y, rows + 18)
    angle = tl.sqrt(x * x + y * y) * tl.load(rows + 24)  # 0 unless it is a fisheye
    shrink = tl.where(angle > 1e-6, tl.sin(angle) / tl.maximum(angle, 1e-6), 1.0)
    x, y, z = x * shrink, y * shrink, tl.cos(angle)
    for axis in tl.static_range(3):
        right, up, back = load3(rows + 4 * axis)
        tl.store(directions + axis, right * x - up * y - back * z, mask)
    store3(origins, tl.load(rows + 3), tl.load(rows + 7), tl.load(rows + 11), mask)


@triton.jit
def _undistort(seen_x: Val, seen_y: Val, terms: Ptr) -> Val:
    k1, k2, k3 = load3(terms)
    k4, p1, p2 = load3(terms + 3)
    x, y, most = seen_x, seen_y, 6 * (seen_x * seen_x + seen_y * seen_y) + 1e-12
    for _ in tl.static_range(_NEWTON_STEPS):
        square = x * x + y * y
        radial = 1 + square * (k1 + square * (k2 + square * (k3 + square * k4)))
        slope = 2 * k1 + square * (4 * k2 + square * (6 * k3 + square * 8 * k4))
        off_x = x * radial + 2 * p1 * x * y + p2 * (square + 2 * x * x) - seen_x
        off_y = y * radial + 2 * p2 * x * y + p1 * (square + 2 * y * y) - seen_y
        along = slope * (x * off_x + y * off_y) / tl.maximum(radial + slope * square, 0.2)
        radial = tl.maximum(radial, 0.2)
        x, y = x - (off_x - along * x) / radial, y - (off_y - along * y) / radial
        excess = tl.sqrt(tl.maximum((x * x + y * y) / most, 1.0))
        x, y = x / excess, y / excess
    return x, y
