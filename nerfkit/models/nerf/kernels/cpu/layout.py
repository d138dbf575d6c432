"""Where a chain's weights and activations lie in memory.

A weight matrix is cut into panels of PANEL outputs, each stored [inputs + 1, PANEL] with the bias last. The lists of
activations, which `tiles` describes, lie one after another in slabs that the threads take as they need them.
"""

import functools
import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nerfkit.compute.buffers import aligned
from nerfkit.compute.structs import by_pointer

from ..chain import Chain
from .tiles import PANEL, ROWS, SLOTS

# The columns of `ChainPlan.table`. The first four are those of a `ChainLink`, and the last counts numbers.
HIDDEN, SIDE, OUTPUTS, SIDE_KIND, WEIGHT_AT = range(5)

HELD, BLOCK = 24, 48
"""The forward pass works on this many rays at once, and takes this many of their tiles through each layer in turn."""
BACKWARD_BLOCK, GROUP = 96, 8
"""The backward pass takes this many tiles through each layer, and this many share each part of its work."""


class ChainPlan(NamedTuple):
    table: np.ndarray  # [layers, 5]
    size: int  # numbers in the packed weights
    packing: int  # numbers in an element of the weights and the lists: 1 in float32, and 2 in bfloat16
    longest: int  # elements in a list, at most
    slab: int  # elements in a slab, which holds the lists of any BLOCK tiles


class Buffers(NamedTuple):
    """A thread's working memory."""

    dense: np.ndarray  # [ROWS, stride] float32: one tile's outputs
    pairs: np.ndarray  # [longest]
    sides: np.ndarray  # [BLOCK, 2, ROWS, stride of the sides] float32: the encoded positions and views
    results: np.ndarray  # [BLOCK, ROWS, 4] float32: the logits and the density
    rays: np.ndarray  # [HELD, 2] int64: each active ray, and its next sample
    thickness: np.ndarray  # [HELD] optical, so far
    tiles: np.ndarray  # [BLOCK, 3] int64: each tile's number, its ray's place in `rays`, and its first sample
    gradients: np.ndarray  # [BACKWARD_BLOCK, longest] lists
    counts: np.ndarray  # [BACKWARD_BLOCK] int64: their entries
    expanded: np.ndarray  # [GROUP, ROWS, stride]
    marks: np.ndarray  # [2, stride] int32: the outputs and the inputs of a layer that a GROUP uses
    columns: np.ndarray  # [2, 2 stride] int32: where those inputs are in `compacted`, and scratch memory
    compacted: np.ndarray  # [stride, stride + PANEL] their weights


@functools.cache
def new_plan(chain: Chain, dtype: torch.dtype) -> ChainPlan:
    table, size = [], 0
    packing = 4 // dtype.itemsize
    for link in chain.links:
        table.append((*link, size))
        size += (link.hidden + link.side + 1) * link.outputs
    lengths = [(link.hidden + link.side + 2) * SLOTS // packing for link in chain.links]
    return by_pointer(
        ChainPlan(np.array(table, np.int64), size, packing, max(lengths), (BLOCK + 1) * sum(lengths))
    )


def own_scratch(plan: ChainPlan) -> Buffers:
    """Return the calling thread's working memory, which it keeps for the next pass."""
    widest = plan.table.max(axis=0).tolist()
    return _scratch(threading.get_ident(), widest[OUTPUTS], widest[SIDE], plan.longest, plan.packing)


@functools.lru_cache(maxsize=512)
def _scratch(thread: int, widest: int, widest_side: int, longest: int, packing: int) -> Buffers:
    stride = widest | 16  # an odd count of cache lines uses every cache set
    kind = np.float32 if packing == 1 else np.int32
    buffers = Buffers(
        dense=aligned((ROWS, stride), np.float32),
        pairs=aligned((longest,), kind),
        sides=aligned((BLOCK, 2, ROWS, widest_side), np.float32),
        results=aligned((BLOCK, ROWS, 4), np.float32),
        rays=aligned((HELD, 2), np.int64),
        thickness=aligned((HELD,), np.float64),
        tiles=aligned((BLOCK, 3), np.int64),
        gradients=aligned((BACKWARD_BLOCK, longest), kind),
        counts=aligned((BACKWARD_BLOCK,), np.int64),
        expanded=aligned((GROUP, ROWS, max(widest, widest_side) | 16), kind),
        marks=aligned((2, stride), np.int32),
        columns=aligned((2, 2 * stride), np.int32),
        compacted=aligned((stride, (widest + PANEL) // packing | 16), kind),
    )
    return by_pointer(buffers)


@functools.cache
def packed_places(chain: Chain, places: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the `places` of `as_chain` in the order of the packed weights, for the forward and the backward pass.

    The latter has each layer's [outputs, hidden] matrix, at the same offset.
    """
    forward, backward = [], []
    numbers = places.numpy()
    for hidden, side, outputs, _ in chain.links:
        size = outputs * (hidden + side)
        weight, bias, numbers = (
            numbers[:size].reshape(outputs, -1),
            numbers[size : size + outputs],
            numbers[size + outputs :],
        )
        forward.append(
            np.column_stack([weight, bias]).reshape(-1, PANEL, hidden + side + 1).transpose(0, 2, 1).ravel()
        )
        backward.append(np.pad(weight[:, :hidden].ravel(), (0, (side + 1) * outputs)))
    return np.concatenate(forward), np.concatenate(backward)


def as_elements(numbers: Tensor) -> np.ndarray:
    """Return a NumPy view as the tiles take it: float32 as it is, and bfloat16 as pairs in int32."""
    return (numbers if numbers.dtype == torch.float32 else numbers.view(torch.int32)).numpy()
