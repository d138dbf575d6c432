"""Finding, decoding and shrinking images."""

import contextlib
import functools
import re
import unicodedata
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from nerfkit.data.limits import MOST_PIXELS, check_size
from nerfkit.errors import InputError
from nerfkit.host.extras import require

_HEIF_SUFFIXES = ".heic", ".heif"
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", *_HEIF_SUFFIXES)
Image.MAX_IMAGE_PIXELS = MOST_PIXELS  # Pillow's own limit is below the largest phone photos


class ImageFinder:
    """A finder resolves the image paths of a scene's files, which may have been written on another machine."""

    def __init__(self, root: Path, images: str | None = None) -> None:
        """Search below `root`, and in the folder `images` (such as `images_4`) where a path says "images/"."""
        self._root, self._images = root, images
        self._listing = functools.cache(_listing)

    def find(self, written: str) -> Path | None:
        """Return the image's file, forgiving backslashes, letter case, a missing extension and a foreign root."""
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
        is_in_images = folder == self._root and parts[1:] and parts[0].lower() == "images"
        if is_in_images and self._images not in (None, "images"):
            # Tools that shrink images often change their type.
            smaller, name = [str(self._images), *parts[1:-1]], parts[-1]
            return self._below(folder, [*smaller, name]) or self._below(folder, [*smaller, image_stem(name)])
        for part in parts[:-1]:
            folder /= self._entry(folder, part) or part
        for suffix in ("", *_SUFFIXES) if parts else ():
            entry = self._entry(folder, parts[-1] + suffix)
            if entry and (folder / entry).is_file():
                return folder / entry
        return None

    def _entry(self, folder: Path, name: str) -> str | None:
        matches = self._listing(folder).get(_folded(name), [])
        return name if name in matches else next(iter(matches), None)


def _listing(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    with contextlib.suppress(OSError, ValueError):  # the caller reports the image as missing
        for entry in sorted(folder.iterdir()):
            names.setdefault(_folded(entry.name), []).append(entry.name)
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def image_stem(written: str) -> str:
    """Return the last part of a path without its image extension. Any other dotted ending is kept."""
    name = written.replace("\\", "/").rpartition("/")[2]
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in _SUFFIXES else name


def natural_key(name: str) -> list[Any]:
    """Return a key that sorts `9.jpg` before `10.jpg`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def list_images(folder: Path) -> list[Path]:
    """Return the folder's images sorted by name, without hidden files such as macOS's `._0.png`.

    A HEIC photo is left out if a converted copy lies beside it.
    """
    entries = folder.iterdir() if folder.is_dir() else ()
    paths = sorted(path for path in entries if path.suffix.lower() in _SUFFIXES and path.name[0] != ".")
    converted = {path.stem for path in paths if not _is_heif(path)}
    return [path for path in paths if not (_is_heif(path) and path.stem in converted)]


def _is_heif(path: Path) -> bool:
    return path.suffix.lower() in _HEIF_SUFFIXES


def _open(path: Path) -> Image.Image:
    if _is_heif(path):
        require(f"{path}: reading HEIC", "pillow_heif")
        import pillow_heif

        pillow_heif.register_heif_opener()  # which also turns the photo upright
    return Image.open(path)


class ImageFile(NamedTuple):
    """An image file is described by its header, and decoded only on request."""

    path: Path
    size: tuple[int, int]  # width and height, after any rotation
    exif_orientation: int
    orientation: int = 1  # to read it with. Like COLMAP, we take pixels as stored, unless `fitting` rotates.

    @classmethod
    def at(cls, path: Path) -> "ImageFile":
        try:
            with warnings.catch_warnings(action="ignore"), _open(path) as image:  # of odd EXIF data
                size = image.size
                tag = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else 1
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{path}: cannot be read as an image ({error})") from None
        check_size(*size, path)
        return cls(path, size, tag if isinstance(tag, int) and 1 <= tag <= 8 else 1)

    def has_shape_of(self, size: tuple[int, int]) -> bool:
        return abs(size[1] * self.size[0] / size[0] - self.size[1]) <= 1 + self.size[1] / 100

    def fitting(self, size: tuple[int, int]) -> "ImageFile":
        """Return it rotated by its EXIF orientation, if only that gives it the aspect ratio of `size`."""
        turned = self._replace(size=self.size[::-1], orientation=self.exif_orientation)
        return turned if self.exif_orientation > 4 and not self.has_shape_of(size) else self

    def read(self, *size: int) -> np.ndarray:
        """Decode the whole file as RGBA, whatever size `Frame.read` is asked for."""
        return read_rgba(self.path, self.orientation)

    def read_mask(self) -> np.ndarray:
        rgba = self.read()
        return (rgba[..., :3].max(axis=2) > 0) & (rgba[..., 3] > 0)


def read_rgba(path: Path, orientation: int = 1) -> np.ndarray:
    """Return [height, width, 4] uint8, whatever the file's channels and depth, in that EXIF orientation."""
    try:
        if _is_heif(path):
            with _open(path) as photo:
                return np.array(photo.convert("RGBA"))
        image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except (OSError, ValueError, EOFError, cv2.error) as error:
        raise InputError(f"{path}: cannot be read as an image ({error})") from None
    if image is None:
        raise InputError(f"{path}: the image is damaged or cut short")
    if image.dtype == np.uint16:
        image = (image / 257).round().astype(np.uint8)
    codes = {1: cv2.COLOR_GRAY2RGBA, 3: cv2.COLOR_BGR2RGBA, 4: cv2.COLOR_BGRA2RGBA}
    channels = np.atleast_3d(image).shape[2]
    if image.dtype != np.uint8 or channels not in codes:
        raise InputError(f"{path}: {channels} channels of {image.dtype} are not an 8-bit or 16-bit image")
    rgba = cv2.cvtColor(image, codes[channels])
    if orientation > 4:
        rgba = rgba.swapaxes(0, 1)
    rows, columns = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(rgba[::rows, ::columns])


def flatten(rgba: np.ndarray, size: tuple[int, int], white: bool) -> np.ndarray:
    """Blend on white if `white`, then shrink to `size` by area. Alpha is kept as a fourth channel.

    Without `white` the colours are taken as they are, as other NeRF trainers take them.
    """
    if white:
        rgba = cv2.cvtColor(rgba, cv2.COLOR_RGBA2mRGBA)
    if rgba.shape[1::-1] != size:
        rgba = cv2.resize(rgba, size, interpolation=cv2.INTER_AREA)
    if white:
        clear = 255 - rgba[..., 3]
        rgba = cv2.add(rgba, cv2.merge([clear, clear, clear, np.zeros_like(clear)]))
    return rgba
