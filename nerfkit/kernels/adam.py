"""Adam for dense parameters, and for the entries of a hash table that a step touched.

Each class also holds its parameters' gradient, which a step leaves at zero. A step takes its numbers as tensors, so
that a CUDA graph can replay it.
"""

import abc
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from nerfkit.host.process_group import ProcessGroup
from nerfkit.kernels.buffers import huge_zeros
from nerfkit.kernels.hash_types import BETAS, EPSILON

_ALIGN = 16  # floats, so that each parameter starts on a cache line
_UNCORRECTED_STEPS = 1e6  # a count of steps at which the bias correction is 1


class Adam(abc.ABC):
    """Holds some parameters' gradient and moments. If it is sharded, a rank has only its share of the moments."""

    moments: Tensor
    is_capturable = True  # whether a CUDA graph can replay `grad_norm` and `step`

    def __init__(self, values: Tensor, world: ProcessGroup, is_sharded: bool) -> None:
        self.values, self.world, self.is_sharded = values, world, is_sharded and world.size > 1
        owned = world.share(len(values)) if is_sharded else range(len(values))
        self.owned = slice(owned.start, owned.stop)

    @abc.abstractmethod
    def zero_grad(self) -> None: ...

    @abc.abstractmethod
    def all_reduce(self) -> None:
        """Sum the gradient over the ranks."""

    @abc.abstractmethod
    def grad_norm(self) -> Tensor: ...

    @abc.abstractmethod
    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        """Step down `factor` times the gradient, unless it is not finite. Each argument has one element."""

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


class DenseAdam(Adam):
    """Runs torch's fused Adam. The parameters and their gradients become views of two flat buffers."""

    def __init__(self, parameters: Mapping[str, Tensor], world: ProcessGroup, is_sharded: bool) -> None:
        self._parameters, first = parameters, next(iter(parameters.values()))
        self._sizes = [each.numel() + -each.numel() % _ALIGN for each in parameters.values()]
        super().__init__(first.new_zeros(sum(self._sizes)), world, is_sharded)
        self.gradient, self.steps = torch.zeros_like(self.values), first.new_zeros(())
        self.moments = first.new_zeros(2, len(self.values[self.owned]))
        self.betas, self.epsilon = (0.9, 0.999), 1e-8
        views = self._views(self.values), self._views(self.gradient)
        for parameter, value, gradient in zip(parameters.values(), *views, strict=True):
            parameter.data = value.copy_(parameter.detach())
            parameter.grad = gradient

    def zero_grad(self) -> None:
        self.gradient.zero_()

    def all_reduce(self) -> None:
        self.world.sum_(self.gradient)

    def grad_norm(self) -> Tensor:
        return self.gradient.norm()

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        on_host = self.values.device.type == "mps"  # whose kernel cannot skip a step itself
        if not on_host or is_finite:
            self.steps += is_finite.view(())
            tensors = self.values[self.owned], self.gradient[self.owned].mul_(factor), *self.moments
            torch._fused_adam_(
                *([each] for each in tensors),
                [],
                [self.steps],
                lr=float(rate) if on_host else rate.view(()),
                beta1=self.betas[0],
                beta2=self.betas[1],
                weight_decay=0.0,
                eps=self.epsilon,
                amsgrad=False,
                maximize=False,
                found_inf=None if on_host else (~is_finite).float().view(()),
            )  # type: ignore[call-overload]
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


class HashNetworkAdam(DenseAdam):
    """Adam for the hash model's networks, with the table's constants and likewise without bias correction."""

    def __init__(self, weights: nn.Parameter, world: ProcessGroup) -> None:
        super().__init__({"weights": weights}, world, is_sharded=False)
        self.betas, self.epsilon = BETAS, EPSILON
        self.steps.fill_(_UNCORRECTED_STEPS)

    def state(self) -> dict[str, Tensor]:
        return {"adam.weights": self.moments}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.moments.copy_(state["adam.weights"])


class SparseAdam(Adam):
    """Adam for a hash table. Entries without a gradient, and their moments, stay as they are.

    An entry has no step count of its own, so there is no bias correction. With these betas its first step is the
    learning rate, as it would be with the correction, and none of the next is much over twice that.

    This is the plain twin, whose gradient is a whole table with a mark on each entry that was touched.
    """

    is_capturable = False

    def __init__(self, table: Tensor, world: ProcessGroup, is_sharded: bool) -> None:
        super().__init__(table.detach(), world, is_sharded)
        self.moments = huge_zeros(len(table[self.owned]), 2, table.shape[1]).to(table.device)
        self._allocate_gradient()

    def _allocate_gradient(self) -> None:
        self.gradient = torch.zeros_like(self.values)
        self.touched = self.values.new_zeros(len(self.values), dtype=torch.uint8)

    def zero_grad(self) -> None:
        self.gradient.zero_()
        self.touched.zero_()

    def all_reduce(self) -> None:
        self.world.sum_(self.gradient)
        self.world.max_(self.touched)

    def grad_norm(self) -> Tensor:
        return self.gradient[self.touched.nonzero()[:, 0]].norm()

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        touched = self.touched.nonzero()[:, 0]
        if is_finite:
            rows = touched[(touched >= self.owned.start) & (touched < self.owned.stop)]
            gradient, moments = self.gradient[rows] * factor, self.moments[rows - self.owned.start]
            mean = moments[:, 0].lerp_(gradient, 1 - BETAS[0])
            square = moments[:, 1].lerp_(gradient * gradient, 1 - BETAS[1])
            self.values[rows] -= rate * mean * (square + EPSILON**2).rsqrt()
            self.moments[rows - self.owned.start] = moments
        self.gradient[touched], self.touched[touched] = 0, 0

    def state(self) -> dict[str, Tensor]:
        return {"adam.table": self._of_all_ranks(self.moments)}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.moments.copy_(state["adam.table"][self.owned])
