"""The weights of the classic model's network, as its kernels take them. W is the network's width."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from nerfkit.compute.work import Work
from nerfkit.rays.samples import FieldOutput, Samples

REJOIN_LAYER = 5
"""The index of the trunk layer that is given the encoded position a second time."""


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor  # [outputs]


@dataclass(frozen=True)
class Network:
    """The weights of one classic NeRF network. `reference` defines what they compute."""

    trunk: tuple[Linear, ...]
    density: Linear  # W -> 1
    feature: Linear | None  # W -> W, with no activation; None without view directions
    view: Linear | None  # W + encoded direction -> W / 2; None without view directions
    colour: Linear  # -> 3
    position_octaves: int
    view_octaves: int

    @property
    def coordinates(self) -> int:
        return self.trunk[0].weight.shape[1] // (1 + 2 * self.position_octaves)

    @property
    def flops(self) -> int:
        """Return the operations in the dense products for one sample, forward. Backward takes twice as many."""
        return 2 * sum(layer.weight.numel() for layer in self.layers())

    def layers(self) -> list[Linear]:
        return [*self.trunk, *filter(None, (self.density, self.feature, self.view, self.colour))]

    def tensors(self) -> list[Tensor]:
        """Return the weights and biases, in the order of a field's parameters."""
        return [tensor for layer in self.layers() for tensor in layer]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Network":
        def each(layer: Any) -> Any:
            return layer and Linear(*map(change, layer))

        heads = {name: each(getattr(self, name)) for name in ("density", "feature", "view", "colour")}
        return replace(self, trunk=tuple(map(each, self.trunk)), **heads)


Kernel = Callable[[Network, Samples, Work], FieldOutput]

# The self-test's names for the Triton kernels whose twins can run in their place.
LOOKUP_CHECK = "the occupancy lookup"
RESAMPLING_CHECK = "resampling"
ENCODING_CHECK = "the positional encoding"
RELU_CHECK = "ReLU's backward pass"
REPLACEABLE = LOOKUP_CHECK, RESAMPLING_CHECK, ENCODING_CHECK, RELU_CHECK
