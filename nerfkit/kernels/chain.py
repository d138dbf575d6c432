"""The classic network rewritten as one chain of padded layers, which is what the tuned kernels run.

Each layer reads the one before it, then perhaps a side input, and all but the last end in a ReLU:

    trunk layers   side: the encoded position, at the first layer and where it rejoins
    head           side: the density noise, then the encoded view direction
                   unit 0 is the density, and the rest lead to the colour
    last           the three colour logits

The feature layer has no activation, so it is multiplied into the view layer beforehand and costs
nothing per sample. The rewriting is ordinary torch, so autograd carries gradients back through it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.kernels.types import REJOIN_LAYER, Linear, Network, Shaded

NO_SIDE, POSITION, VIEW = range(3)


class Link(NamedTuple):
    """The shape of one layer. Widths include their zero padding."""

    hidden: int
    side: int
    outputs: int
    side_kind: int


class Chain(NamedTuple):
    links: tuple[Link, ...]
    position_octaves: int
    view_octaves: int
    flops: int  # of the network as it was, for one sample


def as_chain(network: Network, align: int) -> tuple[Chain, list[Tensor]]:
    """The chain, and each layer's [outputs, hidden + side] weight followed by its bias."""
    layers: list[tuple[Tensor, Tensor, Tensor, int]] = []  # hidden weight, side weight, bias, side kind
    encoded = network.trunk[0].weight.shape[1]
    for index, (weight, bias) in enumerate(network.trunk):
        side = encoded if index in (0, REJOIN_LAYER) else 0
        layers.append((weight[:, side:], weight[:, :side], bias, POSITION if side else NO_SIDE))

    inner, direction, last = _colour_branch(network)
    layers.append(
        (
            torch.cat([network.density.weight, inner.weight]),
            torch.block_diag(direction.new_ones(1, 1), direction),  # the noise reaches the density alone
            torch.cat([network.density.bias, inner.bias]),
            VIEW,
        )
    )
    layers.append((F.pad(last.weight, (1, 0)), last.weight[:, :0], last.bias, NO_SIDE))

    links, tensors = [], []
    for hidden_weight, side_weight, bias, kind in layers:
        hidden_weight, side_weight = _padded(hidden_weight, align), _padded(side_weight, align)
        links.append(Link(hidden_weight.shape[1], side_weight.shape[1], len(hidden_weight), kind))
        weight = hidden_weight if kind == NO_SIDE else torch.cat([hidden_weight, side_weight], dim=1)
        tensors += [weight, _padded(bias, align)]
    view_octaves = 0 if network.view is None else network.view_octaves
    return Chain(tuple(links), network.position_octaves, view_octaves, network.flops), tensors


def _colour_branch(network: Network) -> tuple[Linear, Tensor, Linear]:
    """The head's colour units, their weights for the encoded direction, and the last layer."""
    if network.feature is None or network.view is None:
        # The logits come straight from the trunk, and pass the head's ReLU as relu(x) - relu(-x).
        weight, bias = network.colour
        eye = torch.eye(3, dtype=weight.dtype, device=weight.device)
        inner = Linear(torch.cat([weight, -weight]), torch.cat([bias, -bias]))
        return inner, weight.new_zeros(6, 3), Linear(torch.cat([eye, -eye], dim=1), bias.new_zeros(3))
    width = len(network.feature.weight)
    mix, direction = network.view.weight[:, :width], network.view.weight[:, width:]
    inner = Linear(mix @ network.feature.weight, mix @ network.feature.bias + network.view.bias)
    return inner, direction, network.colour


def _padded(tensor: Tensor, align: int) -> Tensor:
    padding = [amount for size in reversed(tensor.shape) for amount in (0, -size % align)]
    return F.pad(tensor, padding) if any(padding) else tensor


def chain_gradient(shaded: Shaded, d_density: Tensor, d_colour: Tensor) -> tuple[Tensor, Tensor]:
    """The [M] samples that have a gradient, and the [M, 4] gradients of their logits and density."""
    gradient = torch.cat([d_colour * shaded.colour * (1 - shaded.colour), d_density[:, None]], dim=1)
    live = ((shaded.density != 0) & (gradient != 0).any(dim=1)).nonzero()[:, 0]
    return live, gradient[live]
