"""The positional encoding of the NeRF paper."""

import torch
from torch import Tensor


def encoded_width(coordinates: int, octaves: int) -> int:
    return coordinates * (1 + 2 * octaves)


def encode(x: Tensor, octaves: int) -> Tensor:
    """[N, C] -> [N, C * (1 + 2 * octaves)]: x, sin x, cos x, sin 2x, cos 2x, sin 4x, ..."""
    scales = 2.0 ** torch.arange(octaves, dtype=x.dtype, device=x.device)
    angles = x[:, None, :] * scales[:, None]  # [N, octaves, C]
    waves = torch.stack([angles.sin(), angles.cos()], dim=2)  # [N, octaves, 2, C]
    return torch.cat([x, waves.flatten(1)], dim=1)
