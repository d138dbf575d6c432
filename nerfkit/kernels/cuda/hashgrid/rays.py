"""Drawing a batch from pictures that are on the card, and scoring it.

R  rays
"""

import triton
import triton.language as tl
from torch import Tensor

from nerfkit.kernels.cuda.cameras import CAMERA_ROW, aim
from nerfkit.kernels.cuda.hashgrid.layout import (
    BACKGROUND,
    CARDS,
    COLOUR,
    COUNT,
    COUNTED,
    DIRECTION,
    FIRST,
    KEY,
    ORIGIN,
    PHASE,
    RAY_BLOCK,
    RAYS,
    ROW,
    SHIFT,
    TIGHTEN,
    TILE,
    TINT,
)
from nerfkit.kernels.cuda.language import Ptr, Val, kernel, load3, programs, uniform
from nerfkit.kernels.hash_types import Pictures


def draw(pictures: Pictures, cards: Tensor, whole: Tensor, real: Tensor, shots: Tensor) -> None:
    rgba, usable, starts, tiles, side, cameras, background = pictures
    tensors = (
        rgba,
        usable.view(rgba.dtype) if len(usable) else rgba,
        starts,
        tiles,
        cameras,
        cards,
        whole,
        real,
    )
    _draw[(programs(len(shots), RAY_BLOCK),)](*tensors, shots, side, int(len(usable) > 0), background)


def score(
    shots: Tensor,
    seen: Tensor,
    fits: Tensor,
    weights: Tensor,
    whole: Tensor,
    real: Tensor,
    scale: Tensor,
    record: Tensor,
) -> Tensor:
    """[R, 4]: the scaled loss's gradients for each ray's colour and spread.

    Each ray that `fits` writes its tile plus 1, and its squared error, to its row of the whole batch's `record`.
    """
    upstream = seen.new_empty(len(seen), 4)
    _score[(programs(len(shots), RAY_BLOCK),)](
        shots, seen, fits, weights, whole, real, scale, record, upstream
    )
    return upstream


@kernel
def _draw(
    rgba: Ptr,
    usable: Ptr,
    starts: Ptr,
    tiles: Ptr,
    cameras: Ptr,
    cards: Ptr,
    whole: Ptr,
    real: Ptr,
    shots: Ptr,
    side: tl.int32,
    has_masks: tl.int32,
    background: tl.float32,
) -> None:
    own = tl.program_id(0) * RAY_BLOCK + tl.arange(0, RAY_BLOCK)
    ray = tl.load(whole + FIRST) + own
    key = tl.load(whole + KEY)
    deck = tl.load(whole + CARDS)
    rows = shots + own * ROW
    stretch = deck.to(tl.float64) / tl.load(whole + RAYS).to(tl.float64)
    place = ((ray.to(tl.float64) + uniform(key, 8 * ray).to(tl.float64)) * stretch).to(tl.int64)
    tile = tl.load(cards + tl.minimum(place, deck - 1))
    image, column, row = load3(tiles + 3 * tile)
    camera = cameras + image * CAMERA_ROW
    width, height = tl.load(camera + 16).to(tl.int32), tl.load(camera + 17).to(tl.int32)
    column += _within(uniform(key, 8 * ray + 1), tl.minimum(width - column, side))
    row += _within(uniform(key, 8 * ray + 2), tl.minimum(height - row, side))
    pixel = tl.load(starts + image) + row * width + column
    aim(camera, column, row, rows + ORIGIN, rows + DIRECTION, own >= 0)

    red, green, blue = load3(rgba + 4 * pixel)
    alpha = tl.load(rgba + 4 * pixel + 3).to(tl.float32)
    brightest = tl.maximum(tl.maximum(red, green), blue).to(tl.float32)
    clear = 1 - tl.where(background == 0, tl.maximum(alpha, brightest), alpha) / 255
    for channel in tl.static_range(3):
        shift = tl.load(real + TINT) * (uniform(key, 8 * ray + 3 + channel) - background)
        tl.store(rows + BACKGROUND + channel, background + shift)
        tl.store(
            rows + COLOUR + channel, tl.load(rgba + 4 * pixel + channel).to(tl.float32) / 255 + shift * clear
        )
    tl.store(rows + SHIFT, uniform(key, 8 * ray + 6))
    tl.store(rows + PHASE, uniform(key, 8 * ray + 7))
    tl.store(rows + COUNTED, tl.load(usable + pixel, has_masks + 0 * own != 0, 1).to(tl.float32))
    tl.store(rows + TILE, tile.to(tl.float32))


@triton.jit
def _within(share: Val, count: Val) -> Val:
    return tl.minimum((share * count.to(tl.float32)).to(tl.int32), count - 1)


@kernel
def _score(
    shots: Ptr,
    seen: Ptr,
    fits: Ptr,
    weights: Ptr,
    whole: Ptr,
    real: Ptr,
    scale: Ptr,
    record: Ptr,
    upstream: Ptr,
) -> None:
    own = tl.program_id(0) * RAY_BLOCK + tl.arange(0, RAY_BLOCK)
    rows, live = shots + own * ROW, (own < tl.load(whole + COUNT)) & (tl.load(fits + own) != 0)
    tile = tl.load(rows + TILE)
    factor = (
        tl.load(weights + tile.to(tl.int32), live, 0.0)
        * tl.load(scale)
        / tl.load(whole + RAYS).to(tl.float32)
    )
    error = tl.zeros([RAY_BLOCK], tl.float32)
    for channel in tl.static_range(3):
        miss = (tl.load(seen + 5 * own + channel) - tl.load(rows + COLOUR + channel)) * tl.load(
            rows + COUNTED
        )
        error += miss * miss * (1 / 3)
        tl.store(upstream + 4 * own + channel, tl.where(live, factor * miss * (2 / 3), 0.0))
    tl.store(upstream + 4 * own + 3, factor * tl.load(real + TIGHTEN))
    entry = record + 2 * (tl.load(whole + FIRST) + own)
    tl.store(entry, tile + 1, live)
    tl.store(entry + 1, error, live)
