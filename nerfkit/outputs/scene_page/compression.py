"""Fitting a scene's Gaussians into the bytes that a page has for them."""

import logging

import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.splat_files.from_run import upright_splats
from nerfkit.outputs.splat_files.splats import Splats
from nerfkit.outputs.splat_files.spz import encode_spz
from nerfkit.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_MAX_SPLATS = 2048**2  # a texture of this size is the largest that every device has
_SAMPLE = 20_000  # Gaussians from which a file's size is forecast
_MARGIN = 0.98


def compressed_scene(
    checkpoint: Checkpoint, renderer: Renderer, crop: Box | None, max_splats: int | None, max_bytes: int
) -> bytes:
    """Return an upright SPZ file of `max_splats` Gaussians, or without that the best that fits into `max_bytes`."""
    if max_splats:
        return encode_spz(upright_splats(checkpoint, renderer, crop, min(max_splats, _MAX_SPLATS)).splats)
    splats = upright_splats(checkpoint, renderer, crop).splats
    count = int(max_bytes / _bytes_each(splats))
    while True:
        kept = splats if count >= len(splats) else upright_splats(checkpoint, renderer, crop, count).splats
        spz = encode_spz(kept)
        if len(spz) <= max_bytes:
            return spz
        count = int(_MARGIN * len(kept) * max_bytes / len(spz))


def _bytes_each(splats: Splats) -> float:
    sample = splats.take(np.arange(0, len(splats), max(1, len(splats) // _SAMPLE)))
    return len(encode_spz(sample)) / len(sample)
