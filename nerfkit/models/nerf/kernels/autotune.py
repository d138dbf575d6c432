"""Autotuning: measuring which of two kernels trains a network faster on this CPU.

bfloat16 is twice as fast as float32 on some processors and slower on others, and torch's products cannot skip
zeros as the tiles do. So it is measured. The verdict is cached, so that a resumed run keeps its precision.
"""

import contextlib
import hashlib
import time

import torch

from nerfkit import __version__
from nerfkit.compute.devices import hardware_name
from nerfkit.compute.work import Work
from nerfkit.files import cache_dir, write_file
from nerfkit.rays.samples import Samples

from .types import Kernel, Network

_RAYS, _SAMPLES, _ROUNDS = 64, 128, 4


def speed_ratio(first: Kernel, second: Kernel, network: Network) -> float:
    """Return how many times as fast as `second` the kernel `first` trains this network."""
    key = f"{hardware_name(torch.device('cpu'))} {torch.__version__} {__version__} {network.flops}"
    path = cache_dir() / f"autotune-{hashlib.sha256(key.encode()).hexdigest()[:16]}.txt"
    with contextlib.suppress(OSError, ValueError):
        return float(path.read_text())
    samples = _near_a_surface(network.coordinates)
    # They alternate, and each one's best time counts, which leaves out compiling and the machine's other work.
    times = [[_seconds(kernel, network, samples) for kernel in (first, second)] for _ in range(_ROUNDS)]
    ratio = min(pair[1] for pair in times) / min(pair[0] for pair in times)
    with contextlib.suppress(OSError):
        write_file(path, repr(ratio))
    return ratio


def _seconds(kernel: Kernel, network: Network, samples: Samples) -> float:
    """Time a forward and a backward pass that leave the weights' gradients alone."""
    start = time.perf_counter()
    output = kernel(network, samples, Work())
    torch.autograd.grad(output.density.sum() + output.colour.sum(), network.trunk[0].weight)
    return time.perf_counter() - start


def _near_a_surface(coordinates: int) -> Samples:
    """Return short stretches of rays, as importance sampling makes them, in which every sample has a gradient."""
    starts, steps = torch.rand(2, _RAYS, 1, coordinates, generator=torch.Generator().manual_seed(0)) * 2 - 1
    points = (starts + steps * torch.linspace(0, 0.5, _SAMPLES)[:, None]).flatten(0, 1)
    views = torch.nn.functional.normalize(steps[:, 0, :3])
    counts = torch.full((_RAYS,), _SAMPLES)
    return Samples(points, torch.zeros(len(points)), torch.full((len(points),), 1e3), counts, views)
