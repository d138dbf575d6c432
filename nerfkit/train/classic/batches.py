"""Choosing the pixels of a step. The choice depends only on the seed and the step."""

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays, camera_table, pixel_rays
from nerfkit.config.settings import TrainSettings
from nerfkit.data.pixels import PixelStore
from nerfkit.kernels import key_of, window_places
from nerfkit.kernels.classic_types import Album, Window
from nerfkit.train.step import JITTER, NOISE, ORDER, PIXELS, SWAPS, step_random

_SWAPS_AT_ONCE = 8192


class Batches:
    """They are numbered from the start of the run. Each step has `accumulate` of them."""

    def __init__(self, store: PixelStore, train: TrainSettings) -> None:
        self._store, self._train = store, train
        self.cameras = camera_table(store.cameras)

    def of_step(self, step: int) -> range:
        return range(step * self._train.accumulate, (step + 1) * self._train.accumulate)

    def album(self) -> Album | None:
        """The images, unless masks or `valid_ratio` make a batch other than its window."""
        store, train = self._store, self._train
        if len(store.usable) or (train.no_batching and train.valid_ratio >= 0):
            return None
        return Album(torch.from_numpy(store.rgba), torch.from_numpy(store.starts[:-1]), self.cameras.float())

    def keys(self, number: int) -> tuple[int, int]:
        return key_of(self._train.seed, JITTER, number), key_of(self._train.seed, NOISE, number)

    def window(self, number: int, cropped: bool) -> Window:
        store, train = self._store, self._train
        if not train.no_batching:
            return Window(
                key_of(train.seed, ORDER), number * train.N_rand, 0, len(store.rgba), len(store.rgba), 0
            )
        image = key_of(train.seed, PIXELS, number) % len(store.cameras)
        camera, share = store.cameras[image], train.precrop_frac if cropped else 1
        rows, columns = _centre(camera.height, share), _centre(camera.width, share)
        start = int(store.starts[image]) + rows.start * camera.width + columns.start
        return Window(
            key_of(train.seed, ORDER, number), 0, start, len(rows) * len(columns), len(columns), camera.width
        )

    def batch(self, number: int, cropped: bool) -> tuple[Rays, Tensor, np.ndarray]:
        """`N_rand` rays, their [N_rand, 3] colours, and the index of each one's image."""
        store, train, window = self._store, self._train, self.window(number, cropped)
        places = window_places(window, train.N_rand).numpy()
        if train.no_batching and train.valid_ratio >= 0:
            self._favour_the_object(places, window, number)
        if len(store.usable):
            self._unmask(places, number)
        images = np.searchsorted(store.starts, places, side="right") - 1
        rays = pixel_rays(self.cameras[images], torch.from_numpy(places - store.starts[images]))
        return rays, torch.from_numpy(store.rgba[places, :3]).float() / 255, images

    def _unmask(self, places: np.ndarray, number: int) -> None:
        """Swap each masked pixel for a usable one from anywhere."""
        usable, random = self._store.usable, step_random(self._train.seed, SWAPS, number)
        while len(masked := np.flatnonzero(~usable[places])):
            tries = random.integers(len(usable), size=_SWAPS_AT_ONCE)
            found = tries[usable[tries]][: len(masked)]
            places[masked[: len(found)]] = found

    def _favour_the_object(self, places: np.ndarray, window: Window, number: int) -> None:
        """Unless it is most of the window already."""
        rows = window.start + np.arange(window.size // window.columns) * window.stride
        every = (rows[:, None] + np.arange(window.columns)).ravel()
        random = step_random(self._train.seed, PIXELS, number)
        solid = self._store.rgba[every, 3] > 0
        if 0 < 2 * solid.sum() <= len(solid):
            wanted = min(int(len(places) * self._train.valid_ratio), int(solid.sum()))
            for part, pool in ((places[:wanted], every[solid]), (places[wanted:], every[~solid])):
                part[:] = random.choice(pool, len(part), replace=len(part) > len(pool))


def _centre(size: int, share: float) -> range:
    margin = min(int(size * (1 - share) / 2), (size - 1) // 2)
    return range(margin, size - margin)
