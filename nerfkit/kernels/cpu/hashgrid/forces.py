"""The loss's gradient for moving a ray, from which poses are refined."""

import numpy as np

from nerfkit.host.jit import stage
from nerfkit.kernels.cpu.hashgrid.encoding import point_gradients
from nerfkit.kernels.cpu.hashgrid.layout import Scratch
from nerfkit.kernels.hash_types import HashNet, Marching


@stage
def add_forces(
    net: HashNet, marching: Marching, scratch: Scratch, first: int, count: int, forces: np.ndarray
) -> None:
    """From a block's feature `gradients`, add to the [GROUP, 6] force on each ray and its torque about the centre."""
    point_gradients(net, scratch, first, count)
    points, slopes, low = scratch.points, scratch.slopes, marching.low
    for sample in range(count):
        place, total = first + sample, forces[scratch.owners[first + sample]]
        x, y, z = points[0, place] + low[0], points[1, place] + low[1], points[2, place] + low[2]
        a, b, c = np.float64(slopes[0, sample]), np.float64(slopes[1, sample]), np.float64(slopes[2, sample])
        total[3] += y * c - z * b  # the contraction commutes with turning
        total[4] += z * a - x * c
        total[5] += x * b - y * a
        if marching.radius:
            unit = 1 / (2 * marching.radius) ** 2
            square = (x * x + y * y + z * z) * unit
            outward = 2 * (x * a + y * b + z * c) * unit / (1 + square)
            a = (1 - square) * (a - outward * x)
            b = (1 - square) * (b - outward * y)
            c = (1 - square) * (c - outward * z)
        total[0] += a
        total[1] += b
        total[2] += c
