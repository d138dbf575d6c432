"""How many Gaussians suit a run."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.compute.backend import Backend
from nerfkit.compute.chunks import free_bytes
from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.data.scene import spaced_indices, subsample
from nerfkit.errors import InputError
from nerfkit.host.threads import thread_count

from .settings import SplatSettings

# A view with this many pixels that are not background should have this many Gaussians, in a run of this many photos.
# More Gaussians could show more, and would each get fewer updates. A larger photo has less detail in each pixel.
_AT_PIXELS, _IN_VIEW, _AT_PHOTOS = 100_000, 115_000, 8000
_PIXELS_POWER, _PHOTOS_POWER = 0.8, 0.3
_MAX_PER_PIXEL = 2.0
# That is for foliage, whose neighbouring pixels differ by this many levels. Plainer photos need fewer.
_AT_CONTRAST, _CONTRAST_POWER, _CONTRAST_FACTORS = 14.0, 0.6, (0.5, 1.25)
_MIN_PIXELS = 20  # of all the photos, for each Gaussian. With fewer, it would learn one photo's noise.
_MIN_COUNT = 256
_BYTES = 1300  # for each Gaussian, at the peak
_MEMORY_SHARE = 0.7  # of what is free
_SAMPLES_PER_PIXEL = 160  # in a typical step
# Samples in a second. These only set the first count: the later ones follow the speed that was measured.
_THREAD_SPEED, _GPU_SPEED = 6e8, 3e10
_VIEWS, _POINTS = 16, 4000  # that are sampled


class Budget:
    def __init__(self, settings: Settings, store: PixelStore, backend: Backend, held: int = 0) -> None:
        """`held` is the count of Gaussians that are in memory already."""
        self._train = settings.train
        self._max_splats = settings.group(SplatSettings).max_splats
        self._cameras = store.cameras
        self._photos_per_step = settings.train.accumulate * backend.world.size
        self._backend = backend
        indices = spaced_indices(len(store.cameras), _VIEWS)
        pixels, differences = np.mean([_shown(store, index) for index in indices], axis=0)
        self.pixels = max(1.0, float(pixels))
        contrast = differences / self.pixels
        self._detail = np.clip((contrast / _AT_CONTRAST) ** _CONTRAST_POWER, *_CONTRAST_FACTORS)
        room = _MEMORY_SHARE * free_bytes(backend.device) / _BYTES / backend.world.local_size
        fitting = held + min(backend.world.all_gather_json(int(room)))
        if self._max_splats and self._max_splats > fitting:
            needs = f"max_splats = {self._max_splats:,} needs about {self._max_splats * _BYTES / 1e9:.2g} GB"
            raise InputError(f"{needs}, and the free memory has room for {fitting:,}")
        self.limit = self._max_splats or max(_MIN_COUNT, fitting)

    def count(self, means: Tensor, samples_per_s: float | None = None) -> int:
        """Return the count to grow to, for Gaussians that are spread like these. Every rank must call it."""
        in_view = _IN_VIEW * self._detail * (self.pixels / _AT_PIXELS) ** _PIXELS_POWER
        in_view *= (self._photos(samples_per_s) / _AT_PHOTOS) ** _PHOTOS_POWER
        wanted = min(in_view, _MAX_PER_PIXEL * self.pixels) / _share_in_view(means, self._cameras)
        wanted = max(_MIN_COUNT, min(wanted, self.pixels * len(self._cameras) / _MIN_PIXELS))
        return self._max_splats or min(self.limit, *self._backend.world.all_gather_json(int(wanted)))

    def _photos(self, samples_per_s: float | None) -> float:
        """Return how many photos the whole run will train on."""
        by_steps = self._train.N_iters * self._photos_per_step
        if not self._train.max_time:
            return by_steps
        if samples_per_s is None:
            is_cpu = self._backend.device.type == "cpu"
            samples_per_s = _THREAD_SPEED * thread_count() if is_cpu else _GPU_SPEED
        samples = samples_per_s * self._train.max_time * self._backend.world.size
        return min(by_steps, samples / (_SAMPLES_PER_PIXEL * self.pixels))


def _shown(store: PixelStore, index: int) -> tuple[int, int]:
    """Return the count of a photo's pixels that are not background, and the sum of their steps to a neighbour."""
    is_shown = store.silhouette(index, unknown=0) > 0
    green = store.image(index)[..., 1].astype(np.int16)
    steps = np.abs(green[1:, 1:] - green[:-1, :-1]) * (is_shown[1:, 1:] & is_shown[:-1, :-1])
    return int(is_shown.sum()), int(steps.sum())


def _share_in_view(means: Tensor, cameras: Sequence[Camera]) -> float:
    points = means.detach()[spaced_indices(len(means), _POINTS)].cpu()
    shares = [camera.in_frame(camera.project(points)).float().mean() for camera in subsample(cameras, _VIEWS)]
    return max(float(torch.stack(shares).mean().nan_to_num(1)), 1 / len(cameras))
