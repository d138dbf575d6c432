"""Copying photos for COLMAP: upright, no larger than asked, and with the EXIF data that gives their focal length."""

import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from nerfkit.data.images import ImageFile, read_rgba
from nerfkit.files import writing
from nerfkit.host.progress import progress_bar
from nerfkit.host.threads import parallel_map

_TAG = ExifTags.Base
_CAMERA_TAGS = _TAG.Make, _TAG.Model
_FOCAL_TAGS = _TAG.FocalLength, _TAG.FocalLengthIn35mmFilm
_SHOT_TAGS = _TAG.ExposureTime, _TAG.FNumber, _TAG.ISOSpeedRatings, _TAG.FocalPlaneResolutionUnit
_DENSITY_TAGS = _TAG.FocalPlaneXResolution, _TAG.FocalPlaneYResolution  # pixels in a length of the sensor
_AS_THEY_ARE = ".jpg", ".jpeg", ".png"


def copy_photos(photos: Sequence[Path], folder: Path, side: int) -> list[Path]:
    """Copy the photos into `folder`, and return the copies in the same order."""
    targets: dict[str, Path] = {}
    for path in photos:
        # COLMAP's lists of names are split at spaces, and take # for a comment, and must be UTF-8.
        name = re.sub(r"\s|^#|[\ud800-\udfff]", "_", path.name)
        while name.casefold() in map(str.casefold, targets):
            name = f"_{name}"
        targets[name] = path

    def copy(name: str) -> Path:
        file, suffix = ImageFile.at(targets[name]), targets[name].suffix.lower()
        if file.exif_orientation == 1 and max(file.size) <= side and suffix in _AS_THEY_ARE:
            content = file.path.read_bytes()
            with writing(folder / name):
                (folder / name).write_bytes(content)
            return folder / name
        copied = folder / (name if suffix in (".jpg", ".jpeg") else f"{name}.jpg")
        write_jpeg(copied, read_rgba(file.path, file.exif_orientation)[..., :3], side, _tags(file.path))
        return copied

    return list(progress_bar(parallel_map(copy, targets), "Reading the photos", len(targets)))


def write_jpeg(path: Path, rgb: np.ndarray, side: int, tags: dict[int, Any] | None = None) -> None:
    """Write an image at most `side` pixels long, with those of its EXIF `tags` that describe the camera."""
    if (scale := min(1.0, side / max(rgb.shape))) < 1:
        size = [math.ceil(length * scale - 1e-9) for length in rgb.shape[1::-1]]
        rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
    exif, tags = Image.Exif(), tags or {}
    exif.update({tag: tags[tag] for tag in _CAMERA_TAGS if tag in tags})
    shot = {tag: tags[tag] for tag in (*_FOCAL_TAGS, *_SHOT_TAGS) if tag in tags}
    if shot := shot | {tag: float(tags[tag]) * scale for tag in _DENSITY_TAGS if tag in tags}:
        exif[ExifTags.IFD.Exif] = shot
    with writing(path):
        Image.fromarray(rgb).save(path, "JPEG", quality=97, exif=exif)


def lenses_of(images: Sequence[Path]) -> list[list[dict[str, Any]]]:
    """Group images by camera and focal length, and then by `size`, which tells portrait from landscape."""
    lenses: dict[object, dict[tuple[int, int], list[str]]] = {}
    for path in images:
        size, tags = ImageFile.at(path).size, _tags(path)
        lens = *sorted(size), *(str(tags.get(tag)) for tag in (*_CAMERA_TAGS, *_FOCAL_TAGS))
        lenses.setdefault(lens, {}).setdefault(size, []).append(path.name)
    return [[{"size": size, "names": names} for size, names in sizes.items()] for sizes in lenses.values()]


def exif_exposure(path: Path) -> float | None:
    """Return a photo's exposure time times its ISO speed, over its f-number squared, if its EXIF data has them."""
    tags = _tags(path)
    try:
        return float(tags[_TAG.ExposureTime] * tags[_TAG.ISOSpeedRatings] / tags[_TAG.FNumber] ** 2) or None
    except (KeyError, TypeError, ZeroDivisionError):
        return None


def _tags(path: Path) -> dict[int, Any]:
    with warnings.catch_warnings(action="ignore"), Image.open(path) as image:  # of odd EXIF data
        exif = image.getexif()
        return {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
