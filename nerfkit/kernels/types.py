"""What the kernels of the classic model take and give, and the types that all kernels share.

N  samples, packed ray after ray and near to far      R  rays
C  coordinates of a sample: 3, or 4 with its depth    W  width of the network    S  samples on each ray
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from nerfkit.cameras.rays import Rays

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


class Samples(NamedTuple):
    """Points at which to evaluate a network. The tuned kernels give none of these a gradient."""

    points: Tensor  # [N, C]
    lengths: Tensor  # [N] the stretch of its ray that each sample stands for
    noise: Tensor  # [N] added to the density before its ReLU
    counts: Tensor  # [R] samples on each ray, int64; may be 0
    views: Tensor  # [R, 3] unit directions


class FieldOutput(NamedTuple):
    """Samples' densities and colours. One that has no density, or is hidden, is 0 in both and passes no gradient."""

    density: Tensor  # [N]
    colour: Tensor  # [N, 3]


class RaySamples(NamedTuple):
    """Rays with the same number of samples each, in the coordinates of the field."""

    rays: Rays
    views: Tensor  # [R, 3] unit directions
    depths: Tensor  # [R, S] near to far
    kept: Tensor  # [R, S] bool. The other samples are in empty space, and are not evaluated.
    noise: Tensor  # [R, S] added to the density before its ReLU


class Composited(NamedTuple):
    """The result of volume rendering. Only `colour` and `weights` have a gradient on every backend."""

    colour: Tensor  # [R, 3] over black
    weights: Tensor  # [R, S]
    density: Tensor  # [R, S]
    valid: Tensor | None = None  # [R] bool, if some rays' samples may not have fitted a fixed buffer


class Sight(NamedTuple):
    """What rays see."""

    colour: Tensor  # [..., 3] over the background
    opacity: Tensor  # [...] from 0 to 1
    depth: Tensor  # [...] in lengths of the ray's direction, and 0 where the opacity is 0


@dataclass
class Work:
    """Running totals of what the networks really evaluated."""

    samples: int = 0
    flops: int = 0
    rays: int = 0  # trained on
    dropped: int = 0  # rays left out of the loss, because their samples did not fit a step's buffers
    gpu_s: float = 0.0  # that a GPU spent on its own share of the steps, where the host's clock cannot tell

    def forward(self, samples: int, flops_each: int) -> None:
        self.samples += samples
        self.flops += samples * flops_each

    def backward(self, samples: int, flops_each: int) -> None:
        self.flops += 2 * samples * flops_each


Kernel = Callable[[Network, Samples, Work], FieldOutput]


def split_evenly(rays: range, parts: int) -> list[range]:
    """Split `rays` into this many nearly equal parts, none of them empty."""
    ends = [rays.start + len(rays) * part // max(1, parts) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(ends) if stop > start]
