"""Choosing the pixels of a step. The choice depends only on the seed and the step."""

import functools

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays, camera_table, pixel_rays
from nerfkit.config.settings import TrainSettings
from nerfkit.data.pixels import PixelStore
from nerfkit.train.step import ORDER, PIXELS, SWAPS, step_random

_SWAPS_AT_ONCE = 8192


class Batches:
    def __init__(self, store: PixelStore, train: TrainSettings) -> None:
        self._store, self._train = store, train
        self.cameras = camera_table(store.cameras)

    def batch(self, step: int, cropped: bool) -> tuple[Rays, Tensor, np.ndarray]:
        """`N_rand` rays, their [N_rand, 3] colours, and the index of each one's image."""
        store, train = self._store, self._train
        if train.no_batching:
            random = step_random(train.seed, PIXELS, step)
            image = int(random.integers(len(store.cameras)))
            places = store.starts[image] + self._from_image(image, cropped, random)
        else:
            places = shuffled(np.arange(train.N_rand) + step * train.N_rand, len(store.rgba), train.seed)
        if len(store.usable):
            self._unmask(places, step)
        images = np.searchsorted(store.starts, places, side="right") - 1
        rays = pixel_rays(self.cameras[images], torch.from_numpy(places - store.starts[images]))
        return rays, torch.from_numpy(store.rgba[places, :3]).float() / 255, images

    def _unmask(self, places: np.ndarray, step: int) -> None:
        """Swap each masked pixel for a usable one from anywhere."""
        usable, random = self._store.usable, step_random(self._train.seed, SWAPS, step)
        while len(masked := np.flatnonzero(~usable[places])):
            tries = random.integers(len(usable), size=_SWAPS_AT_ONCE)
            found = tries[usable[tries]][: len(masked)]
            places[masked[: len(found)]] = found

    def _from_image(self, image: int, cropped: bool, random: np.random.Generator) -> np.ndarray:
        train, camera = self._train, self._store.cameras[image]
        share = train.precrop_frac if cropped else 1
        rows, columns = _centre(camera.height, share), _centre(camera.width, share)
        chosen = _choose(len(rows) * len(columns), train.N_rand, random)
        if train.valid_ratio >= 0:
            solid = self._store.image(image)[..., 3][np.ix_(rows, columns)].ravel() > 0
            if 0 < 2 * solid.sum() <= len(solid):
                wanted = min(int(train.N_rand * train.valid_ratio), int(solid.sum()))
                pools = [(np.flatnonzero(solid), wanted), (np.flatnonzero(~solid), train.N_rand - wanted)]
                chosen = np.concatenate([pool[_choose(len(pool), count, random)] for pool, count in pools])
        return rows[chosen // len(columns)] * camera.width + columns[chosen % len(columns)]


def _centre(size: int, share: float) -> np.ndarray:
    margin = min(int(size * (1 - share) / 2), (size - 1) // 2)
    return np.arange(margin, size - margin)


def _choose(available: int, count: int, random: np.random.Generator) -> np.ndarray:
    return random.choice(available, count, replace=count > available)


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The entries at `positions` of an endless run of permutations of `range(size)`, none of them stored.

    Each permutation is a Feistel network on the next power of four, applied until it lands in range.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << half) - 1)
    epochs, values = positions // size, (positions % size).astype(np.uint64)
    for epoch in np.unique(epochs).tolist():
        pending = np.flatnonzero(epochs == epoch)
        while len(pending):
            left, right = values[pending] >> np.uint64(half), values[pending] & mask
            for key in _keys(seed, epoch):
                mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
                mixed = (mixed ^ (mixed >> np.uint64(29))) * key
                left, right = right, left ^ (mixed >> np.uint64(64 - half))
            values[pending] = left << np.uint64(half) | right
            pending = pending[values[pending] >= size]
    return values.astype(np.int64)


@functools.lru_cache(maxsize=2)
def _keys(seed: int, epoch: int) -> np.ndarray:
    return step_random(seed, ORDER, epoch).integers(1 << 64, size=8, dtype=np.uint64) | np.uint64(1)
