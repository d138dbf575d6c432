"""The network of the NeRF paper.

In a trained NeRF about a fifth of the ReLUs are on, and neighbouring samples switch on the same ones.
The usual initialisation starts with half of them on, at random from sample to sample. Starting
sparse and smooth learns as fast or faster, and the CPU kernels, which skip zeros, do about half the work.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn

from .kernels.reference import encoded_width
from .kernels.types import REJOIN_LAYER, Linear, Network

LEVEL_NAMES = "coarse", "fine"  # of the networks, in checkpoints too
# A ReLU density that falls below zero everywhere never gets a gradient again. From random weights
# the first few steps can do that, so the density starts the same everywhere.
_INITIAL_DENSITY = 0.1
_MIN_SHARE, _MIN_UNITS = 0.2, 50  # that are on; a narrow layer cannot spare as many
_GAIN = 0.8  # of each layer; Adam's steps have a fixed size, so smaller weights move faster
_OCTAVE_FALL = 0.6  # each octave's weights, against those of the one below


@dataclass(frozen=True)
class FieldShape:
    depth: int = 8
    width: int = 256
    position_octaves: int = 10
    view_octaves: int = 4
    use_views: bool = True
    coordinates: int = 3  # 4 when the depth along the ray is an input too


class NerfField(nn.Module):
    def __init__(self, shape: FieldShape, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.shape = shape
        width = shape.width
        position = encoded_width(shape.coordinates, shape.position_octaves)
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
    def is_uniform(self) -> bool:
        """Whether the density is still the same everywhere."""
        return not self.density.weight.any()

    def reset_density(self, density: float = _INITIAL_DENSITY) -> None:
        """Fill space with an even density, so that every sample has a gradient."""
        nn.init.zeros_(self.density.weight)
        nn.init.constant_(self.density.bias, density)

    def network(self) -> Network:
        """Return the live parameters, as the kernels take them."""
        return Network(
            trunk=tuple(map(_linear, self.trunk)),
            density=_linear(self.density),
            feature=None if self.feature is None else _linear(self.feature),
            view=None if self.view is None else _linear(self.view),
            colour=_linear(self.colour),
            position_octaves=self.shape.position_octaves,
            view_octaves=self.shape.view_octaves,
        )


def _linear(layer: Any) -> Linear:
    return Linear(layer.weight, layer.bias)


@torch.no_grad()
def initialise_trunk(trunk: list[nn.Linear], coordinates: int, generator: torch.Generator | None) -> None:
    """Draw the first weights. A layer's inputs are the encoded position, the layer before, or the two in that order."""
    width, encoded = trunk[0].weight.shape
    share = min(0.5, max(_MIN_SHARE, _MIN_UNITS / width))
    # For z ~ N(-shift, 1), which is positive that often: the mean and the mean square of relu(z).
    shift = NormalDist().inv_cdf(1 - share)
    mean = NormalDist().pdf(shift) - shift * share
    square = share - shift * mean

    for index, layer in enumerate(trunk):
        side = encoded if index == 0 else layer.in_features - width
        layer.weight.normal_(generator=generator)
        layer.bias.fill_(-shift if index == 0 else 0)
        if side:
            gain = 0.5 * _GAIN**index if index else 1
            layer.weight[:, :side] *= _position_scales(encoded, coordinates) * gain
        if index:
            # The shift comes from the weights' mean, not from a bias, so it holds at any scale of input.
            hidden = layer.weight[:, side:]
            hidden.mul_(_GAIN / math.sqrt(width * square)).sub_(_GAIN * shift / (width * mean))


def _position_scales(encoded: int, coordinates: int) -> Tensor:
    """Return [encoded] deviations that give a sum of variance about 1. A sine's mean square is a half."""
    octave = (torch.arange(encoded) // coordinates - 1).clamp(min=0) // 2
    scales = _OCTAVE_FALL**octave
    return scales * math.sqrt(2) / scales.norm()
