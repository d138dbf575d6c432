"""Emission and absorption along a ray.

R  rays      S  samples on each, near to far
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_weights(density: Tensor, lengths: Tensor) -> Tensor:
    """[R, S], [R, S] -> [R, S]: the chance that the ray ends in each sample's interval."""
    thickness = density * lengths
    # Shifted, not `cumsum - thickness`: a last interval of 1e10 would swallow the sum.
    before = F.pad(thickness[:, :-1].cumsum(dim=1), (1, 0))
    return torch.exp(-before) * -torch.expm1(-thickness)


def composite(weights: Tensor, colour: Tensor, background: float) -> Tensor:
    """[R, S], [R, S, 3] -> [R, 3]: the colour seen in front of a grey level."""
    return (weights[..., None] * colour).sum(dim=1) + background * (1 - weights.sum(dim=1, keepdim=True))


def middle(weights: Tensor, places: Tensor) -> Tensor:
    """[R, S], [R, S] -> [R]: the mean place of the middle half of each ray's weight, or 0 if it has none.

    Haze in front of a surface, or a far wall behind its edge, would drag a plain mean. A median would move in jumps.
    """
    passed = F.pad(weights.cumsum(dim=1), (1, 0))
    total = passed[:, -1:]
    shares = passed.clamp(0.25 * total, 0.75 * total).diff(dim=1)
    return (shares * places).sum(dim=1) / shares.sum(dim=1).clamp(min=1e-12)
