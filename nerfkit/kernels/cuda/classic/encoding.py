"""The positional encoding, forward and backward. Angles are float32 whatever the output is.

N  samples      C  coordinates
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.kernels.cuda.language import Ptr, Val, kernel, programs
from nerfkit.kernels.reference.encoding import encoded_width

_ROWS, _COLUMNS = tl.constexpr(32), tl.constexpr(32)


def encode_into(out: Tensor, values: Tensor, octaves: int, offset: int = 0) -> Tensor:
    """Fill all of [N, width] `out`: zeros, but for the encoding of [N, C] `values` from column `offset` on."""
    (count, width), coordinates = out.shape, values.shape[1]
    _forward[programs(count, _ROWS), programs(width, _COLUMNS)](
        values, out, count, values.stride(0), coordinates, encoded_width(coordinates, octaves), offset, width
    )
    return out


def encode(values: Tensor, octaves: int) -> Tensor:
    """`reference.encoding.encode`, with a gradient for `values`."""
    with torch.cuda.device_of(values):
        return _Encode.apply(values.float().contiguous(), octaves)


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, octaves: int) -> Tensor:
        ctx.save_for_backward(values)
        return encode_into(
            values.new_empty(len(values), encoded_width(values.shape[1], octaves)), values, octaves
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (values,) = ctx.saved_tensors
        slopes = torch.empty_like(values)
        _backward[(programs(values.numel(), _ROWS * _COLUMNS),)](
            values, upstream.float().contiguous(), slopes, values.numel(), values.shape[1], upstream.shape[1]
        )
        return slopes, None


@triton.jit
def _power_of_two(octave: Val) -> Val:
    return ((octave + 127) << 23).to(tl.float32, bitcast=True)


@kernel
def _forward(
    values: Ptr,
    out: Ptr,
    count: tl.int32,
    apart: tl.int32,
    coordinates: tl.int32,
    encoded: tl.int32,
    offset: tl.int32,
    width: tl.int32,
) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    place, used = tl.maximum(column - offset, 0), (column >= offset) & (column < offset + encoded)
    wave = place // coordinates  # 0 is the value itself; then come a sine and a cosine for each octave
    value = tl.load(values + row * apart + place % coordinates, (row < count) & used, 0.0)
    angle = value * _power_of_two(tl.maximum(wave - 1, 0) // 2)
    result = tl.where(wave == 0, value, tl.where(wave % 2 == 1, tl.sin(angle), tl.cos(angle)))
    tl.store(out + row * width + column, tl.where(used, result, 0.0), (row < count) & (column < width))


@kernel
def _backward(
    values: Ptr, upstream: Ptr, slopes: Ptr, total: tl.int32, coordinates: tl.int32, encoded: tl.int32
) -> None:
    place = tl.program_id(0).to(tl.int64) * (_ROWS * _COLUMNS) + tl.arange(0, _ROWS * _COLUMNS)
    live, rows = place < total, upstream + place // coordinates * encoded + place % coordinates
    value = tl.load(values + place, live, 0.0)
    slope = tl.load(rows, live, 0.0)
    column = coordinates
    scale = 1.0
    while column < encoded:
        for_sine = tl.load(rows + column, live, 0.0)
        for_cosine = tl.load(rows + column + coordinates, live, 0.0)
        slope += scale * (for_sine * tl.cos(value * scale) - for_cosine * tl.sin(value * scale))
        column += 2 * coordinates
        scale *= 2
    tl.store(slopes + place, slope, live)
