"""Drawing pixels more often where the model is more wrong.

T  tiles of the training images
"""

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.rays import camera_table
from nerfkit.data.pixels import PixelStore
from nerfkit.kernels import Deck, Pictures, Source

_LEAST_SIDE, _MOST_TILES = 8, 1_000_000  # tiles grow with the data, so that the time for a deal does not
_FIRST_ERROR, _MARGIN_TILES = 0.003, 2  # assumed on and around the object, until its tiles have been drawn
_FLOOR = 0.2  # added to each tile's chance, as a share of their mean
_CARDS_PER_TILE = 2


class Focus:
    def __init__(self, store: PixelStore) -> None:
        side = max(_LEAST_SIDE, math.ceil(math.sqrt(len(store.rgba) / _MOST_TILES)))
        tiles, sizes, solid = map(
            np.concatenate, zip(*(_tiles(store, n, side) for n in range(len(store.cameras))), strict=True)
        )
        arrays = map(torch.from_numpy, (store.rgba, store.usable, store.starts[:-1], tiles))
        self.pictures = Pictures._make(
            [*arrays, side, camera_table(store.cameras).float(), float(store.white)]
        )
        self._sizes = (sizes / len(store.rgba)).astype(np.float32)  # [T] shares of all the pixels
        self._errors = (solid * _FIRST_ERROR).astype(np.float32)  # [T]
        self.deal()

    def deal(self, errors: np.ndarray | None = None) -> None:
        """Make the deck from the errors so far, or from an earlier deal's. A tile's chance is its RMS error."""
        self._dealt = self._errors.copy() if errors is None else errors
        urgency = np.sqrt(self._dealt)
        urgency = urgency / max(float((self._sizes * urgency).sum()), 1e-20) + np.float32(_FLOOR)
        chances = self._sizes * urgency
        ends = np.cumsum(chances, dtype=np.float64)
        # A tile too unlikely to have a card in every deal gets one in some, since the errors before it change.
        counts = np.diff((ends * (_CARDS_PER_TILE * len(ends) / ends[-1]) + 0.5).astype(np.int64), prepend=0)
        worth = np.float32(ends[-1]) / urgency
        # Halfway between counting a tile as often as it is drawn, and leaving the loss's expectation as it was.
        weights = np.sqrt(worth)
        weights /= np.float32((chances * weights).sum() / ends[-1])
        cards = np.repeat(np.arange(len(ends), dtype=np.int32), counts)
        self.source = Source(
            self.pictures, Deck(*map(torch.from_numpy, (cards, weights, worth, self._errors)))
        )

    def state(self) -> Tensor:
        return torch.from_numpy(np.stack([self._errors, self._dealt]))

    def restore(self, state: Tensor) -> None:
        """Errors from images of another size are no use, and are left out."""
        if state.shape == (2, len(self._errors)):
            if not (state.isfinite() & (state >= 0)).all():
                raise ValueError("the tiles' errors must be finite, and not negative")
            self._errors, dealt = state.float().numpy().copy()
            self.deal(dealt)


def _tiles(store: PixelStore, image: int, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One image's rows of `Pictures.tiles`, their counts of pixels, and whether each is near the object."""
    camera, margin = store.cameras[image], np.ones((2 * _MARGIN_TILES + 1,) * 2, np.uint8)
    columns, rows = np.meshgrid(np.arange(0, camera.width, side), np.arange(0, camera.height, side))
    sizes = np.minimum(side, camera.width - columns) * np.minimum(side, camera.height - rows)
    solid = cv2.dilate(np.ascontiguousarray(store.silhouette(image, unknown=0)[::side, ::side]), margin) > 0
    tiles = np.column_stack([np.full(rows.size, image), columns.ravel(), rows.ravel()]).astype(np.int32)
    return tiles, sizes.ravel(), solid.ravel()
