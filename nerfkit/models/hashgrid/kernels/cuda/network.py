"""Both small networks in one kernel each way. Activations never leave the chip, and backward computes them again.

Products take the features' type, and add in float32.

N  packed samples
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.compute.triton_language import Ptr, Val, dot_kernel, load3, programs

from .. import types
from .encoding import PackedSamples
from .layout import ENCODED, GEOMETRY, PADDED, SAMPLE_BLOCK, VIEW, WIDTH

FIRST, SECOND, _THIRD, _LAST = map(tl.constexpr, types.LAYER_STARTS[:4])
_FOR_VIEW = tl.constexpr(types.LAYER_STARTS[2] + types.GEOMETRY * types.WIDTH)
_OUTPUTS, _PADDED_OUTPUTS = tl.constexpr(4), tl.constexpr(16)  # a product's sides are at least 16
_BACKWARD_BLOCK = tl.constexpr(32)  # with more, Ampere runs out of registers
_MAX_PROGRAMS = 512  # each adds its own sums to the weights' gradient


def forward(weights: Tensor, features: Tensor, samples: PackedSamples) -> Tensor:
    """Return [N, 4]: each sample's colour, and the logarithm of the density before its clamp."""
    outputs = weights.new_empty(len(features), 4)
    _forward[(programs(len(features), SAMPLE_BLOCK),)](weights, features, *samples, outputs, num_warps=8)
    return outputs


def backward(
    weights: Tensor, features: Tensor, samples: PackedSamples, upstream: Tensor, out: Tensor
) -> Tensor:
    """From [N, 4] for the logits, add the weights' gradient to `out`, and return the features' [N, ENCODED]."""
    grads = torch.empty_like(features, dtype=torch.float32)
    grid = (min(_MAX_PROGRAMS, programs(len(features), _BACKWARD_BLOCK)),)
    _backward[grid](weights, features, *samples, upstream, out, grads, num_warps=8, maxnreg=255)
    return grads


@triton.jit
def matrix(
    start: Ptr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, BREADTH: tl.constexpr
) -> Val:
    """Return pointers to a [ROWS, COLUMNS] matrix, padded to [HEIGHT, BREADTH], and their mask."""
    rows, columns = tl.arange(0, HEIGHT)[:, None], tl.arange(0, BREADTH)[None, :]
    return start + rows * COLUMNS + columns, (rows < ROWS) & (columns < COLUMNS)


@triton.jit
def product(a: Val, b: Val, TYPE: tl.constexpr) -> Val:
    return tl.dot(a.to(TYPE), b.to(TYPE), input_precision="ieee")


@triton.jit
def relu(values: Val) -> Val:
    """Apply a ReLU. Unlike a maximum, it lets a NaN through to be noticed."""
    return tl.where(values < 0, 0.0, values)


@triton.jit
def _layers(weights: Ptr) -> Val:
    return (
        matrix(weights + FIRST, ENCODED, WIDTH, PADDED, WIDTH),
        matrix(weights + SECOND, WIDTH, GEOMETRY, WIDTH, GEOMETRY),
        matrix(weights + _THIRD, GEOMETRY, WIDTH, GEOMETRY, WIDTH),
        matrix(weights + _FOR_VIEW, VIEW, WIDTH, VIEW, WIDTH),
        matrix(weights + _LAST, WIDTH, _OUTPUTS, WIDTH, _PADDED_OUTPUTS),
    )


@triton.jit
def _load(layer: Val) -> Val:
    return tl.load(layer[0], layer[1], 0.0)


@triton.jit
def _colour_units(layers: Val, hidden: Val, view: Val, TYPE: tl.constexpr) -> Val:
    geometry = product(hidden, _load(layers[1]), TYPE)
    inner = product(geometry, _load(layers[2]), TYPE) + product(view, _load(layers[3]), TYPE)
    return geometry, relu(inner).to(TYPE)


@triton.jit
def _activations(layers: Val, features: Ptr, points: Ptr, views: Ptr, rows: Val, live: Val) -> Val:
    TYPE: tl.constexpr = features.dtype.element_ty
    columns = tl.arange(0, PADDED)[None, :]
    inputs = tl.load(features + rows * ENCODED + columns, live & (columns < ENCODED), 0.0)
    ray = tl.load(points + 4 * rows + 3, live, 0.0).to(tl.int32)
    view = tl.load(views + ray * VIEW + tl.arange(0, VIEW)[None, :], live, 0.0).to(TYPE)
    hidden = relu(product(inputs, _load(layers[0]), TYPE)).to(TYPE)
    geometry, inner = _colour_units(layers, hidden, view, TYPE)
    return inputs, hidden, geometry, view, inner


@triton.jit
def colours_from(weights: Ptr, hidden: Val, view: Val, TYPE: tl.constexpr) -> Val:
    """Return the logits of red, green and blue, from the density network's hidden units."""
    inner = _colour_units(_layers(weights), hidden, view, TYPE)[1].to(tl.float32)
    # Three sums need fewer registers than a product that is padded to 16 columns.
    red, green, blue = load3(weights + _LAST + _OUTPUTS * tl.arange(0, WIDTH)[None, :])
    return tl.sum(inner * red, 1), tl.sum(inner * green, 1), tl.sum(inner * blue, 1)


@dot_kernel
def _forward(weights: Ptr, features: Ptr, points: Ptr, views: Ptr, total: Ptr, outputs: Ptr) -> None:
    start, count = tl.program_id(0) * SAMPLE_BLOCK, tl.load(total)
    if start < count:
        rows, columns = start + tl.arange(0, SAMPLE_BLOCK)[:, None], tl.arange(0, _PADDED_OUTPUTS)[None, :]
        layers = _layers(weights)
        activations = _activations(layers, features, points, views, rows, rows < count)
        colour = tl.sigmoid(product(activations[4], _load(layers[4]), features.dtype.element_ty))
        tl.store(outputs + 4 * rows + columns, colour, columns < 3)
        tl.store(outputs + 4 * rows + 3 + columns, activations[2], columns == 0)


@dot_kernel
def _backward(
    weights: Ptr, features: Ptr, points: Ptr, views: Ptr, total: Ptr, upstream: Ptr, gradient: Ptr, grads: Ptr
) -> None:
    TYPE: tl.constexpr = features.dtype.element_ty
    start, count = tl.program_id(0) * _BACKWARD_BLOCK, tl.load(total)
    if start < count:
        for_first, for_second = tl.zeros([PADDED, WIDTH], tl.float32), tl.zeros([WIDTH, GEOMETRY], tl.float32)
        for_third, for_view = tl.zeros([GEOMETRY, WIDTH], tl.float32), tl.zeros([VIEW, WIDTH], tl.float32)
        for_last = tl.zeros([WIDTH, _PADDED_OUTPUTS], tl.float32)
        layers = _layers(weights)
        stride = tl.num_programs(0) * _BACKWARD_BLOCK
        for first in tl.range(start, count, stride, num_stages=1, disable_licm=True):
            rows = first + tl.arange(0, _BACKWARD_BLOCK)[:, None]
            columns = tl.arange(0, _PADDED_OUTPUTS)[None, :]
            live = rows < count
            inputs, hidden, geometry, view, inner = _activations(layers, features, points, views, rows, live)
            grad = tl.load(upstream + 4 * rows + columns, live & (columns < 3), 0.0).to(TYPE)
            for_last += product(tl.trans(inner), grad, TYPE)
            d_inner = tl.where(inner > 0, product(grad, tl.trans(_load(layers[4])), TYPE), 0.0).to(TYPE)
            for_third += product(tl.trans(geometry.to(TYPE)), d_inner, TYPE)
            for_view += product(tl.trans(view), d_inner, TYPE)
            d_logit = tl.load(upstream + 4 * rows + 3 + columns, live & (columns == 0), 0.0)
            d_geometry = (product(d_inner, tl.trans(_load(layers[2])), TYPE) + d_logit).to(TYPE)
            for_second += product(tl.trans(hidden), d_geometry, TYPE)
            is_on = hidden > 0
            d_hidden = tl.where(is_on, product(d_geometry, tl.trans(_load(layers[1])), TYPE), 0.0).to(TYPE)
            for_first += product(tl.trans(inputs), d_hidden, TYPE)
            wide = tl.arange(0, PADDED)[None, :]
            places = grads + rows * ENCODED + wide
            tl.store(places, product(d_hidden, tl.trans(_load(layers[0])), TYPE), wide < ENCODED)
        targets = _layers(gradient)
        sums = for_first, for_second, for_third, for_view, for_last
        for layer in tl.static_range(5):
            tl.atomic_add(targets[layer][0], sums[layer], targets[layer][1], "relaxed")
