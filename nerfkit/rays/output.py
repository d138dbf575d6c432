"""What a model gives back, for a batch or for an image.

R  rays
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.errors import InputError
from nerfkit.rays.batch import Batch


class Sight(NamedTuple):
    """What rays see."""

    colour: Tensor  # [..., 3] over the background
    opacity: Tensor  # [...] from 0 to 1
    depth: Tensor  # [...] in lengths of the ray's direction, and 0 where the opacity is 0


class RayOutput:
    """What a model sees along a batch's rays, with gradients.

    Attributes:
        colour: [R, 3], over the batch's background.
        opacity: [R], from 0 to 1.
        extras: Whatever else the model's losses need, by name.
    """

    valid: Tensor | None = None  # [R] bool, if the samples of some rays may not have fitted a GPU's buffers
    statistics: Tensor | None = None  # up to four counts, which reach the schedule summed over the step

    def __init__(
        self,
        colour: Tensor,
        opacity: Tensor,
        depth: Tensor | Callable[[], Tensor],
        extras: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`depth` may be a function, which is called only if the depth is wanted."""
        self.colour = colour
        self.opacity = opacity
        self._depth = depth
        self.extras = dict(extras or {})

    @functools.cached_property
    def depth(self) -> Tensor:
        """The [R] depths of the surfaces. In training, each is the mean of its samples' depths by their weights."""
        return self._depth if isinstance(self._depth, torch.Tensor) else self._depth()


def checked_output(output: object, batch: Batch) -> RayOutput:
    """Return what a model's `get_outputs` gave, if it is a RayOutput or a Sight for each of the batch's rays."""
    output = RayOutput(*output) if isinstance(output, Sight) else output
    if not isinstance(output, RayOutput):
        raise InputError(f"get_outputs must give a RayOutput or a Sight, not a {type(output).__name__}")
    if output.colour.shape != (len(batch), 3) or output.opacity.shape != (len(batch),):
        shapes = f"{list(output.colour.shape)} and {list(output.opacity.shape)}"
        raise InputError(
            f"for R = {len(batch)} rays get_outputs must give [R, 3] colours and [R] opacities, not {shapes}"
        )
    return output


def checked_image(sight: object, camera: Camera) -> Sight:
    """Return what a model's `render` gave, if it is a Sight of the camera's size."""
    size = camera.height, camera.width
    if not isinstance(sight, Sight) or [part.shape for part in sight] != [(*size, 3), size, size]:
        raise InputError(f"render must give a Sight of {[*size, 3]} colours, with opacities and depths")
    return sight
