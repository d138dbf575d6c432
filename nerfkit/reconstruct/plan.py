"""Choosing the resolution and the training time that suit a scene and a machine."""

import math
from typing import NamedTuple

from nerfkit.data.scene import Scene
from nerfkit.host.gpus import uses_cuda
from nerfkit.host.threads import thread_count

HELD_OUT = 4  # photos of a capture, for the report's score
_PHOTO_PIXELS = 0.7e6  # as many as training on two CPU threads can make use of
_SECONDS_PER_MEGAPIXEL = 6.0  # of all the training photos, on two CPU threads
_MAX_PHOTO_PIXELS, _MAX_TOTAL_PIXELS = 2e6, 500e6
_MIN_SECONDS, _MAX_SECONDS = 30, 150
_GPU_THREADS = 32  # what a GPU counts as. This is a choice, and not a measurement.


class TrainingBudget(NamedTuple):
    factor: int  # by which the full-size images are shrunk
    seconds: float  # of training


def plan_for(scene: Scene, device: str) -> TrainingBudget:
    """Choose a budget. With n times the threads, photos get sqrt(n) times the pixels, each in 1 / sqrt(n) the time."""
    threads = _GPU_THREADS if uses_cuda(device) else thread_count()
    speedup = math.sqrt(threads / 2)
    cameras = scene.cameras("train")
    total = sum(camera.pixels for camera in cameras)
    wanted = min(_PHOTO_PIXELS * speedup, _MAX_PHOTO_PIXELS) * len(cameras)
    factor = max(round(math.sqrt(total / wanted)), math.ceil(math.sqrt(total / _MAX_TOTAL_PIXELS)))
    seconds = _SECONDS_PER_MEGAPIXEL * total / factor**2 / 1e6 / speedup
    seconds = min(max(10 * round(seconds / 10), _MIN_SECONDS), _MAX_SECONDS)
    return TrainingBudget(factor * scene.shrunk_by, seconds)
