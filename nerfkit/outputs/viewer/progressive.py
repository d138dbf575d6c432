"""Progressive rendering for one browser: low resolution while its camera moves, and refined once it rests."""

import math
import time
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.outputs import layers
from nerfkit.outputs.renderer import RenderedImage, Renderer, strip_of

_FRAME_S = 0.055  # for rendering a moving frame. Sending and showing it take the rest of a tenth of a second.
_RESTS_AFTER_S, _STRIP_S, _SHOW_EVERY_S = 0.2, 0.08, 0.5
_NORMALS_ROWS = 4  # in a strip at least, since normals come from the neighbouring rows
_FIRST_PIXELS, _LEAST_PIXELS, _MOST_PIXELS = 48 * 48, 24 * 24, 1920 * 1080


class ViewRequest(NamedTuple):
    camera: Camera  # at the size of the browser's window
    layer: str = "colour"
    crop: Box | None = None

    def is_like(self, other: "ViewRequest | None") -> bool:
        if other is None or other.layer != self.layer or other.crop is not self.crop:
            return False
        return np.allclose(other.camera.row(), self.camera.row())


class ProgressiveView:
    def __init__(self, renderer: Renderer) -> None:
        self.renderer, self._pixels_per_s = renderer, _FIRST_PIXELS / _FRAME_S
        self.request: ViewRequest | None = None  # set from the server's thread
        self._current: ViewRequest | None = None
        self._moved_at, self._shown_at, self._row = -math.inf, -math.inf, 0
        self.sharp_since: float | None = None

    @property
    def has_moved(self) -> bool:
        return self.request is not self._current

    @property
    def can_refine(self) -> bool:
        is_resting = time.monotonic() > self._moved_at + _RESTS_AFTER_S
        return bool(self._current) and self.sharp_since is None and is_resting

    def refresh(self) -> None:
        """Render the resting view again, because the model has changed."""
        self.sharp_since, self._row = None, 0

    def advance(self) -> np.ndarray | None:
        """Do about a tenth of a second's work, and return an image if there is a new one to show."""
        if self.has_moved:
            self._current = self.request
            self._resize(self._pixels_per_s * _FRAME_S)
            picture = self._render(self._camera.height)
            self._scale = layers.depth_scale(picture.depth)
            self._image, self._moved_at, self.sharp_since = self._coloured(picture), time.monotonic(), None
            return self._image
        if self._row == self._camera.height:
            self._resize(6 * self._camera.pixels)
            self._image = cv2.resize(self._image, (self._camera.width, self._camera.height))
        assert self._current is not None
        first, least = self._row, _NORMALS_ROWS if self._current.layer == "normals" else 1
        picture = self._render(max(least, int(self._pixels_per_s * _STRIP_S / self._camera.width)))
        self._image[first : self._row], now = self._coloured(picture), time.monotonic()
        is_whole = self._row == self._camera.height
        self.sharp_since = now if is_whole and self._is_largest else None
        if not is_whole and now < max(self._shown_at, self._moved_at) + _SHOW_EVERY_S:
            return None
        self._shown_at = now
        return self._image.copy()

    def _resize(self, pixels: float) -> None:
        assert self._current is not None
        whole, most = self._current.camera, min(self._current.camera.pixels, _MOST_PIXELS)
        pixels = min(max(pixels, _LEAST_PIXELS), most)
        self._camera = whole.shrunk(math.sqrt(whole.pixels / pixels))
        self._row = 0
        self._is_largest = pixels == most

    def _render(self, rows: int) -> RenderedImage:
        assert self._current is not None
        start = time.perf_counter()
        first, self._row = self._row, min(self._row + rows, self._camera.height)
        self._strip = strip_of(self._camera, slice(first, self._row))
        _, layer, crop = self._current
        picture = replace(self.renderer, crop=crop).render(self._strip, depth=layer in ("depth", "normals"))
        measured = self._strip.pixels / (time.perf_counter() - start)
        if self._strip.height == self._camera.height:  # a strip of sky would say little about a whole frame
            # The estimate falls at once, and rises only to the geometric mean.
            self._pixels_per_s = min(measured, math.sqrt(self._pixels_per_s * measured))
        return picture

    def _coloured(self, picture: RenderedImage) -> np.ndarray:
        assert self._current is not None
        if self._current.layer == "depth":
            return np.ascontiguousarray(layers.coloured_depth(picture.depth, self._scale))
        if self._current.layer == "normals":
            return layers.coloured_normals(picture.depth, self._strip)
        return np.ascontiguousarray(
            picture.rgba[..., [3, 3, 3] if self._current.layer == "opacity" else [0, 1, 2]]
        )
