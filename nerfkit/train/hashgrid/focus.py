"""Drawing pixels more often where the model is more wrong.

T  tiles of the training images
"""

import cv2
import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.rays import camera_table
from nerfkit.data.pixels import PixelStore
from nerfkit.kernels import Deck, Pictures, Source
from nerfkit.kernels.hash_types import TILE

_FIRST_ERROR, _MARGIN_TILES = 0.003, 2  # assumed on and around the object, until its tiles have been drawn
_POWER = 0.5  # of the squared error, which gives a tile's chance
_FLOOR = 0.2  # added to each chance, as a share of their mean
_DEBIAS = (
    0.5  # 1 would leave the loss's expectation as it was, and 0 lets a tile count as often as it is drawn
)
_CARDS_PER_TILE = 2


class Focus:
    def __init__(self, store: PixelStore) -> None:
        tiles, sizes, solid = [], [], []
        margin = np.ones((2 * _MARGIN_TILES + 1,) * 2, np.uint8)
        for index, camera in enumerate(store.cameras):
            columns, rows = np.meshgrid(np.arange(0, camera.width, TILE), np.arange(0, camera.height, TILE))
            tiles.append(
                np.column_stack([np.full(rows.size, index), columns.ravel(), rows.ravel()]).astype(np.int32)
            )
            sizes.append(
                (np.minimum(TILE, camera.width - columns) * np.minimum(TILE, camera.height - rows)).ravel()
            )
            solid.append(
                cv2.dilate(np.ascontiguousarray(store.silhouette(index)[::TILE, ::TILE]), margin).ravel() > 0
            )
        self.has_alpha = bool((store.rgba[::61, 3] == 0).any())
        self._pictures = Pictures(
            torch.from_numpy(store.rgba),
            torch.from_numpy(store.starts[:-1]),
            camera_table(store.cameras).float(),
            torch.from_numpy(np.concatenate(tiles)),
            float(store.white),
        )
        self._sizes = (np.concatenate(sizes) / len(store.rgba)).astype(np.float32)  # [T] shares of all pixels
        self._errors = np.where(np.concatenate(solid), _FIRST_ERROR, 0).astype(
            np.float32
        )  # [T] recent, squared
        self.deal()

    def deal(self, errors: np.ndarray | None = None) -> None:
        """Make the deck from the errors so far, or from an earlier deal's."""
        self._dealt = self._errors.copy() if errors is None else errors
        urgency = self._dealt**_POWER
        urgency = urgency / max(float(self._sizes @ urgency), 1e-20) + np.float32(_FLOOR)
        chances = self._sizes * urgency
        ends = np.cumsum(chances, dtype=np.float64)
        # A tile too unlikely to have a card in every deal gets one in some, since the errors before it change.
        counts = np.diff((ends * (_CARDS_PER_TILE * len(ends) / ends[-1]) + 0.5).astype(np.int64), prepend=0)
        worth = np.float32(ends[-1]) / urgency
        weights = worth ** np.float32(_DEBIAS)
        weights /= np.float32(chances @ weights / ends[-1])
        cards = np.repeat(np.arange(len(ends), dtype=np.int32), counts)
        self.source = Source(
            self._pictures, Deck(*map(torch.from_numpy, (cards, weights, worth, self._errors)))
        )

    def state(self) -> Tensor:
        return torch.from_numpy(np.stack([self._errors, self._dealt]))

    def restore(self, state: Tensor) -> None:
        """Errors from images of another size are no use, and are left out."""
        if state.shape == (2, len(self._errors)):
            self._errors, dealt = state.float().numpy().copy()
            self.deal(dealt)
