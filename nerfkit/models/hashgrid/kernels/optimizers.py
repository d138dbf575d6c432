"""The hash model's optimisers in plain torch: Muon for its networks, and a sparse RMSprop for its table."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nerfkit.compute.buffers import huge_zeros
from nerfkit.compute.optimizers import ParameterGroup
from nerfkit.host.process_group import ProcessGroup

from .types import BETA, EPSILON, NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, HashShape, matrices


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
        padded = torch.stack([F.pad(p, (0, columns - p.shape[1], 0, rows - len(p))) for p in places])
        self._padding = padded.to(weights.device)
        self._unpadding = padded.flatten().argsort()[-len(weights) :].to(weights.device)

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        self.moments.copy_(self.moments.lerp(self.gradient * factor, 1 - BETA).where(is_finite, self.moments))
        # MPS has no `take` in torch 2.11 to 2.14.
        layers = F.pad(self.moments, (1, 0)).index_select(0, self._padding.flatten()).view_as(self._padding)
        update = orthogonalised(layers).flatten().index_select(0, self._unpadding)
        self.values.sub_(update * (rate * is_finite))
        self.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return {"muon.weights": self.moments}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.moments.copy_(state["muon.weights"])


def orthogonalised(wide: Tensor) -> Tensor:
    """Return [batch, rows, columns] matrices with the same singular vectors, and singular values near 1."""
    a, b, c = NEWTON_SCHULZ
    wide = wide / (wide.norm(dim=(1, 2), keepdim=True) + EPSILON)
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
            gradient = self.gradient[rows] * factor
            own = rows - self.owned.start
            self.moments[own] = square = self.moments[own].lerp(gradient.square().mean(dim=1), 1 - BETA)
            self.values[rows] -= rate * gradient * (square[:, None] + EPSILON**2).rsqrt()
        self.gradient[touched], self.touched[touched] = 0, 0

    def state(self) -> dict[str, Tensor]:
        return {"rmsprop.table": self._of_all_ranks(self.moments)}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.moments.copy_(state["rmsprop.table"][self.owned])
