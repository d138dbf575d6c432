"""A chain's layers as torch's matrix products, which reach the matrix units of cuBLAS and oneDNN."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.kernels.chain import NO_SIDE, Chain

ALIGN = 32  # of the widths. It suits tensor cores and AMX tiles.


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
    """A chain's products on one block of samples."""

    def __init__(
        self, chain: Chain, tensors: Sequence[Tensor], dtype: torch.dtype, emulate: bool = False
    ) -> None:
        """`emulate` multiplies in float32 and rounds, for a CPU that lacks `dtype`."""
        self.chain, self.dtype, self.emulate, self.device = chain, dtype, emulate, tensors[0].device
        cast = [tensor.detach().to(dtype, copy=True) for tensor in tensors]
        self._for_density = (
            tensors[-4].detach()[0, : chain.links[-2].hidden].clone(),
            tensors[-3].detach()[:1].clone(),
        )
        pairs = list(zip(cast[::2], chain.links, strict=True))
        self.hidden_weights = [weight[:, : link.hidden].contiguous() for weight, link in pairs]
        self.side_weights = [weight[:, link.hidden :].contiguous() for weight, link in pairs]
        self.biases = cast[1::2]
        self._sides = {link.side_kind: link.side for link in chain.links if link.side_kind != NO_SIDE}
        self._widths = [*self._sides.values(), *(link.outputs for link in chain.links)]

    @property
    def row_length(self) -> int:
        return sum(self._widths)

    def weights(self) -> list[Tensor]:
        return [*self.hidden_weights, *self.side_weights, *self.biases, *self._for_density]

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
