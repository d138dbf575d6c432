"""The positional encoding and the network of the NeRF paper, on every sample that they are given."""

from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.compute.work import Work
from nerfkit.rays.samples import FieldOutput, Samples

from .types import REJOIN_LAYER, Network


def encoded_width(coordinates: int, octaves: int) -> int:
    return coordinates * (1 + 2 * octaves)


def encode(x: Tensor, octaves: int) -> Tensor:
    """Return the [N, C * (1 + 2 * octaves)] positional encoding of [N, C]: x, sin x, cos x, sin 2x, cos 2x, ..."""
    scales = 2.0 ** torch.arange(octaves, dtype=x.dtype, device=x.device)
    angles = x[:, None, :] * scales[:, None]  # [N, octaves, C]
    waves = torch.stack([angles.sin(), angles.cos()], dim=2)  # [N, octaves, 2, C]
    return torch.cat([x, waves.flatten(1)], dim=1)


def query_network(
    network: Network, samples: Samples, work: Work, opaque: float = inf, dtype: torch.dtype = torch.float32
) -> FieldOutput:
    """Return each sample's density and colour. One behind an optical thickness above `opaque` is hidden."""
    with torch.autocast(samples.points.device.type, dtype, enabled=dtype != torch.float32):
        raw_density, logits = _evaluate(network, samples)
    density = F.relu(raw_density.to(samples.noise.dtype) + samples.noise)
    if opaque < inf:
        density = density * (_thickness_before(density.detach(), samples) <= opaque)
    colour = torch.sigmoid(logits.to(density.dtype)) * (density != 0)[:, None]

    count, flops = len(density), network.flops
    work.forward(count, flops)
    if density.requires_grad:
        density.register_hook(lambda _: work.backward(count, flops))
    return FieldOutput(density, colour)


def _evaluate(network: Network, samples: Samples) -> tuple[Tensor, Tensor]:
    hidden = position = encode(samples.points, network.position_octaves)
    for index, layer in enumerate(network.trunk):
        if index == REJOIN_LAYER:
            hidden = torch.cat([position, hidden], dim=1)
        hidden = F.linear(hidden, *layer).relu_()  # [N, W]
    raw_density = F.linear(hidden, *network.density)[:, 0]
    if network.feature is not None and network.view is not None:
        views = encode(samples.views, network.view_octaves).repeat_interleave(samples.counts, dim=0)
        hidden = torch.cat([F.linear(hidden, *network.feature), views], dim=1)
        hidden = F.linear(hidden, *network.view).relu_()  # [N, W / 2]
    return raw_density, F.linear(hidden, *network.colour)


def _thickness_before(density: Tensor, samples: Samples) -> Tensor:
    longest = int(samples.counts.max()) if len(density) else 0
    present = torch.arange(longest, device=density.device) < samples.counts[:, None]  # [R, longest]
    thickness = density.new_zeros(present.shape).masked_scatter(present, density * samples.lengths)
    return F.pad(thickness.cumsum(dim=1), (1, 0))[:, :-1][present]
