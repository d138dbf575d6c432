"""Unbiased estimates of what a training ray sees and of its gradient, from few samples.

A ray stops by Russian roulette. Once its transmittance T is below `min_transmittance`, it goes on with a probability
of T over that, and counts as having `min_transmittance` left. The sample at which it stops takes all of it. A fixed
cut-off would show the background through the rest, and so reward every sample for being denser.

The roulette is played twice, once for the pixel and once for its derivatives. A loss's gradient is a product of the
two, and is unbiased only if their errors are independent.

Every sample up to the stop is coloured. Only some are kept for the backward pass, each with a probability that follows
its weight, by which its derivatives are then divided.

R  rays      S  samples on each, near to far, padded with zeros
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..types import DISTORTION, OPACITY, ROULETTE_SLOTS, STEP_SUM, Marching


class Estimate(NamedTuple):
    rendered: Tensor  # [R, RENDERED_COLUMNS], without MIDDLE
    is_kept: Tensor  # [R, S] bool. The next two mean something only where it is set.
    weights: Tensor  # [R, S] the derivative of the ray's colour by the sample's
    jacobian: Tensor  # [R, S, GRADIENT_COLUMNS] those of the ray's columns by the sample's log density


def roulette_thresholds(jitter: Tensor, marching: Marching) -> Tensor:
    """Return the [R, 2] transmittances at which rays stop, from the low bits of their [R, 2] jitter."""
    return ((jitter * ROULETTE_SLOTS).frac() + 0.5 / ROULETTE_SLOTS) * marching.min_transmittance


def estimate(
    thickness: Tensor, colours: Tensor, steps: Tensor, jitter: Tensor, marching: Marching
) -> Estimate:
    """Composite [R, S] optical thicknesses, [R, S, 3] colours and [R, S] steps, and choose the samples to keep."""
    exact = torch.exp(-F.pad(thickness.cumsum(dim=1), (1, 0)))  # in front of each sample, and behind the last
    stops = roulette_thresholds(jitter, marching).T[..., None]  # [2, R, 1]
    for_pixel, for_gradient = exact.clamp(min=marching.min_transmittance) * (exact > stops)
    seen, weights = -for_pixel.diff(dim=1), -for_gradient.diff(dim=1)
    front, behind = for_gradient[:, :-1], for_gradient[:, 1:]

    # Each column is a weighted sum of these. The last is twice the weighted distance to the samples in front.
    distances = 2 * (steps * seen.cumsum(dim=1) - (seen * steps).cumsum(dim=1))
    values = torch.dstack([colours, torch.ones_like(steps), steps, distances])
    passed = (weights[..., None] * values).cumsum(dim=1)
    rendered = torch.column_stack([(seen[..., None] * values[..., :-1]).sum(dim=1), passed[:, -1, -1]])

    # Systematic sampling: the chances are added up along the ray, and whichever completes a whole number is kept.
    chances = (torch.maximum(front * -torch.expm1(-thickness), weights) / marching.min_weight).clamp(max=1)
    is_kept = torch.column_stack([jitter[:, 1], chances]).cumsum(dim=1).floor().diff(dim=1) > 0
    inverse = 1 / chances.clamp(min=1e-12)

    # A denser sample shows more of its own values, and less of those behind it.
    hidden = passed[:, -1:] - passed
    scale = torch.where(behind > 0, thickness * inverse, 0)
    jacobian = scale[..., None] * (behind[..., None] * values - hidden)
    # The distortion has a sample's distance to those behind it too.
    opacity, step_sum = rendered[:, OPACITY, None], rendered[:, STEP_SUM, None]
    jacobian[..., DISTORTION] += step_sum * jacobian[..., OPACITY] - opacity * jacobian[..., STEP_SUM]
    jacobian[..., DISTORTION] *= 2

    columns = rendered, torch.zeros_like(opacity), is_kept.sum(dim=1), torch.ones_like(opacity)
    return Estimate(torch.column_stack(columns), is_kept, weights * inverse, jacobian)
