"""The multiresolution hash encoding.

Each level is a body-centred cubic lattice, which divides space into equal tetrahedra. A point blends the
four corners of its tetrahedron, where a cubic lattice would need eight.

N  points      L  levels
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.kernels.hash_types import CORNERS, ENCODED, HashNet


def locate(net: HashNet, points: Tensor) -> tuple[Tensor, Tensor]:
    """[N, 3] -> [N, L, 4] entries of the table, and their [N, L, 4] weights."""
    x, y, z = (points[:, None] * net.scales[:, None]).unbind(dim=2)
    # In these coordinates the lattice is the integers, and each unit cube holds six tetrahedra: one for
    # each order in which its three axes can be walked, from the near corner to the far one.
    skewed = torch.stack([y + z, x + z, x + y], dim=2)
    whole = skewed.detach().floor()
    rest, order = (skewed - whole).sort(dim=2, descending=True)
    multipliers, shift, first = net.hashing.long().split([3, 1, 1], dim=1)
    walk = multipliers.expand_as(order).gather(2, order).cumsum(dim=2)
    hashes = (whole.long() * multipliers).sum(dim=2, keepdim=True) + F.pad(walk, (1, 0))
    return ((hashes & 0xFFFFFFFF) >> shift) + first, F.pad(rest, (1, 0), value=1) - F.pad(rest, (0, 1))


def blend(table: Tensor, corners: Tensor, shares: Tensor) -> Tensor:
    """-> [N, ENCODED], level after level."""
    bags = corners.reshape(-1, CORNERS), shares.reshape(-1, CORNERS)
    return F.embedding_bag(bags[0], table, per_sample_weights=bags[1], mode="sum").view(-1, ENCODED)
