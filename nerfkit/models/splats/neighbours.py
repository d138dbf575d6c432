"""Ordering points along a Morton curve, and finding their neighbours by it.

M  points
"""

import numpy as np
import torch
from torch import Tensor

_BITS = 20  # for each axis
_WINDOW = 8  # places on either side, among which a point's neighbours are sought


def morton_order(points: Tensor, shift: float = 0.0) -> Tensor:
    """Return the order of [M, 3] points along a Morton curve, whose cells are moved by this share of their extent."""
    low = points.amin(dim=0)
    shares = (points - low) / (points.amax(dim=0) - low).max().clamp(min=1e-30)
    cells = ((shares + shift) / (1 + shift) * (2**_BITS - 1)).long().numpy()
    spread = sum((np.arange(1024) >> bit & 1) << 3 * bit for bit in range(10))
    x, y, z = (spread[axis & 1023] | spread[axis >> 10] << 30 for axis in cells.T)  # type: ignore[index]
    return torch.from_numpy(x | y << 1 | z << 2).argsort(stable=True)


def neighbour_distances(points: Tensor, rank: int) -> Tensor:
    """Return close upper bounds on the [M] distances to each point's `rank`-th nearest neighbour."""
    best = torch.full((len(points),), torch.inf)
    for shift in 0.0, 0.3:  # The curve jumps between cells, and two curves seldom both do.
        order = morton_order(points, shift)
        axes = points[order].T.contiguous()
        squares = torch.full((2 * _WINDOW, len(points)), torch.inf)
        for step in range(1, min(_WINDOW + 1, len(points))):
            apart = (axes[:, step:] - axes[:, :-step]).square_().sum(dim=0)
            squares[2 * step - 2, step:] = squares[2 * step - 1, :-step] = apart
        squares = squares.T.contiguous()
        squares.numpy().sort(axis=1)
        best[order] = best[order].minimum(squares[:, rank - 1])
    return best.sqrt()
