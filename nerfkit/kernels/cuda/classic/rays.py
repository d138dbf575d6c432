"""A batch's pixels and random numbers, made on the card. The twins are in `reference.pixels` and `reference.random`.

R  rays
"""

import triton
import triton.language as tl
from torch import Tensor

from nerfkit.kernels.classic_types import Album
from nerfkit.kernels.cuda.cameras import CAMERA_ROW, aim
from nerfkit.kernels.cuda.language import GOLDEN, Ptr, Val, kernel, mix, programs, uniform
from nerfkit.kernels.reference import random

# The dials: a `Window`, and half the bits of its size; the first ray of this part, and their count; the keys of the
# jitter and of the noise; and the step.
KEY, POSITION, START, SIZE, COLUMNS, STRIDE, HALF, FIRST, COUNT, JITTER, NOISE, STEP = map(
    tl.constexpr, range(12)
)
DIALS = 12
_BLOCK, _NUMBERS, _ROUNDS = tl.constexpr(128), tl.constexpr(1024), tl.constexpr(random.FEISTEL_ROUNDS)


def draw(album: Album, dials: Tensor, batch: Tensor) -> None:
    """Fill in [R, 9]: each ray's origin, direction and true colour."""
    _draw[(programs(len(batch), _BLOCK),)](*album, dials, batch, len(album.starts), len(batch))


def random_numbers(dials: Tensor, out: Tensor, is_normal: bool) -> Tensor:
    """Fill in [R, count]: with the noise's normal numbers, or the jitter's uniform ones."""
    _random[(programs(out.numel(), _NUMBERS),)](dials, out, out.shape[1], out.numel(), is_normal)
    return out


@kernel
def _draw(
    rgba: Ptr, starts: Ptr, cameras: Ptr, dials: Ptr, batch: Ptr, images: tl.int32, rays: tl.int32
) -> None:
    ray = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    position, columns = tl.load(dials + POSITION) + tl.load(dials + FIRST) + ray, tl.load(dials + COLUMNS)
    chosen = _shuffled(position, tl.load(dials + SIZE), tl.load(dials + KEY), tl.load(dials + HALF))
    place = tl.load(dials + START) + chosen // columns * tl.load(dials + STRIDE) + chosen % columns

    image, span = tl.zeros([_BLOCK], tl.int32), images
    while span > 1:
        later = image + span // 2
        image = tl.where(tl.load(starts + later) <= place, later, image)
        span -= span // 2
    camera, pixel, rows = cameras + image * CAMERA_ROW, place - tl.load(starts + image), batch + 9 * ray
    width = tl.load(camera + 16).to(tl.int64)
    aim(camera, pixel % width, pixel // width, rows, rows + 3, ray < rays)
    for channel in tl.static_range(3):
        tl.store(rows + 6 + channel, tl.load(rgba + 4 * place + channel).to(tl.float32) / 255, ray < rays)


@triton.jit
def _shuffled(position: Val, size: Val, key: Val, half: Val) -> Val:
    key = mix(key.to(tl.uint32) + (position // size).to(tl.uint32) * GOLDEN)
    value, pending, mask = position % size, position >= 0, (1 << half) - 1
    while tl.max(pending.to(tl.int32)) > 0:
        left, right = value >> half, value & mask
        for turn in tl.static_range(_ROUNDS):
            left, right = (
                right,
                left ^ (mix(key + (right * _ROUNDS + turn).to(tl.uint32) * GOLDEN).to(tl.int64) & mask),
            )
        value = tl.where(pending, (left << half) | right, value)
        pending = value >= size
    return value


@kernel
def _random(dials: Ptr, out: Ptr, count: tl.int32, total: tl.int32, NORMAL: tl.constexpr) -> None:
    place = tl.program_id(0) * _NUMBERS + tl.arange(0, _NUMBERS)
    ray, column = tl.load(dials + FIRST) + place // count, place % count
    if NORMAL:
        key, counter = tl.load(dials + NOISE), 2 * count * ray + column
        radius = tl.sqrt(tl.maximum(-2 * tl.log(1 - uniform(key, counter)), 0.0))
        value = radius * tl.cos(6.283185307179586 * uniform(key, counter + count))
    else:
        value = uniform(tl.load(dials + JITTER), count * ray + column)
    tl.store(out + place, value, place < total)
