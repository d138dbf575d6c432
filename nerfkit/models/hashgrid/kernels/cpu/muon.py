"""Muon for the networks. The twin is `optimizers.Muon`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nerfkit.compute.buffers import aligned
from nerfkit.compute.jit import Array, stage
from nerfkit.compute.structs import by_pointer
from nerfkit.compute.vectors import NATIVE, Code, Memory, Value, Variable, emitted
from nerfkit.host.process_group import ProcessGroup

from ..optimizers import Muon
from ..types import (
    BETA,
    EPSILON,
    LAYER_STARTS,
    LAYERS,
    NEWTON_SCHULZ,
    NEWTON_SCHULZ_STEPS,
    TUNED,
    WEIGHTS,
    matrices,
)
from .network import SUM_OF
from .products import Matrix, multiply

_TALL = torch.cat(
    [(m.T if len(m) < m.shape[1] else m).flatten() for m in matrices(torch.arange(WEIGHTS, device="cpu"))]
)


class MuonState(NamedTuple):
    weights: Array
    moments: Array
    gradient: Array
    tall: Array  # `weights[tall]` has every layer with its longer side down
    work: Array  # [3, WEIGHTS]


class CpuMuon(Muon):
    def __init__(self, weights: nn.Parameter, world: ProcessGroup) -> None:
        super().__init__(weights, TUNED, world)
        work = aligned((3, WEIGHTS), np.float32)
        self.arrays = by_pointer(MuonState._make([self.values, self.moments, self.gradient, _TALL, work]))

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        if is_finite:
            step(self.arrays, float(rate), float(factor))
        else:
            self.zero_grad()


@stage
def sum_tasks(sums: Array, gradient: Array) -> None:
    """Add the tasks' gradients to `gradient`, which is in the order of the weights."""
    for task in range(1, len(sums)):
        for index in range(WEIGHTS):
            sums[0, index] += sums[task, index]
    for index in range(WEIGHTS):
        gradient[index] += sums[0, SUM_OF[index]]


@stage
def step(state: MuonState, rate: float, factor: float) -> None:
    """Update the weights and their momentum, from the gradient times `factor`, which is left at zero."""
    _step(state, rate, factor)


@emitted
def _step(code: Code, state: Any, rate: Value, factor: Value) -> None:
    moments, work = state.moments, state.work
    with code.loop(WEIGHTS, NATIVE) as first:
        moment = moments.vector(first, NATIVE)
        moments[first] = moment + (state.gradient.vector(first, NATIVE) * factor - moment) * (1 - BETA)
        state.gradient[first] = code.floats([0] * NATIVE)
    for start, sizes in zip(LAYER_STARTS, LAYERS, strict=False):
        height, width = max(sizes), min(sizes)
        square = Variable(code.floats([0] * NATIVE))
        with code.loop(height * width, NATIVE) as first:
            moment = moments.vector(first + start, NATIVE)
            square.set(moment * moment + square.get())
        scale = 1 / (square.get().sum().sqrt() + EPSILON)
        with code.loop(height * width) as index:
            work[index + start] = moments[state.tall[index + start]] * scale
        with code.loop(NEWTON_SCHULZ_STEPS) as turn:
            tall, out = (work + ((turn + other & 1) * WEIGHTS + start) for other in (0, 1))
            _iterate(code, height, width, tall, out, work + 2 * WEIGHTS)
    with code.loop(WEIGHTS) as index:
        state.weights[state.tall[index]] -= rate * work[index + NEWTON_SCHULZ_STEPS % 2 * WEIGHTS]


def _iterate(code: Code, height: int, width: int, tall: Memory, out: Memory, gram: Memory) -> None:
    """Emit `out = a X + X (b G + c G G)`, where X is `tall` and G is its Gram matrix."""
    a, b, c = NEWTON_SCHULZ
    factors = gram + width * width

    def product(left: Matrix, right: Memory, sizes: tuple[int, int], to: Memory, *terms: tuple) -> None:
        def finish(top: Value, column: Value, totals: list[Value]) -> None:
            for row, total in enumerate(totals):
                place = top * width + column + row * width
                for own, other, added in terms:
                    total = total * own + added.vector(place, total.lanes) * other
                to[place] = total

        multiply(code, left, Matrix(right, width), (*sizes, width), finish, tile=4)

    product(Matrix(tall, width).transposed, tall, (width, height), gram)
    product(Matrix(gram, width), gram, (width, width), factors, (c, b, gram))
    product(Matrix(tall, width), factors, (height, width), out, (1, a, tall))
