"""Progressive rendering for one browser: low resolution while its camera moves, and refined once it rests.

Splats gain little from a smaller image, so they keep the window's size while the camera moves.
"""

import math
import time
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.outputs import layers
from nerfkit.outputs.renderer import Renderer

_FRAME_S = 0.055  # for rendering a moving frame. Sending and showing it take the rest of a tenth of a second.
_RESTS_AFTER_S, _STRIP_S, _SHOW_EVERY_S = 0.2, 0.08, 0.5
_NORMALS_ROWS = 4  # a strip's minimum, since normals come from the neighbouring rows
_FIRST_PIXELS, _MIN_PIXELS, _MAX_PIXELS = 48 * 48, 24 * 24, 1920 * 1080
# For a model that renders whole images, a moving frame shrinks only if it would take longer than this.
_WHOLE_FRAME_S = 1.0
_MIN_WHOLE_PIXELS = 480 * 360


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
        self.renderer = renderer
        is_whole = renderer.model.renders_whole_images
        self._frame_s = _WHOLE_FRAME_S if is_whole else _FRAME_S
        is_quick = is_whole and not renderer.backend.is_reference
        self._pixels_per_s = math.inf if is_quick else _FIRST_PIXELS / self._frame_s
        self.request: ViewRequest | None = None  # set from the server's thread
        self._current: ViewRequest | None = None
        self._moved_at = self._shown_at = -math.inf
        self._row = 0  # the next to render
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
        self.sharp_since = None
        self._row = 0

    def advance(self) -> np.ndarray | None:
        """Do about a tenth of a second's work, and return an image if there is a new one to show."""
        has_moved = self.has_moved
        if has_moved:
            self._current = self.request
        request = self._current
        assert request is not None
        if has_moved:
            self._resize(request.camera, self._pixels_per_s * self._frame_s)
            self._image = self._render(request, self._camera.height, is_first=True)
            self._moved_at = time.monotonic()
            self.sharp_since = None
            return self._image
        if self._row == self._camera.height:
            self._resize(request.camera, 6 * self._camera.pixels)
            self._image = cv2.resize(self._image, (self._camera.width, self._camera.height))
        first = self._row
        rows = self._camera.height
        if not self.renderer.model.renders_whole_images:
            rows = int(self._pixels_per_s * _STRIP_S / self._camera.width)
        strip = self._render(request, max(rows, _NORMALS_ROWS if request.layer == "normals" else 1))
        self._image[first : self._row] = strip
        now = time.monotonic()
        is_whole = self._row == self._camera.height
        self.sharp_since = now if is_whole and self._is_largest else None
        if not is_whole and now < max(self._shown_at, self._moved_at) + _SHOW_EVERY_S:
            return None
        self._shown_at = now
        return self._image.copy()

    def _resize(self, whole: Camera, pixels: float) -> None:
        limit = min(whole.pixels, _MAX_PIXELS)
        least = _MIN_WHOLE_PIXELS if self.renderer.model.renders_whole_images else _MIN_PIXELS
        pixels = min(max(pixels, least), limit)
        self._camera = whole.shrunk_to(pixels)
        self._row = 0
        self._is_largest = pixels == limit

    def _render(self, request: ViewRequest, rows: int, is_first: bool = False) -> np.ndarray:
        """Render the next rows as RGB. A view's first render sets the depth's colour scale."""
        start = time.perf_counter()
        bottom = min(self._row + rows, self._camera.height)
        strip = self._camera.window(0, self._row, self._camera.width, bottom)
        self._row += strip.height
        _, layer, crop = request
        rgba, depth = replace(self.renderer, crop=crop).render(strip, depth=layer in ("depth", "normals"))
        measured = strip.pixels / (time.perf_counter() - start)
        if strip.height == self._camera.height:  # a strip of sky would say little about a whole frame
            # The estimate falls at once, and rises only to the geometric mean.
            self._pixels_per_s = min(measured, math.sqrt(self._pixels_per_s * measured))
        if is_first:
            self._scale = layers.depth_scale(depth)
        if layer == "depth":
            return np.ascontiguousarray(layers.coloured_depth(depth, self._scale))
        if layer == "normals":
            return layers.coloured_normals(depth, strip)
        return np.ascontiguousarray(rgba[..., [3, 3, 3] if layer == "opacity" else [0, 1, 2]])
