"""Choosing pixels for the classic model."""

import torch
from torch import Tensor

from nerfkit.kernels.classic_types import Window
from nerfkit.kernels.reference.random import shuffled


def window_places(window: Window, count: int) -> Tensor:
    """[count] places among all the images' pixels."""
    chosen = shuffled(torch.arange(count) + window.position, window.size, window.key)
    return window.start + chosen // window.columns * window.stride + chosen % window.columns
