"""Volume rendering along rays, and the distortion loss.

R  rays      S  samples on each, near to far, padded with zeros
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_weights(density: Tensor, lengths: Tensor) -> Tensor:
    """Turn [R, S] densities and lengths into [R, S] weights: the chance that the ray ends in each interval."""
    thickness = density * lengths
    return transmittance(thickness) * -torch.expm1(-thickness)


def transmittance(thickness: Tensor) -> Tensor:
    """Return the [R, S] transmittance in front of each sample, from [R, S] optical thicknesses."""
    # Shifted, not `cumsum - thickness`: a last interval of 1e10 would swallow the sum.
    return torch.exp(-F.pad(thickness[:, :-1].cumsum(dim=1), (1, 0)))


def composite(weights: Tensor, colour: Tensor) -> Tensor:
    """Blend [R, S, 3] colours by their [R, S] weights into [R, 3] colours over black."""
    return (weights[..., None] * colour).sum(dim=1)


def middle(weights: Tensor, places: Tensor) -> Tensor:
    """Return the [R] mean of [R, S] places over the middle half of each ray's weight, or 0 if it has none.

    Haze in front of a surface, or a far wall behind its edge, would drag a plain mean. A median would move in jumps.
    """
    passed = F.pad(weights.cumsum(dim=1), (1, 0))
    total = passed[:, -1:]
    shares = passed.clamp(0.25 * total, 0.75 * total).diff(dim=1)
    return (shares * places).sum(dim=1) / shares.sum(dim=1).clamp(min=1e-12)


def distortion(weights: Tensor, steps: Tensor) -> Tensor:
    """Return the [R] distortion loss of Mip-NeRF 360, for [R, S] weights at [R, S] steps.

    It sums, over all pairs of samples, their distance times both their weights. So it is least when a ray's colour
    comes from one surface.
    """
    moments = weights * steps
    return 2 * (moments * weights.cumsum(dim=1) - weights * moments.cumsum(dim=1)).sum(dim=1)
