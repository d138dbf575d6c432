"""The classic network rewritten as one chain of padded layers, which is what the tuned kernels run.

Each layer reads the one before it, then perhaps a side input, and all but the last end in a ReLU:

    trunk layers   side: the encoded position, at the first layer and where it rejoins
    head           side: the density noise, then the encoded view direction
                   unit 0 is the density, and the rest lead to the colour
    last           the three colour logits

The feature layer has no activation, so it is multiplied into the view layer beforehand and costs
nothing per sample. The rewriting is ordinary torch, so autograd carries gradients back through it.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.rays.samples import FieldOutput

from .types import REJOIN_LAYER, Linear, Network

NO_SIDE, POSITION, VIEW = range(3)
ALIGN = 32  # of the widths. It suits tensor cores and AMX tiles.
Matmul = Callable[[Tensor, Tensor], Tensor]


class ChainLink(NamedTuple):
    """The shape of one layer. Widths include their zero padding."""

    hidden: int
    side: int
    outputs: int
    side_kind: int


class Chain(NamedTuple):
    links: tuple[ChainLink, ...]
    position_octaves: int
    view_octaves: int
    flops: int  # of the original network, for one sample


def as_chain(
    network: Network, align: int, matmul: Matmul = torch.matmul
) -> tuple[Chain, list[Tensor], Tensor]:
    """Return the chain, the parts that its numbers come from, and the int32 place of each of those.

    The numbers are each layer's [outputs, hidden + side] weight followed by its bias. A place counts through 0, 1, and
    then the flattened parts.
    """
    parts = _parts(network, matmul)
    links, _, places = _places(tuple(part.shape for part in parts), parts[0].device, align)
    return _chain(network, links), parts, places


def as_flat_chain(network: Network) -> tuple[Chain, Tensor]:
    """Return the chain under ALIGN, and its numbers. On a GPU it takes few launches."""
    parts = _parts(network, torch.matmul)
    links, constants, places = _places(tuple(part.shape for part in parts), parts[0].device, ALIGN)
    joined = torch.cat([constants, *(part.flatten() for part in parts)])
    return _chain(network, links), joined.index_select(0, places)


def _chain(network: Network, links: tuple[ChainLink, ...]) -> Chain:
    view_octaves = 0 if network.view is None else network.view_octaves
    return Chain(links, network.position_octaves, view_octaves, network.flops)


@functools.cache
@torch.inference_mode(False)
def _places(
    shapes: tuple[torch.Size, ...], device: torch.device, align: int
) -> tuple[tuple[ChainLink, ...], Tensor, Tensor]:
    """Return the links, the numbers 0 and 1, and where each of the chain's numbers is among those two and the parts."""
    sizes = [2, *map(math.prod, shapes)]
    constants, *numbered = torch.arange(sum(sizes), dtype=torch.int32, device=device).split(sizes)
    links, tensors = _arranged(list(map(Tensor.view, numbered, shapes)), align)
    return links, constants.float(), torch.cat([each.flatten() for each in tensors])


def _parts(network: Network, matmul: Matmul) -> list[Tensor]:
    inner, direction, last = _colour_branch(network, matmul)
    return [*itertools.chain(*network.trunk, network.density, inner, last), direction]


def _arranged(parts: list[Tensor], align: int) -> tuple[tuple[ChainLink, ...], list[Tensor]]:
    """Return the chain's links and tensors. This only moves the parts' numbers, and adds zeros and a one."""
    *trunk, density, inner, last = map(Linear, parts[:-1:2], parts[1::2])
    direction = parts[-1]
    layers: list[tuple[Tensor, Tensor, Tensor, int]] = []  # hidden weight, side weight, bias, side kind
    for index, (weight, bias) in enumerate(trunk):
        side = trunk[0].weight.shape[1] if index in (0, REJOIN_LAYER) else 0
        layers.append((weight[:, side:], weight[:, :side], bias, POSITION if side else NO_SIDE))

    head = Linear(*map(torch.cat, zip(density, inner, strict=True)))
    view_weight = torch.block_diag(direction.new_ones(1, 1), direction)  # the noise reaches the density alone
    layers.append((head.weight, view_weight, head.bias, VIEW))
    layers.append((F.pad(last.weight, (1, 0)), last.weight[:, :0], last.bias, NO_SIDE))

    links, tensors = [], []
    for hidden_weight, side_weight, bias, kind in layers:
        hidden_weight, side_weight = _padded(hidden_weight, align), _padded(side_weight, align)
        links.append(ChainLink(hidden_weight.shape[1], side_weight.shape[1], len(hidden_weight), kind))
        weight = hidden_weight if kind == NO_SIDE else torch.cat([hidden_weight, side_weight], dim=1)
        tensors += [weight, _padded(bias, align)]
    return tuple(links), tensors


def _colour_branch(network: Network, matmul: Matmul) -> tuple[Linear, Tensor, Linear]:
    """Return the head's colour units, their weights for the encoded direction, and the last layer."""
    if network.feature is None or network.view is None:
        # The logits come straight from the trunk, and pass the head's ReLU as relu(x) - relu(-x).
        weight, bias = network.colour
        eye = torch.eye(3, dtype=weight.dtype, device=weight.device)
        inner = Linear(torch.cat([weight, -weight]), torch.cat([bias, -bias]))
        return inner, weight.new_zeros(6, 3), Linear(torch.cat([eye, -eye], dim=1), bias.new_zeros(3))
    width = len(network.feature.weight)
    mix, direction = network.view.weight[:, :width], network.view.weight[:, width:]
    inner = Linear(matmul(mix, network.feature.weight), mix @ network.feature.bias + network.view.bias)
    return inner, direction, network.colour


def _padded(tensor: Tensor, align: int) -> Tensor:
    padding = [amount for size in reversed(tensor.shape) for amount in (0, -size % align)]
    return F.pad(tensor, padding) if any(padding) else tensor


def chain_gradient(output: FieldOutput, d_density: Tensor, d_colour: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [M] samples that have a gradient, and the [M, 4] gradients of their logits and density."""
    gradient = torch.cat([d_colour * output.colour * (1 - output.colour), d_density[:, None]], dim=1)
    live = ((output.density != 0) & (gradient != 0).any(dim=1)).nonzero()[:, 0]
    return live, gradient[live]
