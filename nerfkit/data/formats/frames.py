"""What every reader does to turn a camera and a file's name into a Frame."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.data.findings import INFO, WARNING, Finding, fault
from nerfkit.data.images import Picture, image_stem, list_images, read_rgba
from nerfkit.data.limits import check_size
from nerfkit.data.scene import Frame
from nerfkit.errors import InputError


class FrameMaker:
    def __init__(self) -> None:
        self.missing: list[str] = []  # where each was listed
        self._rescaled = ""

    def frame(
        self, written: str, camera: Camera, picture: Picture | None, where: str, mask: Path | None = None
    ) -> Frame:
        """`camera` is for the size that the files state, and is scaled to the picture's."""
        check_size(camera.width, camera.height, where)
        if not (np.abs(camera.row()) < 1e30).all() or min(camera.fx, camera.fy) <= 0:
            raise InputError(f"{where}: the camera's numbers must be finite, and its focal lengths above 0")
        if picture is None:
            return Frame(image_stem(written), camera, None)
        stated = camera.width, camera.height
        if (picture := picture.fitting(stated)).size != stated:
            sizes = "{}x{}, and the image is {}x{}".format(*stated, *picture.size)
            if not picture.has_shape_of(stated):
                raise InputError(f"{where}: the stated size is {sizes} ({picture.path})")
            camera, self._rescaled = camera.resized(*picture.size), self._rescaled or sizes
        usable = functools.partial(_read_mask, Picture.at(mask).fitting(stated)) if mask else None
        return Frame(
            image_stem(picture.path.name), camera, functools.partial(_read, picture), picture.path, usable
        )

    def findings(self) -> tuple[Finding, ...]:
        found = []
        if self.missing:
            text = f"{len(self.missing)} listed images are missing. The first is {self.missing[0]}."
            found.append(fault("missing_images", WARNING, text))
        if self._rescaled:
            found.append(
                fault(
                    "image_size", INFO, f"The stated size is {self._rescaled}, so the intrinsics were scaled."
                )
            )
        return tuple(found)

    def require(self, frames: Sequence[Frame], path: Path) -> None:
        if not frames:
            absent = (
                self.missing
                and f"none of its {len(self.missing)} images exists; the first is {self.missing[0]}"
            )
            raise InputError(f"{path}: {absent or 'it lists no frames'}")


def _read(picture: Picture, width: int, height: int) -> np.ndarray:
    return read_rgba(picture.path, picture.orientation)


def _read_mask(picture: Picture) -> np.ndarray:
    rgba = read_rgba(picture.path, picture.orientation)
    return (rgba[..., :3].max(axis=2) > 0) & (rgba[..., 3] > 0)


def hold_out(frames: Sequence[Frame], every: int) -> dict[str, list[Frame]]:
    """A real capture's splits: every n-th image by name is a test view."""
    ordered = sorted(frames, key=lambda frame: frame.source.parts if frame.source else ())
    held = range(0, len(ordered), every) if every > 1 and len(ordered) > 1 else range(0)
    train = [frame for index, frame in enumerate(ordered) if index not in held]
    return {"train": train, "val": [], "test": [ordered[index] for index in held]}


def image_folder(root: Path, factor: int | None) -> tuple[Path, int]:
    """`images_N` if N is `factor`, or else the folder with the largest images; and by how much they are shrunk."""
    folders = {1: root / "images"} if (root / "images").is_dir() and any((root / "images").iterdir()) else {}
    for path in root.glob("images_*"):
        if (match := re.fullmatch(r"images_([1-9]\d{0,2})", path.name)) and list_images(path):
            folders.setdefault(int(match[1]), path)
    chosen = factor if factor in folders else min(folders, default=1)
    assert chosen is not None
    return folders.get(chosen, root / "images"), chosen


def numbers(value: Any, shapes: list[tuple[int, ...]], what: str) -> np.ndarray:
    try:
        array = np.array(value, float)
    except (TypeError, ValueError, OverflowError):
        array = None
    if value is None or array is None or array.shape not in shapes:
        wanted = " or ".join(
            "x".join(map(str, shape)) + " numbers" if shape else "a number" for shape in shapes
        )
        raise InputError(f"{what} is missing" if value is None else f"{what} must be {wanted}")
    if not (np.abs(array) < 1e30).all():
        raise InputError(f"{what} holds a NaN or an infinite number")
    return array


def checked_pose(value: Any, what: str) -> np.ndarray:
    """[3, 4], from that or a [4, 4] matrix."""
    pose = numbers(value, [(4, 4), (3, 4)], what)[:3]
    scales = np.linalg.svd(pose[:, :3], compute_uv=False)
    if not scales[2] > 0.95 * scales[0]:
        raise InputError(f"{what} is singular or sheared, so it holds no rotation")
    pose[:, :3] /= scales.mean()  # some exporters leave the object's scale in
    return pose
