"""The classic networks as a card trains them: master weights in one buffer, and padded copies for cuBLAS."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nerfkit.kernels.chain import as_chain
from nerfkit.kernels.products import ALIGN, Products
from nerfkit.kernels.types import Network


class Networks:
    def __init__(self, networks: Sequence[Network], dtype: torch.dtype) -> None:
        """The networks' parameters become views of `values`."""
        self._networks, self._dtype = networks, dtype
        self.parameters = [tensor for network in networks for tensor in network.tensors()]
        self.values = self.flat([parameter.detach() for parameter in self.parameters])
        self.gradient = torch.zeros_like(self.values)
        for parameter, view in zip(self.parameters, self.views(self.values), strict=True):
            parameter.data = view
        with torch.no_grad():
            chains = [as_chain(network, ALIGN) for network in networks]
        self.products = [Products(*chain, dtype) for chain in chains]
        self.sums = [[torch.zeros_like(tensor) for tensor in tensors] for _, tensors in chains]

    @staticmethod
    def flat(tensors: Sequence[Tensor]) -> Tensor:
        """[rows, 8]"""
        joined = torch.cat([tensor.flatten() for tensor in tensors])
        return torch.nn.functional.pad(joined, (0, -len(joined) % 8)).view(-1, 8)

    def views(self, flat: Tensor) -> list[Tensor]:
        sizes = [parameter.numel() for parameter in self.parameters]
        parts = flat.view(-1)[: sum(sizes)].split(sizes)
        return [part.view(parameter.shape) for part, parameter in zip(parts, self.parameters, strict=True)]

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the weights for the products, and clear the sums of their gradients."""
        for network, products, sums in zip(self._networks, self.products, self.sums, strict=True):
            fresh = Products(*as_chain(network, ALIGN), self._dtype)
            for target, source in zip(products.weights(), fresh.weights(), strict=True):
                target.copy_(source)
            torch._foreach_zero_(sums)

    def collect(self) -> None:
        """Carry the sums back through the padding and the folded layer, into `gradient`."""
        gradients: list[Tensor] = []
        for network, sums in zip(self._networks, self.sums, strict=True):
            # Leaves of their own, which no earlier backward pass has tied to another stream.
            own = network.map(lambda tensor: tensor.detach().requires_grad_())
            with torch.enable_grad():
                tensors = as_chain(own, ALIGN)[1]
            live = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
            gradients += torch.autograd.grad(
                [tensors[n] for n in live], own.tensors(), [sums[n] for n in live]
            )
        self.gradient.copy_(self.flat(gradients))
