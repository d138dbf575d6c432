"""Bounds on what a scene's files may ask for, far above real use. Past them a file is refused before it is read."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.config.settings import MAX_FRAMES
from nerfkit.errors import InputError
from nerfkit.text import decode_text

MAX_SIDE, MAX_PIXELS = 32_768, 1 << 28  # of an image
MAX_JSON_BYTES, MAX_JSON_DEPTH = 256 << 20, 64
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')


def check_frames(count: int, path: Path) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"{path}: {count:,} frames are over the limit of {MAX_FRAMES:,}")


def check_size(width: float, height: float, where: object) -> None:
    if not (1 <= width <= MAX_SIDE and 1 <= height <= MAX_SIDE and width * height <= MAX_PIXELS):
        raise InputError(
            f"{where}: an image of {width:g}x{height:g} is outside the limits of 1 to {MAX_SIDE:,} pixels a side "
            f"and {MAX_PIXELS:,} in all"
        )


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path}: over the limit of {MAX_JSON_BYTES >> 20} MB for a JSON file")
        text = decode_text(path.read_bytes())
        if _depth(text) > MAX_JSON_DEPTH:
            raise InputError(f"{path}: nested deeper than the limit of {MAX_JSON_DEPTH} levels")
        return json.loads(text)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None


def _depth(text: str) -> int:
    brackets = np.frombuffer(re.sub(r"[^][{}]+", "", _STRING.sub("", text)).encode(), np.uint8)
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum(dtype=np.int32).max(initial=0))
