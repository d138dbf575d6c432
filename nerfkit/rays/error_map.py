"""Sampling pixels where the error is, as Instant-NGP does.

T  tiles of the training photos      R  rays
"""

import math
from collections.abc import Mapping

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.data.pixels import PixelStore
from nerfkit.host.process_group import ProcessGroup
from nerfkit.rays.batch import RayBatch
from nerfkit.rays.kernels.types import TILE, TILE_MOMENTUM, Tiles

_STORED_AS = "focus"  # its key in a checkpoint
_MIN_SIDE, _MAX_TILES = 8, 100_000  # tiles grow with the data, so that each is sampled often
_FIRST_ERROR = 0.003  # assumed on the object, until its tiles have been sampled
_MARGIN_TILES = 2  # and this far around it
_FLOOR = 0.2  # added to each tile's probability, as a share of their mean
_QUANTILES_PER_TILE = 10


class ErrorMap:
    """The recent squared error of each tile of the photos. A tile is sampled in proportion to its root."""

    def __init__(self, store: PixelStore, device: torch.device, sampled_on: torch.device) -> None:
        """The errors are recorded on `device`."""
        self._side = max(_MIN_SIDE, math.ceil(math.sqrt(len(store.rgba) / _MAX_TILES)))
        tiles = (_tiles(store, image, self._side) for image in range(len(store.cameras)))
        corners, sizes, self._is_solid = map(np.concatenate, zip(*tiles, strict=True))
        self._corners = torch.from_numpy(corners).to(sampled_on)
        self._sizes = torch.from_numpy(sizes / len(store.rgba)).float().to(sampled_on)  # [T] shares of pixels
        self._padded = torch.zeros(1 + len(sizes), device=device)  # the first is for rays without a tile
        self.errors = self._padded[1:]
        # For each of a step's rays: its tile, counted from 1 and with 0 for none, and its squared error.
        self._step_errors = self._buffer = torch.zeros(0, 2, device=device)
        self.reset()

    def reset(self) -> None:
        self.errors.copy_(torch.from_numpy((self._is_solid * _FIRST_ERROR).astype(np.float32)))
        self.rebuild()

    def begin_step(self, rays: int) -> bool:
        """Make room for a step of this many rays. Returns whether the buffer had to be replaced."""
        if is_short := rays > len(self._buffer):
            self._buffer = self._buffer.new_zeros(4 * rays, 2)
        self._step_errors = self._buffer[:rays]
        return is_short

    def record(self, batch: RayBatch, errors: Tensor, valid: Tensor | None) -> None:
        """Note the [R] squared errors of some of the step's rays, of which only the `valid` ones count."""
        tiles = (batch.columns(TILE)[:, 0] + 1) * (1 if valid is None else valid)
        self._step_errors.index_copy_(0, batch.index, torch.stack([tiles, errors], dim=1))

    def all_reduce(self, world: ProcessGroup) -> None:
        world.join_later(self._step_errors)

    def finish_step(self, is_finite: Tensor) -> None:
        """Move each tile's error towards that of the step's last ray in it."""
        tiles, errors = self._step_errors.unbind(dim=1)
        tiles = tiles.long()
        tiles = tiles * ((tiles != F.pad(tiles[1:], (0, 1))) & is_finite)
        self._padded.scatter_(0, tiles, self._padded.index_select(0, tiles).lerp_(errors, TILE_MOMENTUM))
        self.discard_step()

    def discard_step(self) -> None:
        self._step_errors.zero_()

    def rebuild(self, errors: Tensor | None = None) -> None:
        """Sample by the errors so far, or by these, from now on."""
        device = self._corners.device
        self._in_use = (self.errors if errors is None else errors).to(device, copy=True)
        density = self._in_use.sqrt()  # of the probability, over the pixels
        chances = self._sizes * (density / (self._sizes * density).sum().clamp(min=1e-20) + _FLOOR)
        # The counts have a fixed total, so that a GPU need not report it. Integers make every rank's sums alike.
        tiles = len(chances)
        spare = _QUANTILES_PER_TILE * tiles
        passed = F.pad((chances * 2.0**32).long().cumsum(0), (1, 0))
        # Every tile is listed, and is weighed by its count and not by its chance, so that the loss is unbiased.
        counts = (passed * spare // passed[-1]).diff().int() + 1
        quantiles = torch.repeat_interleave(counts, output_size=spare + tiles)
        self.tiles = Tiles(self._corners, self._side, quantiles, self._sizes * ((spare + tiles) / counts))

    def state(self) -> dict[str, Tensor]:
        return {_STORED_AS: torch.stack([self.errors.cpu(), self._in_use.cpu()])}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Take up a checkpoint's errors, unless they are of photos of another size."""
        if (stored := state.get(_STORED_AS)) is None or stored.shape != (2, len(self.errors)):
            return
        if not (stored.isfinite() & (stored >= 0)).all():
            raise ValueError("the tiles' errors must be finite, and not negative")
        self.errors.copy_(stored[0])
        self.rebuild(stored[1].float())


def _tiles(store: PixelStore, image: int, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one image's rows of `Tiles.corners`, their counts of pixels, and whether each is near the object."""
    camera = store.cameras[image]
    margin = np.ones((2 * _MARGIN_TILES + 1,) * 2, np.uint8)
    columns, rows = np.meshgrid(np.arange(0, camera.width, side), np.arange(0, camera.height, side))
    sizes = np.minimum(side, camera.width - columns) * np.minimum(side, camera.height - rows)
    solid = cv2.dilate(np.ascontiguousarray(store.silhouette(image, unknown=0)[::side, ::side]), margin) > 0
    tiles = np.column_stack([np.full(rows.size, image), columns.ravel(), rows.ravel()]).astype(np.int32)
    return tiles, sizes.ravel(), solid.ravel()
