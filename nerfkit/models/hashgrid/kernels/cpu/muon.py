"""Muon for the networks, within the fused step. The twin is `optimizers.Muon`."""

import numpy as np

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import Code, Memory, Value, emitted

from ..types import BETA, EPSILON, LAYER_STARTS, LAYERS, NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, WEIGHTS
from .network import Matrix, multiply, transposing

_F = np.float32
_TALL = transposing([layer for layer, (inputs, outputs) in enumerate(LAYERS) if inputs < outputs])
"""`weights[_TALL]` has every layer with its longer side down."""


def _iterate(code: Code, height: int, width: int, tall: Memory, out: Memory, gram: Memory) -> None:
    """Emit `out = a X + X (b G + c G G)`, where X is `tall` and G is its Gram matrix."""
    a, b, c = NEWTON_SCHULZ
    factors = gram + width * width

    def product(left: Matrix, right: Memory, sizes: tuple[int, int], to: Memory, *terms: tuple) -> None:
        def finish(row: Value, column: Value, total: Value) -> None:
            place = row * width + column
            for own, other, added in terms:
                total = total * own + added.vector(place, total.lanes) * other
            to[place] = total

        multiply(code, left, Matrix(right, width), (*sizes, width), finish)

    product(Matrix(tall, width).transposed, tall, (width, height), gram)
    product(Matrix(gram, width), gram, (width, width), factors, (c, b, gram))
    product(Matrix(tall, width), factors, (height, width), out, (1, a, tall))


@emitted
def _newton_schulz(code: Code, tall: Memory, out: Memory, gram: Memory) -> None:
    for start, sizes in zip(LAYER_STARTS, LAYERS, strict=False):
        _iterate(code, max(sizes), min(sizes), tall + start, out + start, gram)


@stage
def step(weights: Array, moments: Array, gradient: Array, rate: float, work: Array) -> None:
    """Update the weights and their momentum. `work` is [3, WEIGHTS]."""
    tall, other = work[0], work[1]
    for index in range(WEIGHTS):
        moments[index] += _F(1 - BETA) * (gradient[index] - moments[index])
    for layer in range(len(LAYERS)):
        square = _F(0)
        for index in range(LAYER_STARTS[layer], LAYER_STARTS[layer + 1]):
            square += moments[index] * moments[index]
        scale = _F(1) / (np.sqrt(square) + _F(EPSILON))
        for index in range(LAYER_STARTS[layer], LAYER_STARTS[layer + 1]):
            tall[index] = moments[_TALL[index]] * scale
    for _ in range(NEWTON_SCHULZ_STEPS):
        _newton_schulz(tall, other, work[2])
        tall, other = other, tall
    for index in range(WEIGHTS):
        weights[_TALL[index]] -= _F(rate) * tall[index]
