"""The batches that models are given: a ray for each of some pixels, or a whole photo.

R  rays, or pixels
"""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays, camera_rays
from nerfkit.rays.kernels import types as column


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
    keys: Tensor | None = None  # [3] int64: the random keys of the jitter and of the noise, and the step
    span: Tensor | None = None  # [R, 2] the depths between which a cropped image is sampled

    @classmethod
    def of(cls, table: Tensor, keys: Tensor | None) -> "RayBatch":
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
        """Whether these rays are trained on. If not, they are for an image, and have no true colours or pixels."""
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
        """The [R] index of each ray's training photo."""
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
        return weighted_mse(colour, self)

    def columns(self, first: int, count: int = 1) -> Tensor:
        if self.table is None:
            raise AttributeError("an image's rays have no training pixels. Check `is_training`")
        return self.table[:, first : first + count]

    def part(self, rays: range) -> "RayBatch":
        """Return some of a training batch's rays."""
        return RayBatch.of(self.columns(0, column.BATCH_COLUMNS)[rays.start : rays.stop], self.keys)

    def only(self, valid: Tensor) -> "RayBatch":
        """Return the same batch, in which the rays that are not [R] `valid` have no weight."""
        table = self.columns(0, column.BATCH_COLUMNS).clone()
        table[:, column.WEIGHT] *= valid
        return replace(self, table=table)


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """A whole training photo. It has a RayBatch's members, with the pixels row by row, so that one loss suits both."""

    camera: Camera
    colour: Tensor
    background: Tensor
    weight: Tensor
    image: Tensor
    photo_size: tuple[int, int]  # its width and height in the scene, of which `camera` may have fewer

    is_training = True

    def __len__(self) -> int:
        return self.camera.pixels

    @functools.cached_property
    def rays(self) -> Rays:
        return camera_rays(self.camera, device=self.colour.device)

    @property
    def origins(self) -> Tensor:
        return self.rays.origins

    @property
    def directions(self) -> Tensor:
        return self.rays.directions

    @property
    def pixel(self) -> Tensor:
        """The [R, 2] column and row at the centre of each pixel, in the photo at its size in the scene."""
        width, height = self.camera.width, self.camera.height
        indices = torch.arange(len(self), device=self.colour.device)
        columns = (2 * (indices % width) + 1) * self.photo_size[0] // (2 * width)
        rows = (2 * (indices // width) + 1) * self.photo_size[1] // (2 * height)
        return torch.column_stack([columns, rows])

    def mse(self, colour: Tensor) -> Tensor:
        return weighted_mse(colour, self)

    def only(self, valid: Tensor) -> "ImageBatch":
        return replace(self, weight=self.weight * valid)


Batch = RayBatch | ImageBatch


def weighted_mse(colour: Tensor, batch: Batch) -> Tensor:
    return ((colour - batch.colour).square() * batch.weight[:, None]).mean()
