"""How a lens maps directions to the image, and back. `Camera.project`, rays and fields of view all go through here.

Coordinates are OpenCV's: x right, y down and z forward, with 1 for the focal length. Before distortion, a perspective
lens puts a direction at the tangent of its angle from the axis, and a fisheye at the angle itself.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.lens import NO_LENS, Lens, distort, undistort
from nerfkit.errors import InputError

MIN_DEPTH = 1e-12  # keeps the image of a point beside or behind a perspective camera finite


def to_image(x: Tensor, y: Tensor, z: Tensor, lens: Lens) -> tuple[Tensor, Tensor, Tensor]:
    """Return x and y in the image, and the depth, of points in the camera's coordinates.

    A fisheye's depth is the distance. The depth is 0 or less where the lens forms no image of the point.
    """
    if lens.fisheye:
        off_axis = torch.hypot(x, y)
        depth = torch.hypot(off_axis, z)
        scale = torch.atan2(off_axis, z) / off_axis.clamp(min=MIN_DEPTH)
        # The point straight behind is a whole circle in the image, and would otherwise land on its centre.
        x = torch.where((off_axis < MIN_DEPTH) & (z < 0), math.pi, x * scale)
        y = y * scale
    else:
        depth = z
        x, y = x / z.clamp(min=MIN_DEPTH), y / z.clamp(min=MIN_DEPTH)
    if not lens.distorts:
        return x, y, depth
    is_imaged = (torch.hypot(x, y) < valid_radius(lens)) & (depth > 0)
    x, y = distort(x * is_imaged, y * is_imaged, lens)
    return x, y, depth * is_imaged


def to_direction(x: Tensor, y: Tensor, lens: Sequence[Tensor] | Lens) -> tuple[Tensor, Tensor, Tensor]:
    """Invert `to_image`, giving the points at a depth of 1. The lens's terms may differ from point to point."""
    x, y = undistort(x, y, lens)
    angle = torch.hypot(x, y) * lens[-1]  # 0 unless it is a fisheye
    shrink = torch.sinc(angle / torch.pi)
    return x * shrink, y * shrink, angle.cos()


@functools.lru_cache(maxsize=1024)
def valid_radius(lens: Lens) -> float:
    """Return the undistorted radius up to which the distortion keeps moving outward, or infinity.

    The polynomial was fitted within the frame. Beyond this radius it turns round, and would bring points
    from far outside the view back into the image.
    """
    tangential = 6 * math.hypot(lens.p1, lens.p2)  # the most that these terms lower the slope, at radius 1
    slope = [9 * lens.k4, 0, 7 * lens.k3, 0, 5 * lens.k2, 0, 3 * lens.k1, -tangential, 1]
    roots = np.roots(slope)
    return float(roots.real[(roots.imag == 0) & (roots.real > 0)].min(initial=math.inf))


def field_of_view(focal: float, size: float, lens: Lens = NO_LENS) -> float:
    """Return the degrees that `size` pixels span, if they are centred on the principal point."""
    radial = _radial(lens)
    edge = size / 2 / focal
    limit = valid_radius(radial)
    is_wider_than_the_image_circle = math.isfinite(limit) and edge >= distort(limit, 0.0, radial)[0]
    if is_wider_than_the_image_circle:
        return _degrees_across(limit, lens)
    return _degrees_across(undistort(edge, 0.0, radial)[0], lens)


def focal_length(fov: float, size: float, lens: Lens = NO_LENS) -> float:
    """Invert `field_of_view`: return the focal length in pixels at which `size` pixels span `fov` degrees."""
    radial = _radial(lens)
    limit = valid_radius(radial)
    if fov >= (widest := _degrees_across(limit, lens)):
        cause = "its distortion folds back there" if math.isfinite(limit) else "it is not a fisheye"
        raise InputError(f"the lens sees less than {widest:.4g} degrees, because {cause}")
    half = math.radians(fov) / 2
    edge, _ = distort(half if lens.fisheye else math.tan(half), 0.0, radial)
    return size / 2 / edge


def _radial(lens: Lens) -> Lens:
    """Leave out the tangential distortion, which adds on one side of a field of view what it takes from the other."""
    return lens._replace(p1=0.0, p2=0.0)


def _degrees_across(radius: float, lens: Lens) -> float:
    """Return the angle that a circle of this undistorted radius spans."""
    return math.degrees(2 * (radius if lens.fisheye else math.atan(radius)))
