"""First weights for the trunk that already look like trained ones: sparse, and smooth in space.

In a trained NeRF about a fifth of the ReLUs are on, and neighbouring samples switch on the same ones.
The usual initialisation starts with half of them on, at random from sample to sample. Starting
sparse and smooth learns as fast or faster, and the CPU kernels, which skip zeros, do about half the work.
"""

import math
from statistics import NormalDist

import torch
from torch import Tensor, nn

_LEAST_SHARE, _LEAST_UNITS = 0.2, 50  # that are on; a narrow layer cannot spare as many
_GAIN = 0.8  # of each layer; Adam's steps have a fixed size, so smaller weights move faster
_OCTAVE_FALL = 0.6  # each octave's weights, against those of the one below


@torch.no_grad()
def initialise_trunk(trunk: list[nn.Linear], coordinates: int, generator: torch.Generator | None) -> None:
    """A layer's inputs are the encoded position, the layer before, or the two in that order."""
    width, encoded = trunk[0].weight.shape
    share = min(0.5, max(_LEAST_SHARE, _LEAST_UNITS / width))
    # For z ~ N(-shift, 1), which is positive that often: the mean and the mean square of relu(z).
    shift = NormalDist().inv_cdf(1 - share)
    mean = NormalDist().pdf(shift) - shift * share
    square = share - shift * mean

    for index, layer in enumerate(trunk):
        side = encoded if index == 0 else layer.in_features - width
        layer.weight.normal_(generator=generator)
        layer.bias.fill_(-shift if index == 0 else 0)
        if side:
            layer.weight[:, :side] *= _position_scales(encoded, coordinates) * (
                0.5 * _GAIN**index if index else 1
            )
        if index:
            # The shift comes from the weights' mean, not from a bias, so it holds at any scale of input.
            hidden = layer.weight[:, side:]
            hidden.mul_(_GAIN / math.sqrt(width * square)).sub_(_GAIN * shift / (width * mean))


def _position_scales(encoded: int, coordinates: int) -> Tensor:
    """[encoded] deviations that give a sum of variance about 1: a sine's mean square is a half."""
    octave = (torch.arange(encoded) // coordinates - 1).clamp(min=0) // 2
    scales = _OCTAVE_FALL**octave
    return scales * math.sqrt(2) / scales.norm()
