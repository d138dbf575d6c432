"""Lens distortion, in OpenCV's terms: x right, y down, and 1 for the focal length.

These functions are plain arithmetic, so they take numbers, arrays or tensors, and Numba compiles them too.
"""

from typing import Any, NamedTuple

NEWTON_STEPS = 6


class Lens(NamedTuple):
    k1: float = 0.0
    k2: float = 0.0
    k3: float = 0.0
    k4: float = 0.0
    p1: float = 0.0
    p2: float = 0.0
    fisheye: float = 0.0  # 1 if the undistorted radius is the angle from the axis, and 0 if it is its tangent

    @property
    def distorts(self) -> bool:
        return any((self.k1, self.k2, self.k3, self.k4, self.p1, self.p2))


NO_LENS = Lens()


def distort(x: Any, y: Any, lens: Any) -> tuple[Any, Any]:
    """Apply radial and tangential distortion. `lens` is indexed as a Lens is."""
    square = x * x + y * y
    radial = 1 + square * (lens[0] + square * (lens[1] + square * (lens[2] + square * lens[3])))
    return (
        x * radial + 2 * lens[4] * x * y + lens[5] * (square + 2 * x * x),
        y * radial + 2 * lens[5] * x * y + lens[4] * (square + 2 * y * y),
    )


def undistort(distorted_x: Any, distorted_y: Any, lens: Any) -> tuple[Any, Any]:
    """Invert `distort` by Newton's method. The small tangential terms are left out of the Jacobian."""

    def _at_least(value: Any, minimum: float) -> Any:
        return minimum + (value > minimum) * (value - minimum)

    x, y = distorted_x, distorted_y
    max_square = 6 * (x * x + y * y) + 1e-12
    for _ in range(NEWTON_STEPS):
        square = x * x + y * y
        radial = 1 + square * (lens[0] + square * (lens[1] + square * (lens[2] + square * lens[3])))
        slope = 2 * lens[0] + square * (4 * lens[1] + square * (6 * lens[2] + square * 8 * lens[3]))
        error_x = x * radial + 2 * lens[4] * x * y + lens[5] * (square + 2 * x * x) - distorted_x
        error_y = y * radial + 2 * lens[5] * x * y + lens[4] * (square + 2 * y * y) - distorted_y
        # A fitted polynomial can fold back in the corners of the frame, and then has no inverse there.
        # Clamping its slopes and the radius keeps those rays finite.
        outward = _at_least(radial + slope * square, 0.2)
        radial = _at_least(radial, 0.2)
        along = slope * (x * error_x + y * error_y) / outward
        x, y = x - (error_x - along * x) / radial, y - (error_y - along * y) / radial
        excess = _at_least((x * x + y * y) / max_square, 1.0) ** 0.5
        x, y = x / excess, y / excess
    return x, y
