"""Adam with an exponentially falling learning rate, as in the NeRF paper."""

import torch
from torch import Tensor

from nerfkit.compute.optimizers import DenseAdam
from nerfkit.errors import InputError
from nerfkit.models.base import Representation


class AdamGroups:
    """An optimiser and a learning rate for each of a model's `get_param_groups`."""

    def __init__(self, model: Representation, kind: type[DenseAdam] = DenseAdam) -> None:
        self._train = model.settings.train
        self._first_rates: list[float] = []
        names = {id(each): name for name, each in model.field_module.named_parameters()}
        groups = []
        for group in model.get_param_groups():
            if unknown := set(group) - {"params", "lr"}:
                raise InputError(f"a parameter group takes only params and lr, not {min(unknown)}")
            given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
            given = [each for each in given if each.requires_grad]
            if any(id(each) not in names or each.dtype != torch.float32 for each in given):
                raise InputError("a parameter to train must be float32, the model's own, and in one group")
            if given:
                groups.append({names.pop(id(each)): each for each in given})
                self._first_rates.append(float(group.get("lr", self._train.lrate)))
        if not groups:
            raise InputError("the model has no parameter that requires a gradient")
        is_sharded = model.settings.compute.shard_optimizer
        self.optimizers = [kind(group, model.backend.world, is_sharded) for group in groups]

    def rates(self, step: int, elapsed: float) -> list[float]:
        train = self._train
        # A run that ends by the clock ends at the rate that `N_iters` steps would have reached.
        steps = max(step, train.N_iters * train.time_used(elapsed))
        decay = 0.1 ** (steps / (1000 * train.lrate_decay)) if train.lrate_decay else 1.0
        return [rate * decay for rate in self._first_rates]
