"""How many rays and samples are processed at once, and retrying with fewer when memory runs out."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from nerfkit.config.options import AUTO
from nerfkit.config.settings import ComputeSettings
from nerfkit.errors import RunError
from nerfkit.host.limits import free_memory_bytes, is_out_of_memory

log = logging.getLogger(__name__)

T = TypeVar("T")

_FOR_SAMPLES, _FOR_RAYS = 0.4, 0.2  # shares of the free memory
# Rays and samples. More gain nothing: they outgrow a CPU's cache, and a GPU is already busy.
_MAX_ON_CPU, _MAX_ON_GPU = (1 << 15, 1 << 16), (1 << 17, 1 << 19)
_MIN_SIZE = 64
_CPU_TORCH_RAYS = 4096  # past this many, plain torch's tables of samples outgrow a CPU's cache


@dataclass
class ChunkSizes:
    """The most rays and samples that are in flight at once, which are `--chunk` and `--netchunk`."""

    rays: int
    samples: int

    @classmethod
    def fitted(
        cls, compute: ComputeSettings, device: torch.device, ray_bytes: int, sample_bytes: int
    ) -> "ChunkSizes":
        """Return the sizes that `compute` asks for. Under `auto`, each is the largest power of two that fits."""

        def size(given: int | str, fits: float, cap: int) -> int:
            return min(cap, 1 << max(_MIN_SIZE, int(fits)).bit_length() - 1) if given == AUTO else int(given)

        free = free_bytes(device)
        max_rays, max_samples = _MAX_ON_GPU if device.type == "cuda" else _MAX_ON_CPU
        rays = size(compute.chunk, free * _FOR_RAYS / ray_bytes, max_rays)
        return cls(rays, size(compute.netchunk, free * _FOR_SAMPLES / sample_bytes, max_samples))

    def torch_rays(self, device: torch.device) -> int:
        """Return the most rays that plain torch should take at once."""
        return min(self.rays, _CPU_TORCH_RAYS) if device.type == "cpu" else self.rays

    def retrying(self, attempt: Callable[[], T], release: Callable[[], None] = lambda: None) -> T:
        """Call `attempt`, with half the sizes each time that memory runs out. It must be safe to repeat."""
        before = self.rays, self.samples
        while True:
            try:
                result = attempt()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            else:
                if (self.rays, self.samples) != before:
                    words = "Memory ran out, so the batch was split. It was done with --chunk %d and --netchunk %d."
                    log.warning(words, self.rays, self.samples)
                return result
            # Outside the handler, whose traceback holds the failed attempt's tensors.
            if self.rays == self.samples == 1:
                advice = "Close other programs, or use a smaller model"
                raise RunError(f"memory ran out with one ray in flight. {advice}")
            self.rays, self.samples = max(1, self.rays // 2), max(1, self.samples // 2)
            release()
            gc.collect()
            torch.cuda.empty_cache()


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_memory_bytes()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
