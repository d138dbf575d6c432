"""Drawing a training batch, and the rays of pixels."""

import math

import numpy as np

from nerfkit.cameras.lens import undistort
from nerfkit.host.jit import helper, stage
from nerfkit.kernels.hash_types import TILE_MEMORY, Deck, Draw, Shots, Source, Targets

_F = np.float32
_undistort = helper(undistort)


@helper
def _uniform(key: int, ray: int, which: int) -> np.float32:
    mixed = (key + (8 * ray + which) * 0x61C88647) & 0xFFFFFFFF
    for _ in range(2):
        mixed = ((mixed ^ mixed >> 16) * 0x45D9F3B) & 0xFFFFFFFF
    return _F((mixed ^ mixed >> 16) >> 8) * _F(2.0**-24)


@helper
def aim(camera: np.ndarray, column: int, row: int, shots: Shots, ray: int) -> None:
    x, y = (column + 0.5 - camera[14]) / camera[12], (row + 0.5 - camera[15]) / camera[13]
    z, has_lens = 1.0, False
    for term in camera[18:]:
        has_lens |= term != 0
    if has_lens:
        x, y = _undistort(x, y, camera[18:])
        angle = math.sqrt(x * x + y * y) * camera[24]  # 0 unless it is a fisheye
        if angle > 0:
            x, y, z = x * math.sin(angle) / angle, y * math.sin(angle) / angle, math.cos(angle)
    for axis in range(3):
        shots.origins[ray, axis] = camera[4 * axis + 3]
        shots.directions[ray, axis] = (
            camera[4 * axis] * x - camera[4 * axis + 1] * y - camera[4 * axis + 2] * z
        )


@stage
def draw_rays(source: Source, draw: Draw, first: int, end: int, shots: Shots, targets: Targets) -> None:
    """Fill in the batch's rays from `first` to `end`."""
    pictures, deck = source
    # Each loop waits for memory once a ray. Kept short, they let many of those waits overlap.
    for ray in range(first, end):
        place = (ray + np.float64(_uniform(draw.key, ray, 0))) * (len(deck.cards) / draw.rays)
        targets.tiles[ray] = deck.cards[min(int(place), len(deck.cards) - 1)]
    for ray in range(first, end):
        for part in range(3):  # float32 holds these exactly
            targets.colours[ray, part] = pictures.tiles[targets.tiles[ray], part]
    for ray in range(first, end):
        image = int(targets.colours[ray, 0])
        column = int(targets.colours[ray, 1])
        row = int(targets.colours[ray, 2])
        camera = pictures.cameras[image]
        column += int(_uniform(draw.key, ray, 1) * _F(min(pictures.side, int(camera[16]) - column)))
        row += int(_uniform(draw.key, ray, 2) * _F(min(pictures.side, int(camera[17]) - row)))
        aim(camera, column, row, shots, ray)
        targets.pixels[ray] = pictures.starts[image] + row * int(camera[16]) + column
    for ray in range(first, end):
        for channel in range(3):
            targets.colours[ray, channel] = pictures.rgba[targets.pixels[ray], channel]
        targets.counted[ray] = pictures.usable[targets.pixels[ray]] if len(pictures.usable) else True
    for ray in range(first, end):
        colour, alpha = targets.colours[ray], _F(pictures.rgba[targets.pixels[ray], 3])
        if pictures.background == 0:
            alpha = max(alpha, colour[0], colour[1], colour[2])
        for channel in range(3):
            shift = draw.tint * (_uniform(draw.key, ray, 3 + channel) - pictures.background)
            shots.backgrounds[ray, channel] = pictures.background + shift
            colour[channel] = (colour[channel] + shift * (255 - alpha)) * (1 / 255)
        shots.dice[ray, 0], shots.dice[ray, 1] = _uniform(draw.key, ray, 6), _uniform(draw.key, ray, 7)


@stage
def record_errors(deck: Deck, tiles: np.ndarray, errors: np.ndarray) -> float:
    total = 0.0
    for ray in range(len(tiles)):
        tile = tiles[ray]
        total += deck.worth[tile] * errors[ray]
        if ray + 1 == len(tiles) or tiles[ray + 1] != tile:
            deck.errors[tile] += _F(TILE_MEMORY) * (errors[ray] - deck.errors[tile])
    return total / len(tiles)
