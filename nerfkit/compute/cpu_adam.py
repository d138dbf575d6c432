"""Adam on nerfkit's own CPU threads. Torch's would then spin on the cores that the kernels need."""

import math

import numpy as np
import torch
from torch import Tensor

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.optimizers import ADAM_BETAS, ADAM_EPSILON, DenseAdam
from nerfkit.host.threads import in_shares

_F = np.float32


class CpuAdam(DenseAdam):
    def checksum(self) -> Tensor:
        gradient = self.gradient.numpy()
        return torch.tensor(
            math.sqrt(sum(in_shares(lambda *part: _sum_of_squares(gradient[slice(*part)]), len(gradient))))
        )

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        if is_finite:
            steps = float(self.steps.add_(1))
            first, second = (1 - beta**steps for beta in ADAM_BETAS)
            numbers = float(factor), float(rate) / first, math.sqrt(second)
            arrays = self.values[self.owned].numpy(), self.gradient[self.owned].numpy(), *self.moments.numpy()
            in_shares(
                lambda start, stop: _update(*(each[start:stop] for each in arrays), *numbers), len(arrays[0])
            )
        if self.is_sharded or not is_finite:
            self.zero_grad()


def warm_up() -> None:
    _sum_of_squares(np.ones(1, _F))
    _update(*np.ones((4, 1), _F), 1.0, 1.0, 1.0)


@stage
def _sum_of_squares(values: Array) -> float:
    total = _F(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return float(total)


@stage
def _update(
    values: Array, gradients: Array, means: Array, squares: Array, factor: float, rate: float, root: float
) -> None:
    """Take a step, and leave `gradients` at zero. `rate` and `root` have the corrections for bias."""
    for index in range(len(values)):
        gradient, gradients[index] = gradients[index] * _F(factor), 0
        means[index] += _F(1 - ADAM_BETAS[0]) * (gradient - means[index])
        squares[index] = _F(ADAM_BETAS[1]) * squares[index] + _F(1 - ADAM_BETAS[1]) * (gradient * gradient)
        values[index] -= _F(rate) * (means[index] / (np.sqrt(squares[index]) / _F(root) + _F(ADAM_EPSILON)))
