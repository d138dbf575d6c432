"""The classic network rewritten as one chain of padded layers, which is what the tuned kernels run.

Each layer reads the one before it, then perhaps a side input, and all but the last end in a ReLU:

    trunk layers   side: the encoded position, at the first layer and where it rejoins
    head           side: the density noise, then the encoded view direction
                   unit 0 is the density, and the rest lead to the colour
    last           the three colour logits

The feature layer has no activation, so it is multiplied into the view layer beforehand and costs
nothing per sample. The rewriting is ordinary torch, so autograd carries gradients back through it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.kernels.types import REJOIN_LAYER, FieldOutput, Linear, Network

NO_SIDE, POSITION, VIEW = range(3)
ALIGN = 32  # of the widths. It suits tensor cores and AMX tiles.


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
    """Return the chain, and each layer's [outputs, hidden + side] weight followed by its bias."""
    layers: list[tuple[Tensor, Tensor, Tensor, int]] = []  # hidden weight, side weight, bias, side kind
    encoded = network.trunk[0].weight.shape[1]
    for index, (weight, bias) in enumerate(network.trunk):
        side = encoded if index in (0, REJOIN_LAYER) else 0
        layers.append((weight[:, side:], weight[:, :side], bias, POSITION if side else NO_SIDE))

    inner, direction, last = _colour_branch(network)
    head = Linear(*map(torch.cat, zip(network.density, inner, strict=True)))
    view_weight = torch.block_diag(direction.new_ones(1, 1), direction)  # the noise reaches the density alone
    layers.append((head.weight, view_weight, head.bias, VIEW))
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
    """Return the head's colour units, their weights for the encoded direction, and the last layer."""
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


def chain_gradient(output: FieldOutput, d_density: Tensor, d_colour: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [M] samples that have a gradient, and the [M, 4] gradients of their logits and density."""
    gradient = torch.cat([d_colour * output.colour * (1 - output.colour), d_density[:, None]], dim=1)
    live = ((output.density != 0) & (gradient != 0).any(dim=1)).nonzero()[:, 0]
    return live, gradient[live]


class Store(NamedTuple):
    """Activations of many samples, each a contiguous [rows, width] matrix."""

    sides: dict[int, Tensor]
    outputs: list[Tensor]

    def rows(self, start: int, count: int) -> "Store":
        part = slice(start, start + count)
        return Store({kind: side[part] for kind, side in self.sides.items()}, [y[part] for y in self.outputs])

    def matrices(self) -> list[Tensor]:
        return [*self.sides.values(), *self.outputs]


class Products:
    """Runs a chain's matrix products, forward and backward, on one block of samples."""

    def __init__(
        self, chain: Chain, tensors: Sequence[Tensor], dtype: torch.dtype, emulate: bool = False
    ) -> None:
        """`emulate` multiplies in float32 and rounds, for a CPU that lacks `dtype`."""
        self.chain, self.dtype, self.emulate, self.device = chain, dtype, emulate, tensors[0].device
        cast = [tensor.detach().to(dtype, copy=True) for tensor in tensors]
        head_weight, head_bias = tensors[-4].detach(), tensors[-3].detach()
        self._for_density = head_weight[0, : chain.links[-2].hidden].clone(), head_bias[:1].clone()
        pairs = list(zip(cast[::2], chain.links, strict=True))
        self.hidden_weights = [weight[:, : link.hidden].contiguous() for weight, link in pairs]
        self.side_weights = [weight[:, link.hidden :].contiguous() for weight, link in pairs]
        self.biases = cast[1::2]
        self._sides = {link.side_kind: link.side for link in chain.links if link.side_kind != NO_SIDE}
        self._widths = [*self._sides.values(), *(link.outputs for link in chain.links)]
        self.row_length = sum(self._widths)  # activations for each sample

    def store(self, memory: Tensor) -> Store:
        rows = len(memory) // self.row_length
        parts = [part.view(rows, -1) for part in memory.split([rows * width for width in self._widths])]
        return Store(dict(zip(self._sides, parts, strict=False)), parts[len(self._sides) :])

    def forward(self, block: Store) -> Tensor:
        """Fill in the outputs. Returns the [rows] densities before their noise and ReLU, in float32."""
        for index, (link, y) in enumerate(zip(self.chain.links, block.outputs, strict=True)):
            factors = [(block.sides[link.side_kind], self.side_weights[index].T)] if link.side else []
            factors += [(block.outputs[index - 1], self.hidden_weights[index].T)] if link.hidden else []
            start, has_relu = self.biases[index], index < len(block.outputs) - 1
            if has_relu and len(factors) == 1 and not self.emulate and self.device.type != "mps":
                torch._addmm_activation(start, *factors[0], out=y)  # cuBLAS applies it without another pass
                continue
            for a, b in factors:
                start = self._product(a, b, start, y)
            if has_relu:
                y.relu_()
        weight, bias = self._for_density
        return torch.addmv(bias, block.outputs[-3].float(), weight)

    def backward(self, block: Store, upstream: Tensor, grads: list[Tensor]) -> None:
        """Add the gradient for [rows, 4] `upstream` to `grads`."""
        links = self.chain.links
        dy = F.pad(upstream[:, :3], (0, links[-1].outputs - 3)).to(self.dtype)
        for index in reversed(range(len(links))):
            link, x = links[index], block.outputs[index - 1]
            grads[2 * index + 1] += dy.sum(dim=0, dtype=torch.float32)
            if link.side:
                grads[2 * index][:, link.hidden :] += self._product(dy.T, block.sides[link.side_kind])
            if link.hidden:
                grads[2 * index][:, : link.hidden] += self._product(dy.T, x)
                dx = self._product(dy, self.hidden_weights[index])
                dy = torch.ops.aten.threshold_backward(dx, x, 0)  # ReLU's backward, in one pass
            if index == len(links) - 1:
                dy[:, 0] = upstream[:, 3]  # the density is unit 0 of the head

    def _product(self, a: Tensor, b: Tensor, plus: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if self.emulate:
            exact = a.float() @ b.float() + (0 if plus is None else plus.float())
            return exact.to(a.dtype) if out is None else out.copy_(exact)
        return torch.mm(a, b) if plus is None else torch.addmm(plus, a, b, out=out)
