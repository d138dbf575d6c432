"""Sampling training pixels on a CPU. The twins are in `reference`.

Each loop misses the cache once for a ray. The loops are kept short, so that many of those misses overlap.
"""

import math

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import CX, CY, FISHEYE, FX, FY, HEIGHT, LENS, ROW_LENGTH, WIDTH
from nerfkit.cameras.lens import undistort
from nerfkit.compute.buffers import as_arrays
from nerfkit.compute.jit import Array, stage
from nerfkit.compute.random import GOLDEN, MIXER
from nerfkit.compute.vectors import Code, Memory, Value, emitted
from nerfkit.compute.work import split_evenly
from nerfkit.host.threads import on_every_thread, thread_count

from . import types as column
from .reference import window_pixels  # noqa: F401 (it is quick enough as it is)
from .types import BASE_CONTRAST, CANDIDATE_STRIDES, CANDIDATES, Tiles, TrainingImages

_F = np.float32
_undistort = stage(undistort)


def tile_pixels(
    images: TrainingImages, tiles: Tiles, key: int, rays: range, total: int
) -> tuple[Tensor, Tensor, Tensor]:
    pixels, chosen, weights = (np.empty(len(rays), kind) for kind in (np.int64, np.int32, np.float32))
    _tile_pixels(as_arrays(images), as_arrays(tiles), key, rays.start, total, (pixels, chosen, weights))
    return torch.from_numpy(pixels), torch.from_numpy(chosen), torch.from_numpy(weights)


def gather_batch(
    images: TrainingImages, pixels: Tensor, tiles: Tensor, weights: Tensor, key: int, first: int
) -> Tensor:
    batch = np.empty((len(pixels), column.BATCH_COLUMNS), np.float32)
    arrays = as_arrays(images)
    parts = split_evenly(range(len(pixels)), thread_count()) or [range(0)]

    def gather(thread: int) -> None:
        some = slice(parts[thread].start, parts[thread].stop)
        own = (each.numpy()[some] for each in (pixels, tiles, weights))
        _gather_batch(arrays, *own, key, first + some.start, batch[some])

    on_every_thread(gather, len(parts))
    return torch.from_numpy(batch)


def one_pixel() -> tuple[TrainingImages, Tiles]:
    """Return the smallest inputs that can be sampled, for compiling the kernels."""
    camera = torch.ones(1, ROW_LENGTH)
    corner = torch.zeros(1, 3, dtype=torch.int32)
    rgba, no_mask, start = torch.ones(1, 4).byte(), torch.ones(0).bool(), torch.zeros(1).long()
    images = TrainingImages(rgba, no_mask, start, camera, 1.0, 1.0)
    return images, Tiles(corner, 1, corner[0], torch.ones(1))


def warm_up() -> None:
    images, tiles = one_pixel()
    gather_batch(images, *tile_pixels(images, tiles, 0, range(1), 1), 0, 0)


@stage
def sample_rows(images: TrainingImages, tiles: Tiles, key: int, start: int, stop: int, into: tuple) -> None:
    """Fill in some rows of a step's pixels, tiles, importance weights and batch, which are `into`."""
    pixels, chosen, weights, batch = into[0][start:stop], into[1][start:stop], into[2][start:stop], into[3]
    _tile_pixels(images, tiles, key, start, len(batch), (pixels, chosen, weights))
    _gather_batch(images, pixels, chosen, weights, key, start, batch[start:stop])


@stage
def _uniform(key: int, ray: int, which: int) -> np.float32:
    mixed = (key + (8 * ray + which) * GOLDEN) & 0xFFFFFFFF
    for _ in range(2):
        mixed = ((mixed ^ mixed >> 16) * MIXER) & 0xFFFFFFFF
    return _F((mixed ^ mixed >> 16) >> 8) * _F(2.0**-24)


@stage
def _tile_pixels(images: TrainingImages, tiles: Tiles, key: int, first: int, total: int, out: tuple) -> None:
    pixels, chosen, weights = out
    for ray in range(len(pixels)):
        quantile = (first + ray + np.float64(_uniform(key, first + ray, 0))) * (len(tiles.quantiles) / total)
        chosen[ray] = tiles.quantiles[min(int(quantile), len(tiles.quantiles) - 1)]
    for ray in range(len(pixels)):
        pixels[ray], weights[ray] = tiles.corners[chosen[ray], 0], tiles.weights[chosen[ray]]
    words = images.rgba.view(np.int32)
    channels = 0 if len(images.usable) else 0xFFFFFF
    for ray in range(len(pixels)):
        image, x, y = pixels[ray], tiles.corners[chosen[ray], 1], tiles.corners[chosen[ray], 2]
        width, height = int(images.cameras[image, WIDTH]), int(images.cameras[image, HEIGHT])
        corner = images.starts[image] + y * width + x
        drawn = _uniform(key + 1, first + ray, 0)
        random = _uniform(key, first + ray, 1), _uniform(key, first + ray, 2), drawn
        columns, rows = _F(min(tiles.side, width - x)), _F(min(tiles.side, height - y))
        tile = corner, width, columns, rows
        pixels[ray] = _choose(words, len(words), channels, tile, random, weights[ray:])


@emitted
def _choose(
    code: Code, words: Memory, count: Value, channels: Value, tile: tuple, random: tuple, weight: Memory
) -> Value:
    """Return one of a tile's candidates among `count` pixels, and multiply `weight[0]` by its importance weight.

    `channels` are the bits of a pixel that count.
    """
    corner, width, columns, rows = tile  # its first pixel, its photo's width, and its size
    u, v, drawn = random  # uniform numbers: two shift the lattice of candidates, and one picks among them
    turns = code.floats(list(range(CANDIDATES)))
    shares = (turns * stride + first for stride, first in zip(CANDIDATE_STRIDES, (u, v), strict=True))
    x, y = (((at - at.floor()) * size).integers() for at, size in zip(shares, (columns, rows), strict=True))
    # A vector's indices have 32 bits and no sign, so they count from the row above the tile.
    base = (corner - width).at_least(0)
    places = y * width + x + (corner - base)
    last = (count - 1 - base).at_most(2**31 - 1).broadcast(CANDIDATES)
    cross = places, places - 1, places + 1, places - width, places + width
    own, *neighbours = ((words + base).gather(at.at_least(0).at_most(last)) & channels for at in cross)
    differences = ((each >> bits & 255) - (own >> bits & 255) for each in neighbours for bits in (0, 8, 16))
    first, *rest = (each.at_least(0 - each) for each in differences)
    chances = sum(rest, first + BASE_CONTRAST).floats()
    total = chances.sum()
    taken = places[0]
    chance = before = chances[0]
    for turn in range(1, CANDIDATES):
        is_past = before > drawn * total
        taken, chance = is_past.choose(taken, places[turn]), is_past.choose(chance, chances[turn])
        before = before + chances[turn]
    weight[0] = weight[0] * total / (chance * CANDIDATES)
    return base + taken


@stage
def _gather_batch(
    images: TrainingImages, pixels: Array, tiles: Array, weights: Array, key: int, first: int, batch: Array
) -> None:
    for ray in range(len(pixels)):
        usable = images.usable[pixels[ray]] if len(images.usable) else True
        batch[ray, column.COLOUR] = images.rgba[pixels[ray], 0]
        batch[ray, column.WEIGHT] = weights[ray] * _F(usable)
    starts = images.starts
    image = 0
    for ray in range(len(pixels)):
        row, pixel = batch[ray], pixels[ray]
        rgba = images.rgba[pixel]
        if pixel < starts[image] or (image + 1 < len(starts) and pixel >= starts[image + 1]):
            image, span = 0, len(starts)
            while span > 1:
                image += span // 2 * (starts[image + span // 2] <= pixel)
                span -= span // 2
        within = np.uint32(pixel - starts[image])
        width = np.uint32(images.cameras[image, WIDTH])
        row[column.PIXEL], row[column.PIXEL + 1] = within % width, within // width
        row[column.TILE], row[column.IMAGE], row[column.INDEX] = tiles[ray], image, first + ray
        _pixel_ray(images.cameras[image], row)
        alpha = _F(rgba[3] if images.background else max(rgba[0], rgba[1], rgba[2], rgba[3]))
        for channel in range(3):
            shift = images.random_background * (_uniform(key, first + ray, 3 + channel) - images.background)
            row[column.BACKGROUND + channel] = images.background + shift
            row[column.COLOUR + channel] = (rgba[channel] + shift * (255 - alpha)) * (1 / 255)
        row[column.JITTER] = _uniform(key, first + ray, 6)
        row[column.JITTER + 1] = _uniform(key, first + ray, 7)


@stage
def _pixel_ray(camera: Array, row: Array) -> None:
    """Fill in the origin and the direction of a batch's row, from its pixel."""
    x = (row[column.PIXEL] + 0.5 - camera[CX]) / camera[FX]
    y = (row[column.PIXEL + 1] + 0.5 - camera[CY]) / camera[FY]
    z = 1.0
    has_lens = False
    for term in camera[LENS:]:
        has_lens |= term != 0
    if has_lens:
        x, y = _undistort(x, y, camera[LENS:])
        angle = math.sqrt(x * x + y * y) * camera[FISHEYE]  # 0 unless it is a fisheye
        if angle > 0:
            x, y, z = x * math.sin(angle) / angle, y * math.sin(angle) / angle, math.cos(angle)
    for axis in range(3):
        right, up, back = camera[4 * axis], camera[4 * axis + 1], camera[4 * axis + 2]
        row[column.ORIGIN + axis] = camera[4 * axis + 3]
        row[column.DIRECTION + axis] = right * x - up * y - back * z
