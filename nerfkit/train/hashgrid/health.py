"""Errors that a model reaches without learning anything, by which a collapse is recognised."""

from typing import NamedTuple

import numpy as np

from nerfkit.data.pixels import PixelStore

_PIXELS = 50_000


class Floors(NamedTuple):
    """Mean squared errors."""

    blank: float  # of empty space, or of a picture of one colour if that is less
    flat: float  # of the right outlines, filled with one colour

    @classmethod
    def of(cls, store: PixelStore, tint: float) -> "Floors":
        """For batches that are drawn with this `Draw.tint`."""
        random, background = np.random.default_rng(0), float(store.white)
        places = np.sort(random.integers(len(store.rgba), size=_PIXELS))
        usable = store.usable[places] if len(store.usable) else np.ones(_PIXELS, bool)
        rgba = store.rgba[places[usable] if usable.any() else places] / 255
        alpha, shift = rgba[:, 3:], tint * (random.random((len(rgba), 3)) - background)
        truth, own = rgba[:, :3] + shift * (1 - alpha), rgba[:, :3] - background * (1 - alpha)
        colour = (own * alpha).sum(axis=0) / max(float((alpha**2).sum()), 1e-9)
        blank = min(np.mean((truth - background - shift) ** 2), truth.var(axis=0).mean())
        return cls(float(blank), float(np.mean((own - alpha * colour) ** 2)))
