"""What the corrections that are learnt for each image share."""

import torch
from torch import Tensor

_HOLD = 0.3  # the share of the run at the first rate


class Correction:
    """Adds up a gradient for each image over several steps, since one step has few rays of any image."""

    def __init__(self, values: Tensor) -> None:
        """A loss reaches `values` through `leaf`, which shares their memory."""
        self._new = torch.zeros_like(values)
        self.gradient = torch.zeros_like(values)
        self.leaf = values.detach().requires_grad_()
        self.leaf.grad = self._new

    def clear(self) -> None:
        """Forget the gradient of the step under way."""
        self._new.zero_()

    def keep_gradient(self, scale: Tensor, is_finite: Tensor) -> None:
        """Add the gradient of a step whose loss had this scale to that of the earlier ones."""
        self.gradient.add_((self._new / scale).masked_fill_(~is_finite, 0))
        self.clear()


def falling_rate(first: float, last: float, progress: float) -> float:
    """Return a learning rate that holds at first, and then falls exponentially as `progress` goes to 1."""
    return first * (last / first) ** max(0.0, (progress - _HOLD) / (1 - _HOLD))
