"""A ReLU's backward pass, which also adds up its result for the bias, so that nothing has to read it again."""

import torch
import triton.language as tl
from torch import Tensor

from nerfkit.compute.triton_language import Ptr, kernel, programs

from .. import chain

_ROWS, _COLUMNS = tl.constexpr(256), tl.constexpr(chain.ALIGN)


def backward(gradient: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Do as `products.relu_backward` does, in place. Both are contiguous, with a multiple of ALIGN columns."""
    rows, width = gradient.shape
    sums = gradient.new_empty(programs(rows, _ROWS), width, dtype=torch.float32)
    strips = programs(width, _COLUMNS)
    _relu_backward[(len(sums) * strips,)](gradient, outputs, sums, rows, strips, num_warps=8)
    return gradient, sums


@kernel
def _relu_backward(gradient: Ptr, outputs: Ptr, sums: Ptr, count: tl.int32, strips: tl.int32) -> None:
    # Neighbouring programs take neighbouring strips of the same rows, which share cache lines.
    block, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    rows, columns = block * _ROWS + tl.arange(0, _ROWS)[:, None], tl.arange(0, _COLUMNS)[None, :]
    places = (rows.to(tl.int64) * strips + strip) * _COLUMNS + columns
    live = rows < count
    grad = tl.where(tl.load(outputs + places, live, 0.0) > 0, tl.load(gradient + places, live, 0.0), 0.0)
    tl.store(gradient + places, grad, live)
    tl.store(sums + tl.program_id(0) * _COLUMNS + columns, tl.sum(grad.to(tl.float32), 0, keep_dims=True))
