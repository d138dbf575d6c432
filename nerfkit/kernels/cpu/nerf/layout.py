"""Where a chain's weights and activations lie in memory.

A sample's activations are one row: every layer's input in turn, then the logits. A weight matrix is
cut into panels of PANEL outputs, each stored [inputs, PANEL], so that one panel stays in the L1 cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nerfkit.kernels.chain import Chain
from nerfkit.kernels.cpu.nerf.tiles import PANEL

# The columns of `Layout.table`. The first four are those of a `Link`; the rest are offsets in floats.
HIDDEN, SIDE, OUTPUTS, SIDE_KIND, INPUT_AT, WEIGHT_AT, BIAS_AT = range(7)


class Layout(NamedTuple):
    table: np.ndarray  # [layers, 7]
    row: int  # floats in a sample's row
    size: int  # floats in the packed weights


def plan(chain: Chain) -> Layout:
    table, row, size = [], 0, 0
    for link in chain.links:
        inputs = link.hidden + link.side
        table.append((*link, row, size, size + inputs * link.outputs))
        row += inputs
        size += (inputs + 1) * link.outputs
    row += chain.links[-1].outputs
    # An odd number of cache lines, so that rows use every cache set.
    return Layout(np.array(table, np.int64), row | 16, size)


def unpacked(packed: Tensor, layout: Layout) -> list[Tensor]:
    """Return views of each layer's weight, as [outputs / PANEL, PANEL, inputs], and its bias."""
    views = []
    for _, _, outputs, _, _, weight_at, bias_at in layout.table.tolist():
        views.append(packed[weight_at:bias_at].view(outputs // PANEL, -1, PANEL).transpose(1, 2))
        views.append(packed[bias_at : bias_at + outputs])
    return views


def pack(tensors: Sequence[Tensor], layout: Layout) -> Tensor:
    """Return the weights and biases, packed for the forward pass."""
    packed = torch.empty(layout.size)
    for view, tensor in zip(unpacked(packed, layout), tensors, strict=True):
        view.copy_(tensor.reshape(view.shape))
    return packed


def pack_transposed(tensors: Sequence[Tensor], layout: Layout) -> Tensor:
    """Return the weights, packed for the backward pass as panels of PANEL hidden inputs, at the same offsets."""
    packed = torch.empty(layout.size)
    for weight, (hidden, _, outputs, _, _, at, _) in zip(tensors[::2], layout.table.tolist(), strict=True):
        panels = weight[:, :hidden].reshape(outputs, hidden // PANEL, PANEL).transpose(0, 1)
        packed[at : at + hidden * outputs].view(panels.shape).copy_(panels)
    return packed
