"""The interface of an optimiser for a group of parameters, and Adam.

A group also holds its parameters' gradient, which a step leaves at zero. A step takes its numbers as tensors, so
that a CUDA graph can replay it.
"""

import abc
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam

from nerfkit.host.process_group import ProcessGroup

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8
_ALIGN = 16  # floats, so that each parameter starts on a cache line


class ParameterGroup(abc.ABC):
    """Holds some parameters' gradient and moments. If it is sharded, a rank has only its share of the moments."""

    name: str  # the prefix of its keys in a checkpoint
    gradient: Tensor
    moments: Tensor
    is_capturable = True  # whether a CUDA graph can replay `grad_norm` and `step`

    def __init__(self, values: Tensor, world: ProcessGroup, is_sharded: bool) -> None:
        self.values = values
        self.world = world
        self.is_sharded = is_sharded and world.size > 1
        owned = world.share(len(values)) if is_sharded else range(len(values))
        self.owned = slice(owned.start, owned.stop)

    def zero_grad(self) -> None:
        self.gradient.zero_()

    def all_reduce(self) -> None:
        """Sum the gradient over the ranks, by the end of their `finish_sums`."""
        self.world.sum_later(self.gradient)

    def grad_norm(self) -> Tensor:
        return self.gradient.norm()

    def checksum(self) -> Tensor:
        """Return a number that is finite if the gradient is."""
        return self.grad_norm()

    @abc.abstractmethod
    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        """Take a step with the gradient scaled by `factor`, unless it is not finite. Each argument has one element."""

    def all_gather(self) -> None:
        """After a sharded step, fetch the values that the other ranks updated."""
        self.world.all_gather_(self.values)

    @abc.abstractmethod
    def state(self) -> dict[str, Tensor]:
        """Return the moments of all the ranks, under their keys in a checkpoint. Every rank must call it."""

    @abc.abstractmethod
    def load_state(self, state: Mapping[str, Tensor]) -> None: ...

    def _of_all_ranks(self, own: Tensor) -> Tensor:
        return self.world.whole(own, len(self.values)) if self.is_sharded else own


class DenseAdam(ParameterGroup):
    """Runs torch's fused Adam. The parameters and their gradients become views of two flat buffers."""

    name = "adam"

    def __init__(self, parameters: Mapping[str, Tensor], world: ProcessGroup, is_sharded: bool) -> None:
        self._parameters = parameters
        first = next(iter(parameters.values()))
        self._sizes = [each.numel() + -each.numel() % _ALIGN for each in parameters.values()]
        super().__init__(first.new_zeros(sum(self._sizes)), world, is_sharded)
        self.gradient = torch.zeros_like(self.values)
        self.steps = first.new_zeros(())
        self.moments = first.new_zeros(2, len(self.values[self.owned]))
        views = self._views(self.values), self._views(self.gradient)
        for parameter, value, gradient in zip(parameters.values(), *views, strict=True):
            parameter.data = value.copy_(parameter.detach())
            parameter.grad = gradient

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        on_host = self.values.device.type == "mps"  # whose kernel cannot skip a step itself
        if not on_host or is_finite:
            adam(
                params=[self.values[self.owned]],
                grads=[self.gradient[self.owned].mul_(factor)],
                exp_avgs=[self.moments[0]],
                exp_avg_sqs=[self.moments[1]],
                max_exp_avg_sqs=[],
                state_steps=[self.steps],
                fused=True,
                capturable=True,
                found_inf=None if on_host else (~is_finite).float().view(()),
                lr=float(rate) if on_host else rate.view(()),
                beta1=ADAM_BETAS[0],
                beta2=ADAM_BETAS[1],
                weight_decay=0.0,
                eps=ADAM_EPSILON,
                amsgrad=False,
                maximize=False,
            )
        self.zero_grad()

    def state(self) -> dict[str, Tensor]:
        state = {"adam.steps": self.steps.long()}
        for kind, own in zip(("mean", "square"), self.moments, strict=True):
            views = zip(self._parameters, self._views(self._of_all_ranks(own)), strict=True)
            state |= {f"adam.{name}.{kind}": view for name, view in views}
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.steps.copy_(state["adam.steps"])
        for kind, own in zip(("mean", "square"), self.moments, strict=True):
            whole = torch.zeros_like(self.values)
            for name, view in zip(self._parameters, self._views(whole), strict=True):
                view.copy_(state[f"adam.{name}.{kind}"].view(view.shape))
            own.copy_(whole[self.owned])

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = zip(flat.split(self._sizes), self._parameters.values(), strict=True)
        return [part[: parameter.numel()].view(parameter.shape) for part, parameter in parts]
