"""Transforms JSON: a file for each split (NeRF, the Jittor challenge), or one for all (instant-ngp, nerfstudio)."""

import math
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.cameras.camera import Camera, focal_length
from nerfkit.cameras.lens import Lens
from nerfkit.config.settings import DataSettings
from nerfkit.data.formats.frames import FrameMaker, checked_pose, hold_out, image_folder, numbers
from nerfkit.data.images import ImageFile, ImageFinder
from nerfkit.data.limits import check_frames, read_json
from nerfkit.data.scene import SPLITS, Frame, Scene
from nerfkit.errors import InputError

_PERSPECTIVE = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV")
_FISHEYE = ("OPENCV_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE")


def read_blender(folder: Path, data: DataSettings) -> Scene:
    reader, splits = _Reader(folder, data, None), {}
    for split in SPLITS:
        path, before = folder / f"transforms_{split}.json", len(reader.maker.missing)
        frames = reader.frames(_document(path), path) if split == "train" or path.exists() else []
        if split == "train":
            reader.maker.require(frames := [frame for frame in frames if frame.read], path)
        elif not any(frame.read for frame in frames):  # a split of poses alone is not a fault
            del reader.maker.missing[before:]
        splits[split] = frames
    return Scene("blender", splits, "RDF" if data.do_intrinsic else "RUB", findings=reader.maker.findings())


def read_transforms(folder: Path, data: DataSettings) -> Scene:
    path, (images, shrunk_by) = folder / "transforms.json", image_folder(folder, data.factor)
    reader, document = _Reader(folder, data, images.name), _document(path)
    frames = [frame for frame in reader.frames(document, path) if frame.read]
    reader.maker.require(frames, path)
    if shrunk_by > 1 and any(frame.source and images not in frame.source.parents for frame in frames):
        shrunk_by = 1  # the file names images in some other folder
    train, val, test = (reader.listed(document, split, path) for split in SPLITS)
    if train is None and val is None and test is None:
        splits = hold_out(frames, data.llffhold)
    else:
        sources = {frame.source for frame in frames if frame.source}
        train = sources if train is None else train
        if val is None and test is None:
            test = sources - train
        val, test = val or set(), test or set()
        listed = {"train": train - val - test, "val": val, "test": test}
        splits = {split: [frame for frame in frames if frame.source in listed[split]] for split in SPLITS}
        if not splits["train"]:
            raise InputError(f"{path}: its lists of filenames leave no image to train on")
    axes = "RDF" if data.do_intrinsic else "RUB"
    return Scene("transforms", splits, axes, shrunk_by=shrunk_by, findings=reader.maker.findings())


def _document(path: Path) -> dict[str, Any]:
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("frames"), list):
        raise InputError(f"{path}: there is no list of frames")
    check_frames(len(document["frames"]), path)
    return document


class _Reader:
    def __init__(self, folder: Path, data: DataSettings, images: str | None) -> None:
        self.maker, self._finder, self._data = FrameMaker(), ImageFinder(folder, images), data
        self._size = 1, 1  # of the latest image, for poses that have none

    def frames(self, document: dict[str, Any], path: Path) -> list[Frame]:
        frames = []
        for index, entry in enumerate(document["frames"]):
            where = f"{path}, frame {index}"
            if not isinstance(entry, dict) or not isinstance(written := entry.get("file_path", ""), str):
                raise InputError(f"{where}: expected an object with a file_path and a transform_matrix")
            pose = checked_pose(entry.get("transform_matrix"), f"{where}: transform_matrix")
            file = mask = None
            if image := self._finder.find(written):
                file, mask = ImageFile.at(image), self._mask(entry.get("mask_path"), where)
                self._size = file.size
            else:
                self.maker.missing.append(f"{written!r} in {path}")
            camera = self._camera(pose, ChainMap(entry, document), where)
            frames.append(self.maker.frame(written or f"{index:03d}", camera, file, where, mask))
        return frames

    def listed(self, document: dict[str, Any], split: str, path: Path) -> set[Path] | None:
        """Return the images that `<split>_filenames` lists, or None if there is no such list."""
        if (names := document.get(f"{split}_filenames")) is None:
            return None
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InputError(f"{path}: {split}_filenames must be a list of file names")
        return set(filter(None, map(self._finder.find, names)))

    def _mask(self, written: Any, where: str) -> Path | None:
        found = self._finder.find(written) if isinstance(written, str) else None
        if written not in (None, "") and found is None:
            raise InputError(f"{where}: its mask_path, {written!r}, does not exist")
        return found

    def _camera(self, pose: np.ndarray, keys: Mapping[str, Any], where: str) -> Camera:
        def number(key: str, default: float | None = None, low: float = 0, high: float = math.inf) -> float:
            value = default if keys.get(key) is None else numbers(keys[key], [()], f"{where}: {key}").item()
            if value is None or not low < value < high:
                raise InputError(f"{where}: {key} is {value}, and must lie between {low:g} and {high:g}")
            return value

        width, height = round(number("w", self._size[0], 0.5)), round(number("h", self._size[1], 0.5))
        cx, cy = number("cx", width / 2, -math.inf), number("cy", height / 2, -math.inf)
        if self._data.do_intrinsic:
            matrix = numbers(keys.get("intrinsic_matrix"), [(3, 3), (4, 4)], f"{where}: intrinsic_matrix")
            fx, fy, cx, cy = matrix[[0, 1, 0, 1], [0, 1, 2, 2]].tolist()
        elif keys.get("fl_x") is not None:
            fx = number("fl_x")
            fy = number("fl_y", fx)
        elif self._data.fov_x is not None:
            fx = fy = focal_length(self._data.fov_x, width)
        elif keys.get("camera_angle_x") is not None:
            fx = fy = focal_length(math.degrees(number("camera_angle_x", high=math.pi)), width)
        else:
            other = "do_intrinsic to use its intrinsic_matrix" if "intrinsic_matrix" in keys else "--fov_x"
            raise InputError(f"{where}: there is neither camera_angle_x nor fl_x. Pass {other}")

        model = keys.get("camera_model") or "OPENCV"
        if model not in _PERSPECTIVE + _FISHEYE:
            advice = "Use OPENCV or OPENCV_FISHEYE"
            raise InputError(f"{where}: camera_model {model!r} is not supported. {advice}")
        terms = [number(key, 0.0, -1e3, 1e3) for key in Lens._fields[:6]]
        if keys.get("distortion_params") is not None:  # nerfstudio's other spelling, in the same order
            terms = numbers(keys["distortion_params"], [(6,)], f"{where}: distortion_params").tolist()
        lens = Lens._make([*terms, float(model in _FISHEYE or keys.get("is_fisheye") is True)])
        return Camera(pose, fx, fy, cx, cy, width, height, lens)
