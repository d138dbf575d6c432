"""The positional encoding. Angles are float32 whatever the output is.

N  samples      C  coordinates
"""

import triton.language as tl
from torch import Tensor

from nerfkit.compute.triton_language import Ptr, kernel, programs

from ..reference import encoded_width

_ROWS, _COLUMNS = tl.constexpr(32), tl.constexpr(32)


def encode_into(out: Tensor, values: Tensor, octaves: int, offset: int = 0) -> None:
    """Fill all of [N, width] `out`: zeros, but for the encoding of [N, C] `values` from column `offset` on."""
    count, width = out.shape
    coordinates = values.shape[1]
    sizes = count, values.stride(0), coordinates, encoded_width(coordinates, octaves), offset, width
    _forward[programs(count, _ROWS), programs(width, _COLUMNS)](values, out, *sizes)


@kernel
def _forward(
    values: Ptr,
    out: Ptr,
    count: tl.int32,
    stride: tl.int32,
    coordinates: tl.int32,
    encoded: tl.int32,
    offset: tl.int32,
    width: tl.int32,
) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    place = tl.maximum(column - offset, 0)
    used = (column >= offset) & (column < offset + encoded)
    wave = place // coordinates  # 0 is the value itself; then come a sine and a cosine for each octave
    value = tl.load(values + row * stride + place % coordinates, (row < count) & used, 0.0)
    octave = tl.maximum(wave - 1, 0) // 2
    angle = value * ((octave + 127) << 23).to(tl.float32, bitcast=True)  # the bits of 2^octave
    result = tl.where(wave == 0, value, tl.where(wave % 2 == 1, tl.sin(angle), tl.cos(angle)))
    tl.store(out + row * width + column, tl.where(used, result, 0.0), (row < count) & (column < width))
