"""What a model is given, and what it gives back.

R  rays
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.errors import InputError
from nerfkit.kernels import Sight
from nerfkit.kernels import pixel_types as column


@dataclass(frozen=True, eq=False)
class RayBatch:
    """Rays in the scene's own coordinates. Those of a training batch also know the pixels that they came from.

    Attributes:
        origins, directions: [R, 3]. A depth counts lengths of the direction, which is 1 along the camera's axis.
        background: [R, 3], the colour behind each ray.
    """

    origins: Tensor
    directions: Tensor
    background: Tensor
    table: Tensor | None = None  # [R, BATCH_COLUMNS], in training
    keys: Tensor | None = None  # [3] int64: those of the jitter and of the noise, and the step
    _span: Tensor | None = None  # [R, 2] the depths between which a cropped picture is sampled

    @classmethod
    def of(cls, table: Tensor, keys: Tensor) -> "RayBatch":
        starts = column.ORIGIN, column.DIRECTION, column.BACKGROUND
        origins, directions, background = (table[:, start : start + 3] for start in starts)
        return cls(origins, directions, background, table, keys)

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def rays(self) -> Rays:
        return Rays(self.origins, self.directions)

    @property
    def is_training(self) -> bool:
        """Whether these rays are trained on. If not, they are for a picture, and have no true colours or pixels."""
        return self.table is not None

    @property
    def colour(self) -> Tensor:
        """The [R, 3] true colours, over `background`."""
        return self.columns(column.COLOUR, 3)

    @property
    def weight(self) -> Tensor:
        """Each ray's [R] weight in a loss. It is 0 for a masked pixel, and less for one that is sampled more often."""
        return self.columns(column.WEIGHT)[:, 0]

    @property
    def image(self) -> Tensor:
        """The [R] index of each ray's training image."""
        return self.columns(column.IMAGE)[:, 0].long()

    @property
    def pixel(self) -> Tensor:
        """The [R, 2] column and row of each ray's pixel."""
        return self.columns(column.PIXEL, 2).long()

    @property
    def index(self) -> Tensor:
        """Each ray's [R] place among all those of its step."""
        return self.columns(column.INDEX)[:, 0].long()

    def mse(self, colour: Tensor) -> Tensor:
        """Return the mean squared error of [R, 3] colours, with each ray counted by its `weight`."""
        return ((colour - self.colour).square() * self.columns(column.WEIGHT)).mean()

    def columns(self, first: int, count: int = 1) -> Tensor:
        if self.table is None:
            raise AttributeError(
                "these rays are for a picture, and have no training pixels. Check `is_training`"
            )
        return self.table[:, first : first + count]

    def only(self, valid: Tensor) -> "RayBatch":
        """Return the same batch, in which the rays that are not [R] `valid` have no weight."""
        table = self.columns(0, column.BATCH_COLUMNS).clone()
        table[:, column.WEIGHT] *= valid
        return replace(self, table=table)


class RayOutput:
    """What a model sees along a batch's rays, with gradients.

    Attributes:
        colour: [R, 3], over the batch's background.
        opacity: [R], from 0 to 1.
        extras: Whatever else the model's losses need, by name.
    """

    valid: Tensor | None = None  # [R] bool, if the samples of some rays may not have fitted a GPU's buffers
    statistics: Tensor | None = (
        None  # up to four counts, which reach the model's schedule summed over the step
    )

    def __init__(
        self,
        colour: Tensor,
        opacity: Tensor,
        depth: Tensor | Callable[[], Tensor],
        extras: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`depth` may be a function, which is called only if the depth is wanted."""
        self.colour, self.opacity, self._depth, self.extras = colour, opacity, depth, dict(extras or {})

    @functools.cached_property
    def depth(self) -> Tensor:
        """The [R] depths of the surfaces. In training, each is the mean of its samples' depths by their weights."""
        return self._depth if isinstance(self._depth, torch.Tensor) else self._depth()


def checked_output(output: object, batch: RayBatch) -> RayOutput:
    """Return what a model's `get_outputs` gave, if it is a RayOutput or a Sight for each of the batch's rays."""
    output = RayOutput(*output) if isinstance(output, Sight) else output
    if not isinstance(output, RayOutput):
        raise InputError(f"get_outputs must give a RayOutput or a Sight, not a {type(output).__name__}")
    if output.colour.shape != batch.origins.shape or output.opacity.shape != (len(batch),):
        shapes = f"{list(output.colour.shape)} and {list(output.opacity.shape)}"
        raise InputError(
            f"for R = {len(batch)} rays get_outputs must give [R, 3] colours and [R] opacities, not {shapes}"
        )
    return output


class RenderOptions(NamedTuple):
    """How a model is asked for a picture."""

    between: Callable[[], None] = lambda: (
        None
    )  # is called between chunks, and may raise to abandon the picture
    depth: bool = True  # if False, the depth may be left 0
    # The hash model then merges no faint samples, so that the picture is a smooth function of the field and the rays.
    exact: bool = False
    span: Tensor | None = None  # [R, 2] the depths between which alone each ray is rendered
