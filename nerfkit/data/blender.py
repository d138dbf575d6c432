"""The Blender format: `transforms_{train,val,test}.json`, as NeRF and the Jittor challenge write it."""

import functools
import json
import logging
import math
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.cameras.camera import Camera, focal_length
from nerfkit.config.files import decode_text
from nerfkit.data.images import ImageFinder, image_size, image_stem, read_rgba
from nerfkit.data.scene import SPLITS, Frame, Scene
from nerfkit.errors import InputError

log = logging.getLogger(__name__)

_LENS_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")


def read_blender(folder: Path, use_matrix: bool, fov_x: float | None) -> Scene:
    """The scene with its poses as written, whose axes the caller has yet to convert.

    `use_matrix` takes the intrinsics from `intrinsic_matrix`. `fov_x` overrides the focal length.
    """
    reader = _Reader(folder, use_matrix, fov_x)
    splits = {split: reader.frames(folder / f"transforms_{split}.json", split) for split in SPLITS}
    if reader.missing:
        log.warning(
            "%d listed images are missing, and are neither trained on nor scored. The first is %s.",
            len(reader.missing),
            reader.missing[0],
        )
    if reader.rescaled:
        log.info(
            "The images are not of the size that the JSON states, so the intrinsics were scaled to them."
        )
    return Scene("blender", splits)


class _Reader:
    def __init__(self, folder: Path, use_matrix: bool, fov_x: float | None) -> None:
        self.finder, self.use_matrix, self.fov_x = ImageFinder(folder), use_matrix, fov_x
        self.size: tuple[int, int] | None = None  # of the latest image, for poses that have none
        self.missing: list[str] = []
        self.rescaled = False

    def frames(self, path: Path, split: str) -> list[Frame]:
        if split != "train" and not path.exists():
            return []
        document = _read_json(path)
        frames, missing, names = [], [], set[str]()
        for index, entry in enumerate(document["frames"]):
            where = f"{path}, frame {index}"
            if not isinstance(entry, dict) or not isinstance(written := entry.get("file_path", ""), str):
                raise InputError(f"{where}: expected an object with a file_path and a transform_matrix")
            pose, image = _pose(entry.get("transform_matrix"), where), self.finder.find(written)
            if image is None:
                missing.append(f"{written!r} in {path}")
                if split == "train":
                    continue
            else:
                self.size = image_size(image)
            name = image_stem(image.name if image else written) or f"{index:03d}"
            while name.casefold() in names:  # from different folders; their renders share one
                name += f"_{index}"
            names.add(name.casefold())
            camera = self._camera(pose, ChainMap(entry, document), where)
            frames.append(Frame(name, camera, functools.partial(_read, image) if image else None, image))
        if split == "train" and not frames:
            first = (
                f"none of its {len(missing)} images exists; the first is {missing[0]}" if missing else None
            )
            raise InputError(f"{path}: {first or 'it lists no frames'}")
        if any(frame.read for frame in frames):  # a split of poses alone is not a fault
            self.missing += missing
        return frames

    def _camera(self, pose: np.ndarray, keys: Mapping[str, Any], where: str) -> Camera:
        assert self.size is not None  # training frames come first, and have images
        if any(keys.get(key) for key in _LENS_KEYS) or keys.get("mask_path"):
            raise InputError(f"{where}: lens distortion and mask_path are not supported in Blender scenes")

        def number(key: str, default: float | None = None, low: float = 0, high: float = math.inf) -> float:
            value = default if keys.get(key) is None else _array(keys[key], [()], f"{where}: {key}").item()
            if value is None or not low < value < high:
                raise InputError(f"{where}: {key} is {value}, and must lie between {low:g} and {high:g}")
            return value

        width, height = round(number("w", self.size[0], 0.5)), round(number("h", self.size[1], 0.5))
        cx, cy = number("cx", width / 2, -math.inf), number("cy", height / 2, -math.inf)
        if self.use_matrix:
            matrix = _array(keys.get("intrinsic_matrix"), [(3, 3), (4, 4)], f"{where}: intrinsic_matrix")
            fx, fy, cx, cy = matrix[[0, 1, 0, 1], [0, 1, 2, 2]].tolist()
            if min(fx, fy) <= 0:
                raise InputError(f"{where}: the focal lengths in intrinsic_matrix must be above 0")
        elif keys.get("fl_x") is not None:
            fx = number("fl_x")
            fy = number("fl_y", fx)
        elif self.fov_x is not None:
            fx = fy = focal_length(self.fov_x, width)
        elif keys.get("camera_angle_x") is not None:
            fx = fy = focal_length(math.degrees(number("camera_angle_x", high=math.pi)), width)
        else:
            other = "do_intrinsic to use its intrinsic_matrix" if "intrinsic_matrix" in keys else "--fov_x"
            raise InputError(f"{where}: there is neither camera_angle_x nor fl_x. Pass {other}")

        camera = Camera(pose, fx, fy, cx, cy, width, height)
        if (width, height) != self.size:
            if abs(height * self.size[0] / width - self.size[1]) > 1 + self.size[1] / 100:
                raise InputError(f"{where}: w and h are {width}x{height}, and the image is {self.size}")
            camera, self.rescaled = camera.resized(*self.size), True
        return camera.zoomed(focal_length(self.fov_x, camera.width) / camera.fx) if self.fov_x else camera


def _read(path: Path, width: int, height: int) -> np.ndarray:
    return read_rgba(path)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(document, dict) or not isinstance(document.get("frames"), list):
        raise InputError(f"{path}: there is no list of frames")
    return document


def _array(value: Any, shapes: list[tuple[int, ...]], what: str) -> np.ndarray:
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


def _pose(value: Any, where: str) -> np.ndarray:
    pose = _array(value, [(4, 4), (3, 4)], f"{where}: transform_matrix")[:3]
    scales = np.linalg.svd(pose[:, :3], compute_uv=False)
    if not scales[2] > 0.95 * scales[0]:
        raise InputError(f"{where}: transform_matrix is singular or sheared, so it holds no rotation")
    pose[:, :3] /= scales.mean()  # some exporters leave the object's scale in
    return pose
