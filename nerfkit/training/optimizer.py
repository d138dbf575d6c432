"""The optimiser's step: the loss scale, the sum over ranks, clipping and the update. It never waits for a GPU."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from nerfkit.compute.backend import Backend
from nerfkit.compute.graphs import DeviceScalars
from nerfkit.compute.optimizers import ParameterGroup

# Gradients of a mean over a batch underflow float16 unless the loss is scaled up. The rule is torch's GradScaler's,
# which cannot be used itself because it does not know of the hash table's sparse gradient.
_FIRST_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


class Optimizer:
    """Steps each group of a model's parameters. A step that is not finite changes only the loss scale."""

    def __init__(
        self, groups: Sequence[ParameterGroup], backend: Backend, clip: float, state: Mapping[str, Tensor]
    ) -> None:
        """`clip` is the greatest norm of the gradient, or 0 for any. `state` is a checkpoint's, or empty."""
        self.groups = groups
        self._clip = clip
        self._scales_loss = backend.precision == "fp16"
        self._rates = DeviceScalars(backend.device, torch.float32, len(groups))
        self._world = backend.world
        scale, good_steps = state["loss_scale"].tolist() if "loss_scale" in state else (_FIRST_SCALE, 0)
        self.scale = torch.full((1,), scale if self._scales_loss else 1.0, device=backend.device)
        self._good_steps = torch.full_like(self.scale, good_steps)  # since the scale last changed
        self.is_capturable = all(group.is_capturable for group in groups)
        for group in groups:
            if any(key.startswith(f"{group.name}.") for key in state):
                group.load_state(state)

    def set_rates(self, rates: Sequence[float]) -> None:
        self._rates.set(*enumerate(rates))

    def backward(self, loss: Tensor | float) -> None:
        if isinstance(loss, Tensor) and loss.requires_grad:  # it has none if every ray missed
            (loss * self.scale if self._scales_loss else loss).backward()

    def clear(self) -> None:
        """Forget the gradient."""
        for group in self.groups:
            group.zero_grad()

    def reset(self) -> None:
        """Forget the moments."""
        for group in self.groups:
            group.moments.zero_()

    def all_reduce(self) -> None:
        """Sum the gradient over the ranks. The first group comes last, since a table's takes the small sums along."""
        for group in reversed(self.groups) if self._world.size > 1 else ():
            group.all_reduce()
        self._world.finish_sums()

    @torch.no_grad()
    def step(self, loss: Tensor) -> Tensor:
        """Update the parameters, and clear the gradient. Returns [1] bool: whether it and `loss` were finite."""
        norms = [group.grad_norm() if self._clip else group.checksum() for group in self.groups]
        norm = torch.stack(norms).norm() / self.scale
        is_finite = (norm + loss).isfinite()
        factor = 1 / self.scale
        if self._clip:
            factor = factor * (self._clip / norm).clamp(max=1)
        for index, group in enumerate(self.groups):
            group.step(self._rates[index], factor, is_finite)
        if self._scales_loss:
            self._good_steps.add_(1).mul_(is_finite).remainder_(_GROWTH_INTERVAL)
            self.scale.mul_(torch.where(self._good_steps > 0, 1.0, torch.where(is_finite, 2.0, 0.5)))
        return is_finite

    def all_gather(self) -> None:
        """Fetch what the other ranks have updated, if the optimiser's state is spread over them."""
        for group in self.groups:
            if group.is_sharded:
                group.all_gather()

    def state(self) -> dict[str, Tensor]:
        state = {key: tensor for group in self.groups for key, tensor in group.state().items()}
        if self._scales_loss:
            state["loss_scale"] = torch.cat([self.scale, self._good_steps])
        return state
