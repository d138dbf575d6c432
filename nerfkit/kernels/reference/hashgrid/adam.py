"""Adam without bias correction.

An entry of the table has no step count of its own. With these decays its first step is the learning rate,
as it would be with the correction, and none of the next is much over twice that.
"""

from torch import Tensor

from nerfkit.kernels.hash_types import DECAYS, EPSILON_SQUARED


def step(values: Tensor, mean: Tensor, square: Tensor, gradient: Tensor, rate: float) -> None:
    mean.lerp_(gradient, 1 - DECAYS[0])
    square.lerp_(gradient * gradient, 1 - DECAYS[1])
    values.addcmul_(mean, (square + EPSILON_SQUARED).rsqrt(), value=-rate)


def step_entries(table: Tensor, moments: Tensor, entries: Tensor, gradient: Tensor, rate: float) -> None:
    """The other entries, and their moments, stay as they are."""
    values, both = table[entries], moments[entries]
    step(values, both[:, 0], both[:, 1], gradient, rate)
    table[entries], moments[entries] = values, both
