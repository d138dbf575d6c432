"""Bounds on what a scene's files may ask for, far above real use. Past them a file is refused before it is read."""

from pathlib import Path

from nerfkit.errors import InputError

MOST_FRAMES = 200_000
MOST_SIDE, MOST_PIXELS = 32_768, 1 << 28  # of an image
MOST_JSON_BYTES, MOST_JSON_DEPTH = 256 << 20, 64


def check_frames(count: int, path: Path) -> None:
    if count > MOST_FRAMES:
        raise InputError(f"{path}: {count:,} frames are over the limit of {MOST_FRAMES:,}")


def check_size(width: float, height: float, where: object) -> None:
    if not (1 <= width <= MOST_SIDE and 1 <= height <= MOST_SIDE and width * height <= MOST_PIXELS):
        raise InputError(
            f"{where}: an image of {width:g}x{height:g} is outside the limits of 1 to {MOST_SIDE:,} pixels a side "
            f"and {MOST_PIXELS:,} in all"
        )
