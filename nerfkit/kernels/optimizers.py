"""The optimisers: Adam for any dense parameters, and for the hash model Muon and a sparse RMSprop.

Each class also holds its parameters' gradient, which a step leaves at zero. A step takes its numbers as tensors, so
that a CUDA graph can replay it.
"""

import abc
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam

from nerfkit.host.process_group import ProcessGroup
from nerfkit.kernels.buffers import huge_zeros
from nerfkit.kernels.hash_types import BETA, EPSILON, NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, HashShape
from nerfkit.kernels.reference.hashgrid.network import matrices

_ALIGN = 16  # floats, so that each parameter starts on a cache line


class ParameterGroup(abc.ABC):
    """Holds some parameters' gradient and moments. If it is sharded, a rank has only its share of the moments."""

    name: str  # with which its keys in a checkpoint begin
    gradient: Tensor
    moments: Tensor
    is_capturable = True  # whether a CUDA graph can replay `grad_norm` and `step`

    def __init__(self, values: Tensor, world: ProcessGroup, is_sharded: bool) -> None:
        self.values, self.world, self.is_sharded = values, world, is_sharded and world.size > 1
        owned = world.share(len(values)) if is_sharded else range(len(values))
        self.owned = slice(owned.start, owned.stop)

    def zero_grad(self) -> None:
        self.gradient.zero_()

    def all_reduce(self) -> None:
        """Sum the gradient over the ranks."""
        self.world.sum_(self.gradient)

    def grad_norm(self) -> Tensor:
        return self.gradient.norm()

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


class DenseAdam(ParameterGroup):
    """Runs torch's fused Adam. The parameters and their gradients become views of two flat buffers."""

    name = "adam"

    def __init__(self, parameters: Mapping[str, Tensor], world: ProcessGroup, is_sharded: bool) -> None:
        self._parameters, first = parameters, next(iter(parameters.values()))
        self._sizes = [each.numel() + -each.numel() % _ALIGN for each in parameters.values()]
        super().__init__(first.new_zeros(sum(self._sizes)), world, is_sharded)
        self.gradient, self.steps = torch.zeros_like(self.values), first.new_zeros(())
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
                beta1=0.9,
                beta2=0.999,
                weight_decay=0.0,
                eps=1e-8,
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


class Muon(ParameterGroup):
    """Muon for the hash model's networks: each layer steps along its momentum, with the singular values set near 1.

    Features are strongly correlated, and Adam would spend its steps on their few common directions.
    """

    name = "muon"

    def __init__(self, weights: nn.Parameter, shape: HashShape, world: ProcessGroup) -> None:
        super().__init__(weights.detach(), world, is_sharded=False)
        self.moments, self.gradient = torch.zeros_like(self.values), torch.zeros_like(self.values)
        weights.grad = self.gradient
        # The layers are one batch of wide matrices, so that a GPU has few launches. Place 0 is the padding.
        places = matrices(torch.arange(1, len(weights) + 1), shape)
        places = [each.T if len(each) > each.shape[1] else each for each in places]
        rows, columns = (max(each.shape[axis] for each in places) for axis in range(2))
        padded = torch.stack(
            [F.pad(each, (0, columns - each.shape[1], 0, rows - len(each))) for each in places]
        )
        self._padding = padded.to(weights.device)
        self._unpadding = padded.flatten().argsort()[-len(weights) :].to(weights.device)

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        self.moments.copy_(self.moments.lerp(self.gradient * factor, 1 - BETA).where(is_finite, self.moments))
        # MPS has no `take` in torch 2.11 to 2.14.
        layers = (
            F.pad(self.moments, (1, 0)).index_select(0, self._padding.flatten()).view(self._padding.shape)
        )
        update = orthogonalised(layers).flatten().index_select(0, self._unpadding)
        self.values.sub_(update * (rate * is_finite))
        self.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return {"muon.weights": self.moments}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.moments.copy_(state["muon.weights"])


def orthogonalised(wide: Tensor) -> Tensor:
    """Return [batch, rows, columns] matrices with the same singular vectors, and singular values near 1."""
    (a, b, c), wide = NEWTON_SCHULZ, wide / (wide.norm(dim=(1, 2), keepdim=True) + EPSILON)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.mT
        wide = wide.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide


class SparseRmsprop(ParameterGroup):
    """RMSprop for a hash table, with one mean square for all of an entry's features.

    Entries without a gradient stay as they are, and so do their mean squares. Most are touched seldom, so momentum or a
    long memory would hold on to gradients of a scene that has since changed.

    This is the plain twin, whose gradient is a whole table with a mark on each entry that was touched.
    """

    name = "rmsprop"
    is_capturable = False
    sent_as = torch.float32  # the type in which the ranks sum its gradient

    def __init__(self, table: Tensor, world: ProcessGroup, is_sharded: bool) -> None:
        super().__init__(table.detach(), world, is_sharded)
        self.moments = huge_zeros(len(table[self.owned])).to(table.device)
        self._allocate_gradient()

    def _allocate_gradient(self) -> None:
        self.gradient = torch.zeros_like(self.values)
        self.touched = self.values.new_zeros(len(self.values), dtype=torch.uint8)

    def zero_grad(self) -> None:
        self.gradient.zero_()
        self.touched.zero_()

    def all_reduce(self) -> None:
        if self.world.size > 1:
            self.gradient.copy_(self.world.sum_(self.gradient.to(self.sent_as)))
            self.world.max_(self.touched)

    def grad_norm(self) -> Tensor:
        return self.gradient[self.touched.nonzero()[:, 0]].norm()

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        touched = self.touched.nonzero()[:, 0]
        if is_finite:
            rows = touched[(touched >= self.owned.start) & (touched < self.owned.stop)]
            gradient, own = self.gradient[rows] * factor, rows - self.owned.start
            self.moments[own] = square = self.moments[own].lerp(gradient.square().mean(dim=1), 1 - BETA)
            self.values[rows] -= rate * gradient * (square[:, None] + EPSILON**2).rsqrt()
        self.gradient[touched], self.touched[touched] = 0, 0

    def state(self) -> dict[str, Tensor]:
        return {"rmsprop.table": self._of_all_ranks(self.moments)}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.moments.copy_(state["rmsprop.table"][self.owned])
