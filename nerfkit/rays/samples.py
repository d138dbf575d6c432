"""Samples along rays, and volume rendering of a field at them.

R  rays      S  samples on each      N  samples, packed ray after ray and near to far
C  coordinates of a sample: 3, or 4 with its depth
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.rays import sampling
from nerfkit.rays.compositing import composite, sample_weights


class Samples(NamedTuple):
    """Points at which to evaluate a network. The tuned kernels give none of these a gradient."""

    points: Tensor  # [N, C]
    lengths: Tensor  # [N] the stretch of its ray that each sample stands for
    noise: Tensor  # [N] added to the density before its ReLU
    counts: Tensor  # [R] samples on each ray, int64; may be 0
    views: Tensor  # [R, 3] unit directions


class FieldOutput(NamedTuple):
    """Samples' densities and colours. One that has no density, or is hidden, is 0 in both and passes no gradient."""

    density: Tensor  # [N]
    colour: Tensor  # [N, 3]


class RaySamples(NamedTuple):
    """Rays with the same number of samples each, in the coordinates of the field."""

    rays: Rays
    views: Tensor  # [R, 3] unit directions
    depths: Tensor  # [R, S] near to far
    kept: Tensor  # [R, S] bool. The other samples are in empty space, and are not evaluated.
    noise: Tensor  # [R, S] added to the density before its ReLU


class Composited(NamedTuple):
    """The result of volume rendering. Only `colour` and `weights` have a gradient on every backend."""

    colour: Tensor  # [R, 3] over black
    weights: Tensor  # [R, S]
    density: Tensor  # [R, S]
    valid: Tensor | None = None  # [R] bool, if some rays' samples may not have fitted a fixed buffer


def render_samples(
    field: Callable[[Samples], FieldOutput],
    samples: RaySamples,
    coordinates: int = 3,
    last_interval: float = sampling.LAST_INTERVAL,
) -> Composited:
    """Evaluate `field` at the kept samples, and composite them. A fourth coordinate is the sample's depth."""
    rays, views, depths, kept, noise = samples
    points = rays.at(depths)
    lengths = sampling.interval_lengths(depths, rays.directions, last_interval)
    if coordinates == 4:
        points = torch.cat([points, depths[..., None]], dim=2)
    slots = kept.reshape(-1).nonzero()[:, 0]  # the packed samples' places in [R * S]
    packed = [table.flatten(0, 1).index_select(0, slots) for table in (points, lengths, noise)]
    output = field(Samples._make([*packed, kept.sum(dim=1), views]))
    density = depths.new_zeros(kept.numel()).index_copy(0, slots, output.density).view(kept.shape)
    colour = depths.new_zeros(kept.numel(), 3).index_copy(0, slots, output.colour).view(*kept.shape, 3)
    weights = sample_weights(density, lengths)
    return Composited(composite(weights, colour), weights, density)
