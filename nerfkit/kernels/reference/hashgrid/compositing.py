"""Choosing the samples that count, and blending them.

R  rays      S  samples on each, near to far, padded with zeros
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.kernels.hash_types import Marching
from nerfkit.kernels.reference.compositing import sample_weights


def thin(thickness: Tensor, phases: Tensor, marching: Marching) -> Tensor:
    """[R, S] optical thicknesses, [R] in [0, 1) -> [R, S], most of them 0.

    Samples behind the place where the light runs out are dropped. Faint ones are added up along the ray,
    and whichever completes `least_weight` stands for them all. With a random phase that is unbiased, so a
    faint sample gets its gradient on average, and costs a colour and a backward pass only now and then.
    """
    light = torch.exp(-F.pad(thickness[:, :-1].cumsum(dim=1), (1, 0)))
    units = light * thickness / marching.least_weight
    is_faint = units < 1
    passed = torch.cat([phases[:, None], torch.where(is_faint, units, 0)], dim=1).cumsum(dim=1).floor()
    merged = torch.where(passed.diff(dim=1) > 0, marching.least_weight / light, 0)
    return torch.where(light <= marching.least_light, 0, torch.where(is_faint, merged, thickness))


def composite(thickness: Tensor, colours: Tensor, backgrounds: Tensor) -> tuple[Tensor, Tensor]:
    """[R, S], [R, S, 3], [R, 3] -> [R, 3] colours, and the samples' [R, S] weights."""
    weights = sample_weights(thickness, torch.ones_like(thickness))
    left = torch.exp(-thickness.sum(dim=1, keepdim=True))
    return (weights[..., None] * colours).sum(dim=1) + left * backgrounds, weights


def spread(weights: Tensor, steps: Tensor) -> Tensor:
    """[R, S], [R, S] -> [R]: the sum over all pairs of samples of their distance times both their weights.

    It is least when a ray's colour comes from one surface. This is the distortion loss of Mip-NeRF 360.
    """
    moments = weights * steps
    return 2 * (moments * weights.cumsum(dim=1) - weights * moments.cumsum(dim=1)).sum(dim=1)
