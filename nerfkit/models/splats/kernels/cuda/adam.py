"""The sparse Adam step, with one Gaussian in each thread. It never waits for the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.compute.triton_language import Ptr, Val, constants, kernel, programs

from .. import types as t
from ..optimizer import SparseAdam
from .layout import BLOCK, WARPS, load_row, own_gaussians, store_row

_ROW, _REST, _LOG_SCALE, _QUATERNION, _LOGIT, _DC = constants(t, "ROW REST LOG_SCALE QUATERNION LOGIT DC")
_PARAMETERS, _AGE, _PIXEL, _WEIGHT, _ERROR = constants(t, "PARAMETERS AGE PIXEL WEIGHT ERROR")
_MAX_LOGIT, _MAX_REST_STEP = constants(t, "MAX_LOGIT MAX_REST_STEP")
_BETA_1, _BETA_2, _EPSILON = constants(t, "BETA_1 BETA_2 EPSILON")
_SCALE_DECAY, _OPACITY_DECAY, _REST_DECAY = constants(t, "SCALE_DECAY OPACITY_DECAY REST_DECAY")


class TritonSparseAdam(SparseAdam):
    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        terms = torch.cat([rate * self.rates.to(rate.device, non_blocking=True), factor, is_finite.float()])
        count = len(self.moments)
        tensors = *self.gaussians, *self.gradients, self.moments, terms
        _update[(programs(count, BLOCK),)](*tensors, count, num_warps=WARPS)


@kernel
def _update(
    rows: Ptr, rest: Ptr, gradient: Ptr, rest_gradient: Ptr, moments: Ptr, terms: Ptr, count: tl.int32
) -> None:
    """`terms` has the rate of each column, the gradient's factor, and whether the step is finite."""
    index, exists = own_gaussians(count)
    given = load_row(gradient + index * _ROW, exists, _ROW) + load_row(
        rest_gradient + index * _REST, exists, _REST
    )
    factor = tl.load(terms + _ROW + _REST)
    is_seen = given[0] != 0
    scaled: Val = ()
    zeros: Val = ()
    for k in tl.static_range(_ROW + _REST):
        is_seen |= given[k] != 0
        scaled += (given[k] if k == _WEIGHT or k == _ERROR else given[k] * factor,)  # noqa: SIM109
        zeros += (tl.zeros_like(given[k]),)
    store_row(gradient + index * _ROW, zeros, is_seen, _ROW)
    store_row(rest_gradient + index * _REST, zeros, is_seen, _REST)
    moves = is_seen & (tl.load(terms + _ROW + _REST + 1 + 0 * index) != 0)
    scales = step_row(rows + index * _ROW, moments + index * (2 * _ROW), scaled, terms, moves)
    step_rest(rest + index * _REST, scaled[_ROW:], scales, terms, moves)


@triton.jit
def step_row(rows: Ptr, moments: Ptr, gradient: Val, rates: Ptr, moves: Val) -> Val:
    """Update rows and their moments from a tuple of gradients. Returns what the colours' gradients were scaled by."""
    row = load_row(rows, moves, _ROW)
    mean, square = load_row(moments, moves, _ROW), load_row(moments + _ROW, moves, _ROW)
    age = square[_AGE] + 1.0
    share = tl.maximum(1.0 / age, 1.0 - _BETA_2)
    values: Val = ()
    means: Val = ()
    squares: Val = ()
    scales: Val = ()
    for k in tl.static_range(_PARAMETERS):
        means += (mean[k] + (gradient[k] - mean[k]) * (1.0 - _BETA_1),)
        squares += (square[k] + (gradient[k] * gradient[k] - square[k]) * share,)
        scales += (tl.rsqrt(squares[k] + _EPSILON * _EPSILON),)
        change = means[k] * scales[k]
        if k < _LOG_SCALE:
            change *= square[_PIXEL]
        elif k < _QUATERNION:
            change += _SCALE_DECAY
        elif k == _LOGIT:
            change += _OPACITY_DECAY
        value = row[k] - change * tl.load(rates + k)
        values += (tl.minimum(value, _MAX_LOGIT) if k == _LOGIT else value,)
    means += (mean[_WEIGHT] + gradient[_WEIGHT], mean[_ERROR] + gradient[_ERROR])
    squares += (age, square[_PIXEL])
    store_row(rows, values + row[_PARAMETERS:], moves, _ROW)
    store_row(moments, means + squares, moves, 2 * _ROW)
    return scales[_DC:]


@triton.jit
def step_rest(rest: Ptr, gradient: Val, scales: Val, rates: Ptr, moves: Val) -> None:
    """Update the higher harmonics. `scales` is from `step_row`."""
    harmonics = load_row(rest, moves, _REST)
    values: Val = ()
    for k in tl.static_range(_REST):
        step = tl.minimum(tl.maximum(gradient[k] * scales[k % 3], -_MAX_REST_STEP), _MAX_REST_STEP)
        values += (harmonics[k] - (step + _REST_DECAY * harmonics[k]) * tl.load(rates + _ROW + k),)
    store_row(rest, values, moves, _REST)
