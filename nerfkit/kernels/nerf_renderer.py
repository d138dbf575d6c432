"""Volume rendering of rays that have the same number of samples each, as the classic model's do.

R  rays      S  samples on each
"""

import sys
from collections.abc import Callable

import torch

from nerfkit.kernels.reference import sampling
from nerfkit.kernels.reference.compositing import composite, sample_weights
from nerfkit.kernels.types import Composited, FieldOutput, Kernel, Network, RaySamples, Samples, Work


class NerfRenderer:
    """One backend's kernels for the classic model. Here only the network is a kernel, and the rest is torch."""

    has_fixed_shapes = False  # True if no shape may depend on the data, so that a CUDA graph can replay it

    def __init__(self, kernel: Kernel, work: Work, most_samples: int = sys.maxsize) -> None:
        """`kernel` is fastest when it is given at most `most_samples` at once."""
        self.kernel, self.work, self.most_samples = kernel, work, most_samples
        self.occupied, self.resample = sampling.occupied, sampling.importance_depths

    def query(self, network: Network, samples: Samples) -> FieldOutput:
        """Return densities and colours, which are differentiable in the network's weights."""
        return self.kernel(network, samples, self.work)

    def render(self, network: Network, samples: RaySamples, level: int) -> Composited:
        """Render with the coarse network, whose `level` is 0, or the fine one."""
        return render_samples(lambda packed: self.query(network, packed), samples, network.coordinates)


def render_samples(
    field: Callable[[Samples], FieldOutput],
    samples: RaySamples,
    coordinates: int = 3,
    last_interval: float = sampling.ENDLESS,
) -> Composited:
    """Evaluate `field` at the kept samples, and composite them. A fourth coordinate is the sample's depth."""
    rays, views, depths, kept, noise = samples
    points, lengths = rays.at(depths), sampling.interval_lengths(depths, rays.directions, last_interval)
    if coordinates == 4:
        points = torch.cat([points, depths[..., None]], dim=2)
    slots = kept.reshape(-1).nonzero()[:, 0]  # the packed samples' places in [R * S]
    packed = [table.flatten(0, 1).index_select(0, slots) for table in (points, lengths, noise)]
    output = field(Samples._make([*packed, kept.sum(dim=1), views]))
    density = depths.new_zeros(kept.numel()).index_copy(0, slots, output.density).view(kept.shape)
    colour = depths.new_zeros(kept.numel(), 3).index_copy(0, slots, output.colour).view(*kept.shape, 3)
    weights = sample_weights(density, lengths)
    return Composited(composite(weights, colour), weights, density)
