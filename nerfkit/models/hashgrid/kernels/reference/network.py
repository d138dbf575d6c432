"""The multiresolution hash encoding, and the density and colour networks.

Each level is a body-centred cubic lattice, which divides space into equal tetrahedra. A point blends the
four corners of its tetrahedron, where a cubic lattice would need eight.

N  points      L  levels
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..types import CORNERS, DENSITY_DEPTH, LOGIT_LIMIT, TUNED, HashNet, HashShape, matrices


def locate(net: HashNet, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [N, L, 4] entries of the table around [N, 3] points, and their [N, L, 4] weights."""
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
    """Return the [N, L x features] features, level after level, from what `locate` gives."""
    bags, weights = corners.reshape(-1, CORNERS), shares.reshape(-1, CORNERS)
    blended = F.embedding_bag(bags, table, per_sample_weights=weights, mode="sum")
    return blended.view(len(corners), corners.shape[1] * table.shape[1])


def density(weights: Tensor, features: Tensor, shape: HashShape = TUNED) -> tuple[Tensor, Tensor]:
    """Turn what `blend` gives into [N] logarithms of density, and [N, GEOMETRY], whose first column they are."""
    geometry = _chain(matrices(weights, shape)[:DENSITY_DEPTH], features)
    logits = geometry[:, 0]
    # The gradient passes the clamp, so that a saturated sample can come back.
    return logits.detach().clamp(-LOGIT_LIMIT, LOGIT_LIMIT) + (logits - logits.detach()), geometry


def colour(weights: Tensor, geometry: Tensor, views: Tensor, shape: HashShape = TUNED) -> Tensor:
    """Return the [N, 3] colours for [N, GEOMETRY] features and [N, VIEW] encoded directions."""
    logits = _chain(matrices(weights, shape)[DENSITY_DEPTH:], torch.cat([geometry, views], dim=1))
    return logits[:, :3].sigmoid()


def encode_view(directions: Tensor) -> Tensor:
    """Turn [N, 3] directions into [N, VIEW] real spherical harmonics of degrees 0 to 3, each at most about 1."""
    x, y, z = F.normalize(directions, dim=1).unbind(dim=1)
    xx, yy, zz = x * x, y * y, z * z
    second = [2 * x * y, 2 * y * z, 2 * x * z, xx - yy, 1.5 * zz - 0.5]
    third = [x * (xx - 3 * yy), y * (3 * xx - yy), 5 * x * y * z, 2.5 * z * (xx - yy), z * (2.5 * zz - 1.5)]
    third += [x * (3.75 * zz - 0.75), y * (3.75 * zz - 0.75)]
    return torch.stack([torch.ones_like(x), x, y, z, *second, *third], dim=1)


def _chain(layers: list[Tensor], values: Tensor) -> Tensor:
    for matrix in layers[:-1]:
        values = (values @ matrix).relu()
    return values @ layers[-1]
