"""The network of the NeRF paper."""

from dataclasses import dataclass

import torch
from torch import nn

from nerfkit.fields.init import initialise_trunk
from nerfkit.kernels import REJOIN_LAYER, Linear, Network, encoded_width

# A ReLU density that falls below zero everywhere never gets a gradient again. From random weights
# the first few steps can do that, so the density starts as an even fog.
_FOG = 0.1


@dataclass(frozen=True)
class FieldShape:
    depth: int = 8
    width: int = 256
    position_octaves: int = 10
    view_octaves: int = 4
    use_views: bool = True
    coordinates: int = 3  # 4 when the depth along the ray is an input too


class ClassicField(nn.Module):
    def __init__(self, shape: FieldShape, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.shape = shape
        width, position = shape.width, encoded_width(shape.coordinates, shape.position_octaves)
        inputs = [position] + [width + position * (index == REJOIN_LAYER) for index in range(1, shape.depth)]
        trunk = [nn.Linear(count, width) for count in inputs]
        self.trunk = nn.ModuleList(trunk)
        self.density = nn.Linear(width, 1)
        self.feature = nn.Linear(width, width) if shape.use_views else None
        view = encoded_width(3, shape.view_octaves)
        self.view = nn.Linear(width + view, width // 2) if shape.use_views else None
        self.colour = nn.Linear(width // 2 if shape.use_views else width, 3)
        initialise_trunk(trunk, shape.coordinates, generator)
        for layer in filter(None, (self.feature, self.view, self.colour)):
            nn.init.xavier_uniform_(layer.weight, generator=generator)
            nn.init.zeros_(layer.bias)
        self.reset_density()

    @property
    def is_fog(self) -> bool:
        """Whether the density is still the same everywhere."""
        return not self.density.weight.any()

    def reset_density(self, fog: float = _FOG) -> None:
        """Fill space with even fog, so that every sample has a gradient."""
        nn.init.zeros_(self.density.weight)
        nn.init.constant_(self.density.bias, fog)

    def network(self) -> Network:
        """The live parameters, as the kernels take them."""
        return Network(
            trunk=tuple(map(_linear, self.trunk)),
            density=_linear(self.density),
            feature=None if self.feature is None else _linear(self.feature),
            view=None if self.view is None else _linear(self.view),
            colour=_linear(self.colour),
            position_octaves=self.shape.position_octaves,
            view_octaves=self.shape.view_octaves,
        )


def _linear(layer: nn.Module) -> Linear:
    return Linear(layer.get_parameter("weight"), layer.get_parameter("bias"))
