"""Writing pictures and videos."""

import logging
from collections.abc import Sequence
from pathlib import Path

import imageio.v3 as iio
import imageio_ffmpeg
import numpy as np

from nerfkit.host.files import replacing

log = logging.getLogger(__name__)

_FPS = 20


def write_png(path: Path, image: np.ndarray) -> None:
    with replacing(path) as partial:
        iio.imwrite(partial, image, extension=".png", plugin="pillow")


def write_video(path: Path, frames: Sequence[Path]) -> bool:
    """Encode PNG files as an MP4. If that fails, say so and return False: the frames are still there."""
    try:
        with replacing(path) as partial:
            _encode(partial, frames)
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        log.warning("Could not encode %s (%s). Its frames are in %s.", path.name, reason, frames[0].parent)
        return False
    return True


def _encode(path: Path, frames: Sequence[Path]) -> None:
    # H.264 needs even sides, and one size throughout.
    height, width = (
        side + side % 2 for side in np.max([iio.improps(frame).shape[:2] for frame in frames], 0).tolist()
    )
    writer = imageio_ffmpeg.write_frames(
        str(path), (width, height), fps=_FPS, quality=8, macro_block_size=2, ffmpeg_log_level="error"
    )
    try:
        writer.send(None)
        for frame in frames:
            image = iio.imread(frame)
            writer.send(
                np.pad(image, ((0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)), "edge")
            )
    finally:
        writer.close()
    if not path.exists() or path.stat().st_size == 0:  # ffmpeg's exit status is not passed on
        raise RuntimeError("ffmpeg wrote nothing")
