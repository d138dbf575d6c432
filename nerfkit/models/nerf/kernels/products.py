"""The matrix products of the classic network's chain, through torch, on any device and in any precision."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .chain import NO_SIDE, Chain

ReluBackward = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# With this, cuBLAS applies the ReLU without another pass. It is private, so a torch that drops it only loses that gain.
_ADDMM_RELU = getattr(torch, "_addmm_activation", None)


def relu_backward(gradient: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return a ReLU's [rows, width] gradient for its inputs, and some rows whose sum is that of all its rows."""
    gradient = torch.ops.aten.threshold_backward(gradient, outputs, 0)
    return gradient, gradient.sum(dim=0, keepdim=True, dtype=torch.float32)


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

    def __init__(self, chain: Chain, flat: Tensor, dtype: torch.dtype, emulate: bool = False) -> None:
        """`flat` is from `as_flat_chain`. `emulate` multiplies in float32 and rounds, for a CPU that lacks `dtype`."""
        self.chain = chain
        self.dtype, self.device = dtype, flat.device
        self.emulate = emulate
        self._fuses_relu = not emulate and flat.device.type != "mps"
        self._cast = flat.detach().to(dtype)
        self.hidden_weights, self.side_weights, self.biases = self._views(self._cast)
        hidden_weights, _, biases = self._views(flat.detach())
        self._for_density = hidden_weights[-2][0], biases[-2][:1]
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
            start = self.biases[index]
            has_relu = index < len(block.outputs) - 1
            if has_relu and len(factors) == 1 and self._fuses_relu and _ADDMM_RELU:
                _ADDMM_RELU(start, *factors[0], out=y)
                continue
            for a, b in factors:
                start = self._product(a, b, start, y)
            if has_relu:
                y.relu_()
        weight, bias = self._for_density
        return torch.addmv(bias, block.outputs[-3].float(), weight)

    def backward(self, block: Store, upstream: Tensor, through_relu: ReluBackward = relu_backward) -> Tensor:
        """Return the float32 gradient of `flat`, for [rows, 4] `upstream`."""
        links = self.chain.links
        gradient = torch.empty_like(self._cast)
        for_hidden, for_side, _ = self._views(gradient)
        dy = F.pad(upstream[:, :3], (0, links[-1].outputs - 3)).to(self.dtype)
        summands = [dy]  # of each bias's gradient, from the last
        for index in reversed(range(len(links))):
            link = links[index]
            x = block.outputs[index - 1]
            if link.side:
                self._product(dy.T, block.sides[link.side_kind], out=for_side[index])
            if link.hidden:
                self._product(dy.T, x, out=for_hidden[index])
                dy, rows = through_relu(self._product(dy, self.hidden_weights[index]), x)
                summands.append(rows)
            if index == len(links) - 1:
                dy[:, 0] = upstream[:, 3]  # the density is unit 0 of the head
                summands[-1] = dy
        gradient = gradient.float()
        for rows, for_bias in zip(reversed(summands), self._views(gradient)[2], strict=True):
            torch.sum(rows, dim=0, dtype=torch.float32, out=for_bias)
        return gradient

    def _views(self, flat: Tensor) -> tuple[list[Tensor], ...]:
        """Return the layers' hidden weights, their side weights and their biases."""
        links = self.chain.links
        sizes = [size for link in links for size in (link.outputs * (link.hidden + link.side), link.outputs)]
        parts = flat.split(sizes)
        hidden, side = [], []
        for link, weight in zip(links, parts[::2], strict=True):
            hidden.append(weight.view(link.outputs, -1)[:, : link.hidden])
            side.append(weight.view(link.outputs, -1)[:, link.hidden :])
        return hidden, side, list(parts[1::2])

    def _product(self, a: Tensor, b: Tensor, plus: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if self.emulate:
            exact = a.float() @ b.float() + (0 if plus is None else plus.float())
            return exact.to(a.dtype) if out is None else out.copy_(exact)
        if out is not None and not out.is_contiguous():  # not every device can write a product there
            return out.copy_(self._product(a, b, plus))
        return torch.mm(a, b, out=out) if plus is None else torch.addmm(plus, a, b, out=out)
