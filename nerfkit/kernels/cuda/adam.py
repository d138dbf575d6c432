"""Sparse Adam for a hash table, decided wholly on the GPU."""

import torch
import triton.language as tl
from torch import Tensor

from nerfkit.kernels import hash_types
from nerfkit.kernels.adam import SparseAdam
from nerfkit.kernels.cuda.language import Ptr, kernel, programs

_ROW, _BLOCK = tl.constexpr(hash_types.FEATURES), tl.constexpr(128)
_BETA1, _BETA2, _EPSILON_SQUARED = map(tl.constexpr, (*hash_types.BETAS, hash_types.EPSILON**2))


class TritonSparseAdam(SparseAdam):
    is_capturable = True

    def grad_norm(self) -> Tensor:
        # A sum for each block. An atomic sum would differ in its last bits from rank to rank.
        sums = self.values.new_empty(programs(len(self.values), _BLOCK))
        _squares[(len(sums),)](self.gradient, self.touched, sums, len(self.values))
        return sums.sum().sqrt()

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        terms, count = torch.cat([rate, factor, is_finite.float()]), len(self.values)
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
    places, means = rows * _ROW + columns, moments + (rows - start) * 2 * _ROW + columns
    mine = live & (rows >= start) & (rows < stop) & (tl.load(terms + 2 + 0 * rows) != 0)
    grad = tl.load(gradient + places, mine, 0.0) * tl.load(terms + 1)
    mean = tl.load(means, mine, 0.0) * _BETA1 + grad * (1 - _BETA1)
    square = tl.load(means + _ROW, mine, 0.0) * _BETA2 + grad * grad * (1 - _BETA2)
    value = tl.load(values + places, mine, 0.0) - tl.load(terms) * mean / tl.sqrt(square + _EPSILON_SQUARED)
    tl.debug_barrier()  # several threads read each mark, and one clears it
    tl.store(values + places, value, mine)
    tl.store(means, mean, mine)
    tl.store(means + _ROW, square, mine)
    tl.store(gradient + places, 0.0, live)
    tl.store(touched + rows, 0, live)
