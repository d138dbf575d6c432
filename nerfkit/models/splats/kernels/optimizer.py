"""Adam for the Gaussians that a step has seen, in plain torch."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from nerfkit.compute.optimizers import ParameterGroup
from nerfkit.host.process_group import ProcessGroup

from . import types as t
from .packing import zero_rows, zeros_like
from .types import GaussianRows


class SparseAdam(ParameterGroup):
    """Adam that leaves a Gaussian and its moments alone while it has no gradient.

    A mean's learning rate is in pixels. The higher harmonics have no moments: each is divided by the root mean square
    of its channel's degree 0, which halves the memory that a step moves.
    """

    name = "sparse_adam"
    is_capturable = False

    def __init__(self, gaussians: GaussianRows, world: ProcessGroup) -> None:
        super().__init__(gaussians.rows, world, is_sharded=False)
        self.rates = torch.zeros(t.ROW + t.REST)  # for each column, on the CPU. `step` multiplies them.
        rows = gaussians.rows
        self.bind(gaussians, zero_rows(len(rows), 2 * t.ROW, rows.device))

    def bind(self, gaussians: GaussianRows, moments: Tensor) -> None:
        """Optimise other Gaussians from now on. `moments` is [N, 2 ROW], with the first moments first."""
        self.gaussians = gaussians
        self.values = gaussians.rows
        self.moments = moments
        vars(self).pop("gradients", None)

    @functools.cached_property
    def gradients(self) -> GaussianRows:
        """The gradient. A fused step never needs it."""
        return zeros_like(self.gaussians)

    def zero_grad(self) -> None:
        for part in self.gradients:
            part.zero_()

    def all_reduce(self) -> None:
        for part in self.gradients:
            self.world.sum_(part)

    def grad_norm(self) -> Tensor:
        rows, rest = self.gradients
        return torch.hypot(rows[:, : t.PARAMETERS].norm(), rest.norm())

    def step(self, rate: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        if is_finite:
            self._update(float(rate) * self.rates.to(self.values.device), float(factor))
        self.zero_grad()

    def _update(self, rates: Tensor, factor: float) -> None:
        seen = (self.gradients.rows.any(dim=1) | self.gradients.rest.any(dim=1)).nonzero()[:, 0]
        gradient, rest_gradient = (part[seen] for part in self.gradients)
        mean, square = self.moments[seen].split(t.ROW, dim=1)
        own = slice(t.PARAMETERS)
        mean[:, t.PARAMETERS :] += gradient[:, t.PARAMETERS :]
        square[:, t.AGE] += 1
        # A young Gaussian's mean square is the plain mean, which needs no correction for bias.
        share = (1 / square[:, t.AGE, None]).clamp(min=1 - t.BETA_2)
        mean[:, own].lerp_(factor * gradient[:, own], 1 - t.BETA_1)
        square[:, own].lerp_((factor * gradient[:, own]).square(), share)
        scale = (square[:, own] + t.EPSILON**2).rsqrt()
        change = mean[:, own] * scale
        change[:, t.LOG_SCALE : t.QUATERNION] += t.SCALE_DECAY
        change[:, t.LOGIT] += t.OPACITY_DECAY
        change *= rates[own]
        change[:, t.MEAN : t.LOG_SCALE] *= square[:, t.PIXEL, None]
        self.gaussians.rows[seen, own] -= change
        self.gaussians.rows[seen, t.LOGIT] = self.gaussians.rows[seen, t.LOGIT].clamp(max=t.MAX_LOGIT)
        normalised = factor * rest_gradient * scale[:, t.DC :].repeat(1, t.REST // 3)
        normalised.clamp_(-t.MAX_REST_STEP, t.MAX_REST_STEP)
        self.gaussians.rest[seen] -= rates[t.ROW :] * (normalised + t.REST_DECAY * self.gaussians.rest[seen])
        self.moments[seen] = torch.cat([mean, square], dim=1)

    def state(self) -> dict[str, Tensor]:
        return {"sparse_adam.moments": self.moments}

    def suits(self, state: Mapping[str, Tensor]) -> bool:
        """Tell whether a state has moments for these Gaussians. A user may have changed their count since."""
        return len(state.get("sparse_adam.moments", ())) == len(self.moments)

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        if self.suits(state):
            self.moments.copy_(state["sparse_adam.moments"])
