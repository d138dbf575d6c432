"""What the kernels take and give.

N  samples, packed ray after ray and near to far      R  rays
C  coordinates of a sample: 3, or 4 with its depth    W  width of the network
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

REJOIN_LAYER = 5
"""The index of the trunk layer that is given the encoded position a second time."""


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor  # [outputs]


@dataclass(frozen=True)
class Network:
    """The weights of one classic NeRF network. `reference.network` defines what they compute."""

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
        """Operations in the dense products for one sample, forward. Backward is twice as many."""
        layers = (*self.trunk, self.density, self.feature, self.view, self.colour)
        return 2 * sum(layer.weight.numel() for layer in layers if layer is not None)


class Samples(NamedTuple):
    """Points to shade. The tuned kernels give none of these a gradient."""

    points: Tensor  # [N, C]
    lengths: Tensor  # [N] the stretch of its ray that each sample stands for
    noise: Tensor  # [N] added to the density before its ReLU
    counts: Tensor  # [R] samples on each ray, int64; may be 0
    views: Tensor  # [R, 3] unit directions


class Shaded(NamedTuple):
    """A sample that has no density, or is hidden, is 0 in both, and passes no gradient on."""

    density: Tensor  # [N]
    colour: Tensor  # [N, 3]


@dataclass
class Work:
    """Running totals of what the networks really evaluated."""

    samples: int = 0
    flops: int = 0
    rays: int = 0  # trained on

    def forward(self, samples: int, flops_each: int) -> None:
        self.samples += samples
        self.flops += samples * flops_each

    def backward(self, samples: int, flops_each: int) -> None:
        self.flops += 2 * samples * flops_each


Kernel = Callable[[Network, Samples, Work], Shaded]
