"""Fitting a scene's Gaussians into the bytes that a page has for them: first by rounding, and then by pruning."""

import logging
import math

import numpy as np

from nerfkit.data.scene import subsample
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.scores import psnr
from nerfkit.outputs.splat_files.from_run import chosen_splats
from nerfkit.outputs.splat_files.refitting import refitted, with_splats
from nerfkit.outputs.splat_files.rounding import with_rounded_geometry
from nerfkit.outputs.splat_files.splats import Splats
from nerfkit.outputs.splat_files.spz import encode_spz
from nerfkit.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# Of the higher harmonics, in 128ths. A coarser step gives a better image than a lower degree of the same size.
_STEPS = 4, 6, 8, 10, 12, 14, 16, 20, 24, 32
# A scene is kept whole if it fits at the first of these. Otherwise it is pruned until it fits at the second.
_WHOLE_STEP, _PRUNED_STEP = 14, 10
_HEAVIER = 1.09  # the Gaussians that matter most take this many times the average's bytes
_FEWER = 0.85  # of them are kept, each time that even the coarsest step does not fit

_MAX_SPLATS = 2048**2  # a texture of this size is the largest that every device has
# Gaussians from which a size is forecast, in runs, since neighbours compress well.
_SAMPLE, _RUN = 30_000, 1000
_CLOSE_ENOUGH = 38.0  # dB against the whole model, above which refitting would gain nothing visible
_CHECK_VIEWS = 5


def compressed_scene(
    checkpoint: Checkpoint, renderer: Renderer, from_run: np.ndarray, max_splats: int | None, max_bytes: int
) -> bytes:
    """Return an SPZ file of `max_splats` Gaussians, or without that the best that fits into `max_bytes`.

    It has those within the renderer's crop, after the [4, 4] similarity `from_run`.
    """
    whole = chosen_splats(checkpoint, renderer, renderer.crop, None)

    def best(count: int) -> Splats:
        kept = whole if count >= len(whole) else _pruned(checkpoint, renderer, count)
        return with_rounded_geometry(kept.transformed(from_run))

    if max_splats:
        kept = best(min(max_splats, _MAX_SPLATS))
        log.info("The page has %s of the %s Gaussians.", f"{len(kept):,}", f"{len(whole):,}")
        return encode_spz(kept, _STEPS[0])
    sample = with_rounded_geometry(_sample(whole).transformed(from_run))
    count = len(whole)
    if count * _bytes_each(sample, _WHOLE_STEP) > max_bytes:
        count = int(max_bytes / (_HEAVIER * _bytes_each(sample, _PRUNED_STEP)))
    while (spz := _finest_within(kept := best(count), max_bytes)) is None:
        count = int(_FEWER * len(kept))
    if len(kept) < len(whole):
        words = "The page has room for %s of the %s Gaussians. --max_splats gives a larger file with more."
        log.info(words, f"{len(kept):,}", f"{len(whole):,}")
    return spz


def _pruned(checkpoint: Checkpoint, renderer: Renderer, count: int) -> Splats:
    """Return the Gaussians that matter most, refitted if the loss of the others shows."""
    kept = chosen_splats(checkpoint, renderer, renderer.crop, count)
    other = with_splats(renderer, kept)
    views = subsample(checkpoint.training_cameras, _CHECK_VIEWS)
    if np.mean([psnr(other.render(view).rgb, renderer.render(view).rgb) for view in views]) >= _CLOSE_ENOUGH:
        return kept
    return refitted(kept, renderer, checkpoint.training_cameras)


def _finest_within(splats: Splats, max_bytes: int) -> bytes | None:
    """Return the file with the finest harmonics that fits. Only one that is forecast to fit is made."""
    sample = _sample(splats)
    files = (
        encode_spz(splats, step) for step in _STEPS if len(splats) * _bytes_each(sample, step) <= max_bytes
    )
    return next((spz for spz in files if len(spz) <= max_bytes), None)


def _sample(splats: Splats) -> Splats:
    return splats.take(np.arange(len(splats)) // _RUN % math.ceil(len(splats) / _SAMPLE) == 0)


def _bytes_each(sample: Splats, step: int) -> float:
    return len(encode_spz(sample, step)) / len(sample)
