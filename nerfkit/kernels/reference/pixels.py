"""Sampling training pixels. Every choice depends only on a key and the ray's index.

R  rays
"""

import torch
from torch import Tensor

from nerfkit.cameras.camera import LENS, WIDTH
from nerfkit.cameras.rays import pixel_rays
from nerfkit.kernels.pixel_types import Tiles, TrainingImages, Window
from nerfkit.kernels.reference.random import shuffled, uniforms


def window_pixels(images: TrainingImages, window: Window, count: int) -> Tensor:
    """Return the next `count` of a window's pixels, as int64 rows of `images.rgba`."""
    chosen = shuffled(torch.arange(count) + window.position, window.size, window.key)
    return window.start + chosen // window.columns * window.stride + chosen % window.columns


def tile_pixels(
    images: TrainingImages, tiles: Tiles, key: int, rays: range, total: int
) -> tuple[Tensor, Tensor]:
    """Return [R] pixels and their [R] int32 tiles, for some of a step's `total` rays.

    The sampling is stratified: each ray has its own stretch of the CDF, so a batch covers the images evenly.
    """
    indices = torch.arange(rays.start, rays.stop)
    random = uniforms(key, indices)
    quantiles = ((indices + random[:, 0].double()) * (len(tiles.quantiles) / total)).long()
    chosen = tiles.quantiles[quantiles.clamp(max=len(tiles.quantiles) - 1)]
    image, corners = tiles.corners[chosen, 0], tiles.corners[chosen, 1:].long()
    sizes = images.cameras[image, WIDTH:LENS].long()
    column, row = (corners + (random[:, 1:3] * (sizes - corners).clamp(max=tiles.side)).long()).T
    return images.starts[image] + row * sizes[:, 0] + column, chosen


def gather_batch(
    images: TrainingImages, pixels: Tensor, tiles: Tensor, weights: Tensor, key: int, first: int
) -> Tensor:
    """Return the [R, BATCH_COLUMNS] table for [R] pixels in [R] tiles. `first` is the first ray's index."""
    indices = torch.arange(first, first + len(pixels))
    random, image = uniforms(key, indices), torch.searchsorted(images.starts, pixels, right=True) - 1
    cameras, within = images.cameras[image], pixels - images.starts[image]
    rgba, width = images.rgba[pixels].float() / 255, cameras[:, WIDTH].long()
    # Unless it was blended on white, a colour may be brighter than its alpha allows.
    alpha = rgba[:, 3:] if images.background else rgba.amax(dim=1, keepdim=True)
    shift = images.random_background * (random[:, 3:6] - images.background)
    colours = images.background + shift, rgba[:, :3] + shift * (1 - alpha)
    weights = weights[tiles] * (images.usable[pixels] if len(images.usable) else 1)
    places = tiles, image, within % width, within // width, indices
    return torch.column_stack([*pixel_rays(cameras, within), random[:, 6:], *colours, weights, *places])
