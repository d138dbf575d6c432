"""Writing pictures."""

from pathlib import Path

import imageio.v3 as iio
import numpy as np

from nerfkit.host.files import replacing


def png_bytes(image: np.ndarray) -> bytes:
    # Higher levels take several times as long, and save a tenth.
    return iio.imwrite("<bytes>", image, extension=".png", plugin="pillow", compress_level=3)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_png(path: Path, image: np.ndarray) -> None:
    write_bytes(path, png_bytes(image))
