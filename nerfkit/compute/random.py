"""Random choices as hashes of a 32-bit key and a ray's index in the whole batch.

They need no state, and are the same on any device, in any chunks and at any number of ranks.

R  rays
"""

import hashlib
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

GOLDEN, MIXER = 0x61C88647, 0x45D9F3B  # the hash's multipliers
FEISTEL_ROUNDS = 6
_WORD = 0xFFFFFFFF
Words = TypeVar("Words", Tensor, np.ndarray)
PIXELS, ORDER, JITTER, PROBES, SWAPS, NOISE = range(6)
"""Separate streams of random numbers. A key is made from the seed, one of these, and the step."""


def key_of(*numbers: int) -> int:
    """Hash numbers to a 32-bit key. Starting a NumPy generator would take 1% of a short step."""
    return int.from_bytes(hashlib.blake2b(b" ".join(b"%d" % n for n in numbers), digest_size=4).digest())


def mix(words: Words) -> Words:
    """Return a hash of the low 32 bits of int64s."""
    words = words & _WORD
    for _ in range(2):
        words = ((words ^ words >> 16) * MIXER) & _WORD
    return words ^ words >> 16


def uniforms(key: int | Tensor, rays: Tensor, count: int = 8) -> Tensor:
    """Return [R, count] uniform numbers in [0, 1), for [R] indices of rays."""
    counters = (count * rays[:, None] + torch.arange(count, device=rays.device)) & _WORD
    return (mix(key + counters * GOLDEN) >> 8) * 2.0**-24


def normals(key: int | Tensor, rays: Tensor, count: int) -> Tensor:
    """Return [R, count] standard normal numbers for [R] indices of rays, by the Box-Muller transform."""
    radii, turns = uniforms(key, rays, 2 * count).split(count, dim=1)
    return (-2 * (1 - radii).log()).sqrt() * (2 * torch.pi * turns).cos()


def half_bits(size: int) -> int:
    return max(1, ((size - 1).bit_length() + 1) // 2)


def shuffled(positions: Tensor, size: int, key: int) -> Tensor:
    """Return the entries at `positions` of an infinite sequence of permutations of `range(size)`, none of them stored.

    Each permutation is a Feistel network on the next power of four, applied until it lands in range.
    """
    half = half_bits(size)
    rounds, values = np.divmod(
        positions.numpy(), size
    )  # NumPy is several times quicker at these many small steps
    keys = mix(key + (rounds & _WORD) * GOLDEN)
    mask = (1 << half) - 1
    pending = np.arange(len(values))
    while len(pending):
        left, right, own = values[pending] >> half, values[pending] & mask, keys[pending]
        for turn in range(FEISTEL_ROUNDS):
            left, right = right, left ^ mix(own + (right * FEISTEL_ROUNDS + turn) * GOLDEN) & mask
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return torch.from_numpy(values)
