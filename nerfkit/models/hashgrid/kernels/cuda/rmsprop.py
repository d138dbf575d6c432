"""Sparse RMSprop for a hash table, which never waits for the GPU."""

import torch
import triton.language as tl
from torch import Tensor

from nerfkit.compute.triton_language import Ptr, kernel, programs

from .. import types
from ..optimizers import SparseRmsprop

_ROW = tl.constexpr(types.FEATURES)
_BLOCK = tl.constexpr(128)
_BETA, _EPSILON_SQUARED = tl.constexpr(types.BETA), tl.constexpr(types.EPSILON**2)


class TritonSparseRmsprop(SparseRmsprop):
    is_capturable = True

    def grad_norm(self) -> Tensor:
        # A sum for each block. An atomic sum would differ in its last bits from rank to rank.
        sums = self.values.new_empty(programs(len(self.values), _BLOCK))
        _squares[(len(sums),)](self.gradient, self.touched, sums, len(self.values))
        return sums.sum().sqrt()

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        terms = torch.cat([rate, factor, is_finite.float()])
        count = len(self.values)
        tensors = self.values, self.gradient, self.touched, self.moments, terms
        _update[(programs(count, _BLOCK),)](*tensors, count, self.owned.start, self.owned.stop)


@kernel
def _squares(gradient: Ptr, touched: Ptr, sums: Ptr, count: tl.int32) -> None:
    rows = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)[:, None]
    live = tl.load(touched + rows, rows < count, 0) != 0
    grad = tl.load(gradient + rows * _ROW + tl.arange(0, _ROW)[None, :], live, 0.0)
    tl.store(sums + tl.program_id(0), tl.sum(grad * grad))


@kernel
def _update(
    values: Ptr,
    gradient: Ptr,
    touched: Ptr,
    moments: Ptr,
    terms: Ptr,
    count: tl.int32,
    start: tl.int32,
    stop: tl.int32,
) -> None:
    rows, columns = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)[:, None], tl.arange(0, _ROW)[None, :]
    live = tl.load(touched + rows, rows < count, 0) != 0
    places, squares = rows * _ROW + columns, moments + (rows - start)
    mine = live & (rows >= start) & (rows < stop) & (tl.load(terms + 2 + 0 * rows) != 0)
    grad = tl.load(gradient + places, mine, 0.0) * tl.load(terms + 1)
    square = tl.load(squares, mine, 0.0) * _BETA + tl.sum(grad * grad, 1)[:, None] * ((1 - _BETA) / _ROW)
    value = tl.load(values + places, mine, 0.0) - tl.load(terms) * grad / tl.sqrt(square + _EPSILON_SQUARED)
    tl.debug_barrier()  # several threads read each mark and mean square, and one writes it
    tl.store(values + places, value, mine)
    tl.store(squares, square, mine)
    tl.store(gradient + places, 0.0, live)
    tl.store(touched + rows, 0, live)
