"""The sparse Adam step, which never waits for the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.compute.triton_language import Ptr, Val, constants, kernel, programs

from .. import types as t
from ..optimizer import SparseAdam

_BLOCK = tl.constexpr(32)
_ROW, _REST, _LOG_SCALE, _QUATERNION, _LOGIT, _DC = constants(t, "ROW REST LOG_SCALE QUATERNION LOGIT DC")
_PARAMETERS, _AGE, _PIXEL, _MAX_LOGIT, _MAX_REST_STEP = constants(
    t, "PARAMETERS AGE PIXEL MAX_LOGIT MAX_REST_STEP"
)
_BETA_1, _BETA_2, _EPSILON = constants(t, "BETA_1 BETA_2 EPSILON")
_SCALE_DECAY, _OPACITY_DECAY, _REST_DECAY = constants(t, "SCALE_DECAY OPACITY_DECAY REST_DECAY")


class TritonSparseAdam(SparseAdam):
    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        terms = torch.cat([rate * self.rates.to(rate.device, non_blocking=True), factor, is_finite.float()])
        count = len(self.moments)
        _update[(programs(count, _BLOCK),)](*self.gaussians, *self.gradients, self.moments, terms, count)


@kernel
def _update(
    rows: Ptr, rest: Ptr, gradient: Ptr, rest_gradient: Ptr, moments: Ptr, terms: Ptr, count: tl.int32
) -> None:
    """`terms` has the rate of each column, the gradient's factor, and whether the step is finite."""
    index = (tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)[:, None]).to(tl.int64)
    columns, wide = tl.arange(0, _ROW)[None, :], tl.arange(0, 4 * _ROW)[None, :]
    places, rest_places = index * _ROW + columns, index * _REST + wide
    exists = index < count
    given = tl.load(gradient + places, exists, 0.0)
    rest_given = tl.load(rest_gradient + rest_places, exists & (wide < _REST), 0.0)
    nonzero = tl.sum((given != 0).to(tl.int32), 1, keep_dims=True) + tl.sum(
        (rest_given != 0).to(tl.int32), 1, keep_dims=True
    )
    is_seen = nonzero > 0
    factor = tl.load(terms + _ROW + _REST)
    moves = is_seen & (tl.load(terms + _ROW + _REST + 1 + 0 * index) != 0)

    means = moments + index * (2 * _ROW) + columns
    mean, square = tl.load(means, moves, 0.0), tl.load(means + _ROW, moves, 0.0)
    is_parameter = columns < _PARAMETERS
    share = tl.maximum(1.0 / (_column(square, _AGE) + 1.0), 1.0 - _BETA_2)
    pixel = _column(square, _PIXEL)
    scaled = given * factor
    mean = tl.where(is_parameter, mean + (scaled - mean) * (1.0 - _BETA_1), mean + given)
    square = tl.where(
        is_parameter, square + (scaled * scaled - square) * share, square + (columns == _AGE).to(tl.float32)
    )
    scale = 1.0 / tl.sqrt(square + _EPSILON * _EPSILON)
    change = mean * scale + tl.where((columns >= _LOG_SCALE) & (columns < _QUATERNION), _SCALE_DECAY, 0.0)
    change += tl.where(columns == _LOGIT, _OPACITY_DECAY, 0.0)
    change *= tl.load(terms + columns) * tl.where(columns < _LOG_SCALE, pixel, 1.0)
    row = tl.load(rows + places, moves, 0.0) - tl.where(is_parameter, change, 0.0)
    row = tl.where(columns == _LOGIT, tl.minimum(row, _MAX_LOGIT), row)

    own = tl.where(wide % 3 == 1, _column(scale, _DC + 1), _column(scale, _DC + 2))
    step = rest_given * factor * tl.where(wide % 3 == 0, _column(scale, _DC), own)
    harmonics = tl.load(rest + rest_places, moves & (wide < _REST), 0.0)
    step = tl.minimum(tl.maximum(step, -_MAX_REST_STEP), _MAX_REST_STEP) + _REST_DECAY * harmonics
    harmonics -= step * tl.load(terms + _ROW + wide, wide < _REST, 0.0)

    tl.debug_barrier()  # another thread may have read a value that this one writes
    tl.store(rows + places, row, moves)
    tl.store(means, mean, moves)
    tl.store(means + _ROW, square, moves)
    tl.store(rest + rest_places, harmonics, moves & (wide < _REST))
    tl.store(gradient + places, 0.0, is_seen)
    tl.store(rest_gradient + rest_places, 0.0, is_seen & (wide < _REST))


@triton.jit
def _column(block: Val, column: Val) -> Val:
    return tl.sum(tl.where(tl.arange(0, _ROW)[None, :] == column, block, 0.0), 1, keep_dims=True)
