"""The size and the time that suit a scene and a machine."""

import math
from typing import NamedTuple

from nerfkit.data.scene import Scene
from nerfkit.host.gpus import uses_cuda
from nerfkit.host.threads import thread_count

# For two CPU threads: the pixels of an image that training can make use of, and its seconds for each million in all.
_IMAGE_PIXELS, _SECONDS_A_MEGAPIXEL = 0.7e6, 6.0
_MOST_IMAGE_PIXELS, _MOST_PIXELS = 2e6, 500e6
_LEAST_SECONDS, _MOST_SECONDS = 30, 210
_GPU_THREADS = 32  # what a GPU counts as. This is a choice, and not a measurement.


class Plan(NamedTuple):
    factor: int  # by which the full-size images are shrunk
    seconds: float  # of training


def plan_for(scene: Scene, device: str) -> Plan:
    """A faster machine spends half of its advantage, as a power, on larger images, and the rest on less time."""
    threads = _GPU_THREADS if uses_cuda(device) else thread_count()
    advantage, cameras = math.sqrt(threads / 2), scene.cameras("train")
    total = sum(camera.pixels for camera in cameras)
    wanted = min(_IMAGE_PIXELS * advantage, _MOST_IMAGE_PIXELS) * len(cameras)
    factor = max(round(math.sqrt(total / wanted)), math.ceil(math.sqrt(total / _MOST_PIXELS)))
    seconds = _SECONDS_A_MEGAPIXEL * total / factor**2 / 1e6 / advantage
    return Plan(factor * scene.shrunk_by, min(max(10 * round(seconds / 10), _LEAST_SECONDS), _MOST_SECONDS))
