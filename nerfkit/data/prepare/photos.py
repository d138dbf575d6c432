"""Copying photos for COLMAP: upright, no larger than asked, and with only the camera's and the exposure's tags."""

import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from nerfkit.data.images import ImageFile, read_rgba
from nerfkit.data.metadata import CAMERA_TAGS, FOCAL_TAGS, camera_exif, read_tags, stripped
from nerfkit.files import write_file
from nerfkit.host.progress import progress_bar
from nerfkit.host.threads import parallel_map

_TAG = ExifTags.Base


def copy_photos(photos: Sequence[Path], folder: Path, max_side: int) -> list[Path]:
    """Copy the photos into `folder`, and return the copies in the same order. Copies that are there already stay."""
    targets: dict[str, Path] = {}
    for path in photos:
        # COLMAP's lists of names are split at spaces, and take # for a comment, and must be UTF-8.
        name = re.sub(r"\s|^#|[\ud800-\udfff]", "_", path.name)
        # A converted copy gets ".jpg" added to its name, which must not then clash with another's.
        while _without_jpg(name) in map(_without_jpg, targets):
            name = f"_{name}"
        targets[name] = path

    def copy(name: str) -> Path:
        file = ImageFile.at(targets[name])
        can_copy_as_is = file.exif_orientation == 1 and max(file.size) <= max_side
        content = stripped(file.path) if can_copy_as_is else None
        keeps_name = content or file.path.suffix.lower() in (".jpg", ".jpeg")
        copied = folder / (name if keeps_name else f"{name}.jpg")
        if copied.exists():
            return copied
        if content:
            write_file(copied, content)
        else:
            rgb = read_rgba(file.path, file.exif_orientation)[..., :3]
            write_jpeg(copied, rgb, max_side, read_tags(file.path))
        return copied

    return list(progress_bar(parallel_map(copy, targets), "Copying the photos", len(targets)))


def _without_jpg(name: str) -> str:
    return name.casefold().removesuffix(".jpg")


def write_jpeg(path: Path, rgb: np.ndarray, max_side: int, tags: dict[int, Any] | None = None) -> None:
    """Write an image at most `max_side` pixels long, with those of its EXIF `tags` that describe the camera."""
    if (scale := min(1.0, max_side / max(rgb.shape))) < 1:
        size = [math.ceil(length * scale - 1e-9) for length in rgb.shape[1::-1]]
        rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
    encoded = io.BytesIO()
    Image.fromarray(rgb).save(encoded, "JPEG", quality=97, exif=camera_exif(tags or {}, scale))
    write_file(path, encoded.getvalue())


def lenses_of(images: Sequence[Path]) -> list[list[dict[str, Any]]]:
    """Group images by camera and focal length, and then by `size`, which tells portrait from landscape."""
    lenses: dict[object, dict[tuple[int, int], list[str]]] = {}
    for path in images:
        size = ImageFile.at(path).size
        tags = read_tags(path)
        lens = *sorted(size), *(str(tags.get(tag)) for tag in (*CAMERA_TAGS, *FOCAL_TAGS))
        lenses.setdefault(lens, {}).setdefault(size, []).append(path.name)
    return [[{"size": size, "names": names} for size, names in sizes.items()] for sizes in lenses.values()]


def exif_exposure(path: Path) -> float | None:
    """Return a photo's exposure time times its ISO speed, over its f-number squared, if its EXIF data has them."""
    tags = read_tags(path)
    try:
        return float(tags[_TAG.ExposureTime] * tags[_TAG.ISOSpeedRatings] / tags[_TAG.FNumber] ** 2) or None
    except (KeyError, TypeError, ZeroDivisionError):
        return None
