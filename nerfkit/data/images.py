"""Finding, decoding and shrinking images."""

import functools
import unicodedata
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from nerfkit.errors import InputError

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")


class ImageFinder:
    """Finds the image that a JSON means, although it was written on another machine."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listing = functools.cache(_listing)

    def find(self, written: str) -> Path | None:
        """Forgives backslashes, letter case, a missing extension, and a foreign absolute path."""
        text = written.replace("\\", "/")
        parts = [part for part in text.split("/") if part not in ("", ".")]
        if not text.startswith("/") and text[1:3] != ":/":
            return self._below(self._root, parts)
        # The longest tail that is in this folder wins, so that a copied scene uses its own images.
        # A bare name comes last: another split may well have an image of that name.
        tails = [(self._root, parts[start:]) for start in range(len(parts) - 1)]
        for folder, tail in (*tails, (Path(text).parent, parts[-1:]), (self._root, parts[-1:])):
            if found := self._below(folder, tail):
                return found
        return None

    def _below(self, folder: Path, parts: list[str]) -> Path | None:
        for part in parts[:-1]:
            folder /= self._entry(folder, part) or part
        for suffix in ("", *_SUFFIXES) if parts else ():
            name = self._entry(folder, parts[-1] + suffix)
            if name and (folder / name).is_file():
                return folder / name
        return None

    def _entry(self, folder: Path, name: str) -> str | None:
        matches = self._listing(folder).get(_folded(name), [])
        return name if name in matches else next(iter(matches), None)


def _listing(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    try:
        for entry in sorted(folder.iterdir()):
            names.setdefault(_folded(entry.name), []).append(entry.name)
    except (OSError, ValueError):  # the caller reports the image as missing
        pass
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def image_stem(written: str) -> str:
    """The last part of a path, less an image extension but not less any other dotted ending."""
    name = written.replace("\\", "/").rpartition("/")[2]
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in _SUFFIXES else name


def image_size(path: Path) -> tuple[int, int]:
    """Width and height, from the header alone."""
    try:
        with Image.open(path) as image:
            return image.size
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: cannot be read as an image ({error})") from None


def read_rgba(path: Path) -> np.ndarray:
    """[height, width, 4] uint8, whatever the file's channels and depth."""
    try:
        image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except (OSError, cv2.error) as error:
        raise InputError(f"{path}: cannot be read as an image ({error})") from None
    if image is None:
        raise InputError(f"{path}: the image is damaged or cut short")
    if image.dtype == np.uint16:
        image = (image / 257).round().astype(np.uint8)
    codes = {1: cv2.COLOR_GRAY2RGBA, 3: cv2.COLOR_BGR2RGBA, 4: cv2.COLOR_BGRA2RGBA}
    channels = np.atleast_3d(image).shape[2]
    if image.dtype != np.uint8 or channels not in codes:
        raise InputError(f"{path}: {channels} channels of {image.dtype} are not an 8-bit or 16-bit picture")
    return cv2.cvtColor(image, codes[channels])


def flatten(rgba: np.ndarray, size: tuple[int, int], white: bool) -> np.ndarray:
    """Blend on white if `white`, then shrink to `size` by area. Alpha is kept as a fourth channel.

    Without `white` the colours are taken as they are, as the peers do.
    """
    if white:
        rgba = cv2.cvtColor(rgba, cv2.COLOR_RGBA2mRGBA)
    if rgba.shape[1::-1] != size:
        rgba = cv2.resize(rgba, size, interpolation=cv2.INTER_AREA)
    if white:
        clear = 255 - rgba[..., 3]
        rgba = cv2.add(rgba, cv2.merge([clear, clear, clear, np.zeros_like(clear)]))
    return rgba
