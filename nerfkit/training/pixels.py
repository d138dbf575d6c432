"""Choosing the pixels of a step. The choice depends only on the seed, the step and the error map.

T  tiles of the training images
"""

import math
from collections.abc import Mapping

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.camera import FX
from nerfkit.cameras.rays import camera_table
from nerfkit.config.settings import TrainSettings
from nerfkit.data.pixels import PixelStore
from nerfkit.kernels import Backend, key_of
from nerfkit.kernels.pixel_types import TILE_MOMENTUM, TileBatch, Tiles, TrainingImages, Window
from nerfkit.models.schedule import ORDER, PIXELS, SWAPS, Plan, Schedule

_SWAPS_AT_ONCE = 8192
_LEAST_SIDE, _MOST_TILES = 8, 100_000  # tiles grow with the data, so that each is sampled often
_FIRST_ERROR, _MARGIN_TILES = 0.003, 2  # assumed on and around the object, until its tiles have been sampled
_FLOOR = 0.2  # added to each tile's probability, as a share of their mean
_QUANTILES_PER_TILE = 10


class PixelSampler:
    """Samples from an error map, or else in a shuffled order: of all the pixels, or of one image's for each batch."""

    def __init__(
        self,
        store: PixelStore,
        train: TrainSettings,
        schedule: Schedule,
        backend: Backend,
        state: Mapping[str, Tensor],
    ) -> None:
        self._store, self._train, self._device = store, train, backend.device
        arrays = map(torch.from_numpy, (store.rgba, store.usable, store.starts[:-1]))
        cameras, backgrounds = (
            camera_table(store.cameras).float(),
            (float(store.white), schedule.random_background),
        )
        self._favours_object = train.no_batching and train.valid_ratio >= 0
        on_host = not schedule.samples_by_error and (self._favours_object or len(store.usable) > 0)
        self._kernels, self.images = backend.pixel_kernels(
            TrainingImages._make([*arrays, cameras, *backgrounds]), on_host
        )
        self.error_map = None
        if schedule.samples_by_error:
            self.error_map = ErrorMap(store, backend.device, self.images.cameras.device, state.get("focus"))

    def sample(self, step: int, rays: range, plan: Plan) -> Tensor:
        """Return the [len(rays), BATCH_COLUMNS] table of some of a step's rays, on the model's device."""
        kernels, images, key = self._kernels, self.images, key_of(self._train.seed, step)
        if self.error_map:
            pixels, tiles, weights = kernels.tile_pixels(images, self.error_map.tiles, key, rays, plan.rays)
        else:
            # Batches are numbered through the run.
            size, first = self._train.N_rand, step * self._train.accumulate
            numbers = range(first + rays.start // size, first + math.ceil(rays.stop / size))
            pixels = torch.cat([self._shuffled(number, plan.cropped) for number in numbers])
            pixels, weights = pixels[rays.start % size :][: len(rays)], images.cameras.new_ones(len(rays))
            tiles = torch.zeros_like(pixels, dtype=torch.int32)
        return kernels.gather_batch(images, pixels, tiles, weights, key, rays.start).to(self._device)

    def unsampled(self, step: int, plan: Plan, *corrections: Tensor) -> TileBatch:
        """Return what a kernel needs to sample the same batch itself. `corrections` are its last three fields."""
        assert self.error_map
        key = key_of(self._train.seed, step)
        return TileBatch(
            self.images, self.error_map.tiles, self.error_map.errors, key, plan.rays, *corrections
        )

    def set_poses(self, poses: np.ndarray) -> None:
        """Cast rays from these [images, 3, 4] poses from now on."""
        self.images.cameras[:, :FX].copy_(torch.from_numpy(poses).flatten(1).float())

    def reset(self) -> None:
        if self.error_map:
            self.error_map.reset()

    def _shuffled(self, number: int, cropped: bool) -> Tensor:
        """Return the `N_rand` pixels of a batch."""
        store, train = self._store, self._train
        window = Window(
            key_of(train.seed, ORDER), number * train.N_rand, 0, len(store.rgba), len(store.rgba), 0
        )
        if train.no_batching:
            image = key_of(train.seed, PIXELS, number) % len(store.cameras)
            camera, share = store.cameras[image], train.precrop_frac if cropped else 1
            rows, columns = _centre(camera.height, share), _centre(camera.width, share)
            start, size = (
                int(store.starts[image]) + rows.start * camera.width + columns.start,
                len(rows) * len(columns),
            )
            window = Window(key_of(train.seed, ORDER, number), 0, start, size, len(columns), camera.width)
        pixels = self._kernels.window_pixels(self.images, window, train.N_rand)
        if self._favours_object:
            self._favour_the_object(pixels.numpy(), window, number)
        if len(store.usable):
            self._unmask(pixels.numpy(), number)
        return pixels

    def _unmask(self, places: np.ndarray, number: int) -> None:
        """Swap each masked pixel for a usable one from anywhere."""
        usable, random = self._store.usable, np.random.default_rng([self._train.seed, SWAPS, number])
        while len(masked := np.flatnonzero(~usable[places])):
            tries = random.integers(len(usable), size=_SWAPS_AT_ONCE)
            found = tries[usable[tries]][: len(masked)]
            places[masked[: len(found)]] = found

    def _favour_the_object(self, places: np.ndarray, window: Window, number: int) -> None:
        """Give the object `valid_ratio` of the pixels, unless it is most of the window already."""
        rows = window.start + np.arange(window.size // window.columns) * window.stride
        every = (rows[:, None] + np.arange(window.columns)).ravel()
        random = np.random.default_rng([self._train.seed, PIXELS, number])
        solid = self._store.rgba[every, 3] > 0
        if 0 < 2 * solid.sum() <= len(solid):
            wanted = min(int(len(places) * self._train.valid_ratio), int(solid.sum()))
            for part, pool in ((places[:wanted], every[solid]), (places[wanted:], every[~solid])):
                part[:] = random.choice(pool, len(part), replace=len(part) > len(pool))


class ErrorMap:
    """The recent squared error of each tile of the images. A tile is sampled in proportion to its root."""

    def __init__(
        self, store: PixelStore, device: torch.device, sampled_on: torch.device, state: Tensor | None
    ) -> None:
        """The errors are recorded on `device`. A `state` from images of another size is of no use, and is left out."""
        self._side = side = max(_LEAST_SIDE, math.ceil(math.sqrt(len(store.rgba) / _MOST_TILES)))
        tiles = (_tiles(store, image, side) for image in range(len(store.cameras)))
        corners, sizes, self._is_solid = map(np.concatenate, zip(*tiles, strict=True))
        self._corners = torch.from_numpy(corners).to(sampled_on)
        self._sizes = torch.from_numpy(sizes / len(store.rgba)).float().to(sampled_on)  # [T] shares of pixels
        self._padded = torch.zeros(1 + len(sizes), device=device)  # the first is for rays without a tile
        self.errors = self._padded[1:]
        if state is None or state.shape != (2, len(sizes)):
            self.reset()
        elif not (state.isfinite() & (state >= 0)).all():
            raise ValueError("the tiles' errors must be finite, and not negative")
        else:
            self.errors.copy_(state[0])
            self.rebuild(state[1].float())

    def reset(self) -> None:
        self.errors.copy_(torch.from_numpy((self._is_solid * _FIRST_ERROR).astype(np.float32)))
        self.rebuild()

    def record(self, tiles: Tensor, errors: Tensor, is_finite: Tensor) -> None:
        """Take in a step's `StepTotals.ray_errors`. Of several rays in a tile, the last counts."""
        tiles = tiles * ((tiles != F.pad(tiles[1:], (0, 1))) & is_finite)
        self._padded.scatter_(0, tiles, self._padded.index_select(0, tiles).lerp_(errors, TILE_MOMENTUM))

    def rebuild(self, errors: Tensor | None = None) -> None:
        """Sample by the errors so far, or by these, from now on."""
        device = self._corners.device
        self._in_use = (self.errors if errors is None else errors).to(device, copy=True)
        density = self._in_use.sqrt()  # of the probability, over the pixels
        chances = self._sizes * (density / (self._sizes * density).sum().clamp(min=1e-20) + _FLOOR)
        # The counts have a fixed total, so that a GPU need not report it. Integers make every rank's sums alike.
        spare, tiles = _QUANTILES_PER_TILE * len(chances), len(chances)
        passed = F.pad((chances * 2.0**32).long().cumsum(0), (1, 0))
        # Every tile is listed, and is weighed by its count and not by its chance, so that the loss is unbiased.
        counts = (passed * spare // passed[-1]).diff().int() + 1
        quantiles = torch.repeat_interleave(counts, output_size=spare + tiles)
        self.tiles = Tiles(self._corners, self._side, quantiles, self._sizes * ((spare + tiles) / counts))

    def state(self) -> dict[str, Tensor]:
        return {"focus": torch.stack([self.errors.cpu(), self._in_use.cpu()])}


def _tiles(store: PixelStore, image: int, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one image's rows of `Tiles.corners`, their counts of pixels, and whether each is near the object."""
    camera, margin = store.cameras[image], np.ones((2 * _MARGIN_TILES + 1,) * 2, np.uint8)
    columns, rows = np.meshgrid(np.arange(0, camera.width, side), np.arange(0, camera.height, side))
    sizes = np.minimum(side, camera.width - columns) * np.minimum(side, camera.height - rows)
    solid = cv2.dilate(np.ascontiguousarray(store.silhouette(image, unknown=0)[::side, ::side]), margin) > 0
    tiles = np.column_stack([np.full(rows.size, image), columns.ravel(), rows.ravel()]).astype(np.int32)
    return tiles, sizes.ravel(), solid.ravel()


def _centre(size: int, share: float) -> range:
    margin = min(int(size * (1 - share) / 2), (size - 1) // 2)
    return range(margin, size - margin)
