"""Choosing frames of a video."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from nerfkit.errors import InputError
from nerfkit.host.extras import require

_JUDGED_SIDE = 640


def sharpest_frames(path: Path, count: int) -> Iterator[np.ndarray]:
    """[height, width, 3] uint8: the sharpest frame of each of `count` equal stretches, upright."""
    require("reading a video", "imageio_ffmpeg")
    import imageio_ffmpeg

    name = str(path.resolve())  # so that ffmpeg cannot take it for an option or an address
    try:
        total = imageio_ffmpeg.count_frames_and_secs(name)[0]
        with contextlib.closing(imageio_ffmpeg.read_frames(name)) as stream:
            width, height = next(stream)["size"]
            frames = (np.frombuffer(data, np.uint8).reshape(height, width, 3) for data in stream)
            numbered = enumerate(tqdm(frames, "Reading the video", total, leave=False, delay=1, disable=None))
            for _, stretch in itertools.groupby(numbered, lambda pair: pair[0] * count // max(total, 1)):
                yield max((frame for _, frame in stretch), key=_sharpness)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{path}: cannot be read as a video ({str(error).strip().splitlines()[-1]})"
        ) from None


def _sharpness(frame: np.ndarray) -> float:
    scale = min(1.0, _JUDGED_SIDE / max(frame.shape))
    grey = cv2.resize(
        cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA
    )
    return float(cv2.Laplacian(grey, cv2.CV_32F).var())
