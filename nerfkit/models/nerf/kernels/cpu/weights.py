"""Moving the weights to and from the tiles' order, on every thread. In torch it would be a tenth of a step."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nerfkit.compute.jit import Array, stage
from nerfkit.host.threads import in_shares

_CHUNK = 1024


def joined(parts: Sequence[Tensor]) -> Array:
    """Return the numbers that the places of `as_chain` count through."""
    arrays = [np.arange(2, dtype=np.float32), *(part.detach().numpy() for part in parts)]
    starts = [0, *itertools.accumulate(each.size for each in arrays)]
    numbers = np.empty(starts[-1], np.float32)

    def copy(first: int, end: int) -> None:
        np.concatenate(arrays[first:end], axis=None, out=numbers[starts[first] : starts[end]])

    in_shares(copy, len(arrays))
    return numbers


def pack(numbers: Array, places: Array, dtype: torch.dtype) -> Array:
    """Return `numbers[places]` as the tiles take it: float32 as it is, and bfloat16 as pairs in int32."""
    packed = torch.empty(len(places), dtype=dtype)
    bits = packed.view(torch.int32 if dtype == torch.float32 else torch.int16).numpy()
    in_shares(
        lambda start, stop: _gather(numbers.view(np.int32), places[start:stop], bits[start:stop]), len(places)
    )
    return bits.view(np.float32 if dtype == torch.float32 else np.int32)


@stage
def _gather(numbers: Array, places: Array, out: Array) -> None:
    for index in range(len(places)):
        bits = numbers[np.uint32(places[index])]
        is_nan = bits & 0x7FFFFFFF > 0x7F800000
        rounded = 0x7FC0 if is_nan else bits + 0x7FFF + (bits >> 16 & 1) >> 16
        out[index] = bits if out.itemsize == 4 else rounded


def unpack_sum(partial: Array, places: Array, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Add up [threads, places] gradients in order, within the first row, and return those of the parts."""
    sizes = [2, *(shape.numel() for shape in shapes)]
    sums = np.empty(sum(sizes), np.float32)
    in_shares(lambda start, stop: _scatter_sums(partial, places, start, stop, sums), len(places))
    return [
        part.view(shape) for part, shape in zip(torch.from_numpy(sums).split(sizes)[1:], shapes, strict=True)
    ]


@stage
def _scatter_sums(partial: Array, places: Array, start: int, stop: int, out: Array) -> None:
    for first in range(start, stop, _CHUNK):
        end = min(first + _CHUNK, stop)
        total, own = partial[0, first:end], places[first:end]
        for thread in range(1, len(partial)):
            other = partial[thread, first:end]
            for index in range(len(total)):
                total[index] += other[index]
        for index in range(len(total)):
            if own[index] > 1:  # the padding's would have every thread write to one cache line
                out[np.uint32(own[index])] = total[index]


class Matmul(torch.autograd.Function):
    """`a @ b`. Torch's own would wake its threads, which then spin on the cores that the kernels need."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return _product(a.detach().numpy(), b.detach().numpy())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        a, b, given = (each.detach().numpy() for each in (*ctx.saved_tensors, upstream))
        return _product(given, b.T), _product(a.T, given)


def _product(a: Array, b: Array) -> Tensor:
    a, b = np.ascontiguousarray(a), np.ascontiguousarray(b)
    out = np.zeros((len(a), b.shape[1]), np.float32)
    in_shares(lambda start, stop: _add_product(a[start:stop], b, out[start:stop]), len(a))
    return torch.from_numpy(out)


@stage
def _add_product(a: Array, b: Array, out: Array) -> None:
    for row in range(len(a)):
        total = out[row]
        for inner in range(len(b)):
            factor, other = a[row, inner], b[inner]
            for column in range(len(total)):
                total[column] += factor * other[column]
