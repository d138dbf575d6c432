"""Placing the classic model's samples, on every thread. The twins are in `rays.sampling` and `compute.random`."""

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.compute.jit import Array, stage
from nerfkit.compute.random import GOLDEN, MIXER
from nerfkit.host.threads import in_shares
from nerfkit.rays.sampling import FLOOR

_F = np.float32


def rows_of(tensor: Tensor) -> Array:
    """Return a table for the kernels. If it was expanded from one row, only that is returned."""
    return np.ascontiguousarray((tensor if tensor.stride(0) else tensor[:1]).detach().numpy())


def occupied(cells: Tensor, low: Tensor, side: float, rays: Rays, probes: Tensor) -> Tensor:
    kept = np.zeros((len(probes), probes.shape[2]), bool)
    lines = torch.cat([rays.origins - low, rays.directions], dim=1).detach().div_(side).numpy()
    grid, depths = cells.contiguous().numpy(), rows_of(probes)
    in_shares(lambda start, stop: _look_up(grid, lines, depths, start, stop, kept), len(kept))
    return torch.from_numpy(kept)


@stage
def _look_up(cells: Array, lines: Array, probes: Array, start: int, stop: int, kept: Array) -> None:
    for ray in range(start, stop):
        line, own = lines[ray], probes[min(ray, len(probes) - 1)]
        enter, leave = -np.inf, np.inf
        for axis in range(3):  # with a cell to spare
            inverse = 1 / (np.float64(line[3 + axis]) + 1e-30)
            one, other = (-1 - line[axis]) * inverse, (cells.shape[axis] + 1 - line[axis]) * inverse
            enter, leave = max(enter, min(one, other)), min(leave, max(one, other))
        for probe in range(len(own) if enter < leave else 0):
            for sample in range(own.shape[1]):
                if not enter < own[probe, sample] < leave or kept[ray, sample]:
                    continue
                x = line[0] + line[3] * own[probe, sample]
                y = line[1] + line[4] * own[probe, sample]
                z = line[2] + line[5] * own[probe, sample]
                # Outside the grid is as its outermost layer, which is empty.
                if (
                    0 <= x < _F(cells.shape[0])
                    and 0 <= y < _F(cells.shape[1])
                    and 0 <= z < _F(cells.shape[2])
                ):
                    kept[ray, sample] = cells[np.uint32(x), np.uint32(y), np.uint32(z)]


def uniforms(key: int | Tensor, rays: Tensor, count: int = 8) -> Tensor:
    numbers = np.empty((len(rays), count), np.float32)
    indices, word = rays.contiguous().numpy(), int(key)
    in_shares(lambda start, stop: _hash(word, indices[start:stop], numbers[start:stop]), len(rays))
    return torch.from_numpy(numbers)


@stage
def _hash(key: int, rays: Array, out: Array) -> None:
    for ray in range(len(rays)):
        for index in range(out.shape[1]):
            mixed = (key + (out.shape[1] * rays[ray] + index) * GOLDEN) & 0xFFFFFFFF
            for _ in range(2):
                mixed = ((mixed ^ mixed >> 16) * MIXER) & 0xFFFFFFFF
            out[ray, index] = _F((mixed ^ mixed >> 16) >> 8) * _F(2.0**-24)


def fine_depths(depths: Tensor, weights: Tensor, uniform: Tensor) -> Tensor:
    """Return the coarse depths and their `importance_depths`, in order."""
    out = np.empty((len(weights), weights.shape[1] + uniform.shape[1]), np.float32)
    given = rows_of(depths), weights.contiguous().numpy(), rows_of(uniform)

    def share(start: int, stop: int) -> None:
        _resample(*given, start, stop, np.empty(weights.shape[1], np.float32), out)
        out[start:stop].sort(axis=1)

    in_shares(share, len(out))
    return torch.from_numpy(out)


@stage
def _resample(
    depths: Array, weights: Array, uniform: Array, start: int, stop: int, cdf: Array, out: Array
) -> None:
    coarse = weights.shape[1]
    for ray in range(start, stop):
        own, numbers = depths[min(ray, len(depths) - 1)], uniform[min(ray, len(uniform) - 1)]
        total = passed = 0.0
        for sample in range(1, coarse - 1):
            total += weights[ray, sample] + _F(FLOOR)
        cdf[0] = 0
        for sample in range(1, coarse - 1):
            passed += (weights[ray, sample] + _F(FLOOR)) / _F(total)
            cdf[sample] = passed
        for sample in range(coarse):
            out[ray, sample] = own[sample]
        for index in range(len(numbers)):
            below = -1
            for edge in range(coarse - 1):
                below += not cdf[edge] > numbers[index]
            above = min(below + 1, coarse - 2)
            low, high = _F(0.5) * (own[below] + own[below + 1]), _F(0.5) * (own[above] + own[above + 1])
            span = cdf[above] - cdf[below]
            out[ray, coarse + index] = low + (numbers[index] - cdf[below]) / (
                _F(1) if span < FLOOR else span
            ) * (high - low)
