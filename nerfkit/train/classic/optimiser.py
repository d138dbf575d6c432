"""torch's Adam, with gradients that are summed over the ranks, unscaled and clipped."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nerfkit.kernels import Backend
from nerfkit.kernels.classic_types import Moments
from nerfkit.kernels.types import FIRST_LOSS_SCALE, LOSS_SCALE_STEPS


class Optimiser:
    def __init__(
        self, parameters: Sequence[nn.Parameter], backend: Backend, is_sharded: bool, moments: Moments | None
    ) -> None:
        self._parameters, self._team, self._is_sharded = parameters, backend.team, is_sharded
        fused = (not backend.is_reference and backend.device.type != "mps") or None
        self._adam: torch.optim.Optimizer
        if is_sharded:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about torch's own use of TorchScript
                from torch.distributed.optim import ZeroRedundancyOptimizer

            zero = ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.0, fused=fused)
            self._adam, self._local = zero, zero.optim
        else:
            self._adam = self._local = torch.optim.Adam(parameters, 0.0, fused=fused)
        # Gradients of a mean over a batch underflow float16 unless the loss is scaled up.
        self._scales_loss = backend.precision == "fp16"
        self._steps, scale, self._calm = moments[2:] if moments else (0, FIRST_LOSS_SCALE, 0)
        self.scale = scale if self._scales_loss else 1.0

        # One buffer holds every gradient, and after them the step's figures, so that one collective sums it all.
        sizes = [parameter.numel() for parameter in parameters]
        self._buffer = torch.zeros(sum(sizes) + 8, device=backend.device)
        self._gradient, self.figures = self._buffer.split([sum(sizes), 8])
        for parameter, part in zip(parameters, self._gradient.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        owned = {id(parameter) for parameter in self._local.param_groups[0]["params"]}
        for parameter, mean, square in zip(parameters, *moments[:2], strict=True) if moments else ():
            if id(parameter) in owned:
                step = torch.tensor(float(self._steps), device=backend.device if fused else "cpu")
                self._local.state[parameter] = {
                    "step": step,
                    "exp_avg": mean.clone(),
                    "exp_avg_sq": square.clone(),
                }

    def clear(self) -> None:
        self._buffer.zero_()

    def add_ranks(self) -> None:
        """Sum the gradients and `figures`."""
        self._team.meet(self._buffer.device)
        self._team.sum_(self._buffer)

    def step(self, rate: float, clip: float) -> bool:
        """Returns whether the gradients and `figures` were finite, and so a step was taken."""
        if self._scales_loss:
            self._gradient.div_(self.scale)
        norm = float(self._gradient.norm() + 0 * self.figures.sum())
        if good := math.isfinite(norm):
            if norm > clip:
                self._gradient.mul_(clip / norm)
            self._adam.param_groups[0]["lr"], self._steps = rate, self._steps + 1
            if self._is_sharded:
                self._team.call(self._adam.step)
            else:
                self._adam.step()
        if self._scales_loss:
            self._calm = (self._calm + 1) * good % LOSS_SCALE_STEPS
            self.scale *= 1 if self._calm else 2 if good else 0.5
        return good

    def moments(self) -> Moments:
        def whole(name: str) -> list[Tensor]:
            found = [
                self._local.state.get(each, {}).get(name, torch.zeros_like(each)) for each in self._parameters
            ]
            # ZeRO's own way to gather its state sends pickles between the hosts.
            return [self._team.sum_(each.clone()) for each in found] if self._is_sharded else found

        return Moments(whole("exp_avg"), whole("exp_avg_sq"), self._steps, self.scale, self._calm)
