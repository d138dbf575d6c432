"""Writing a scene's cameras as a `transforms.json`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.data.scene import Frame, Scene
from nerfkit.host.files import replacing

VERSION = 1


def write_transforms(path: Path, scene: Scene, training: Sequence[Camera], is_whole: bool = False) -> None:
    """Write every frame that has an image, with these cameras for the training frames.

    Images within the file's folder get relative paths. `is_whole` also writes there each mask, and each image
    that has no file.
    """
    document: dict[str, Any] = {"nerfkit_version": VERSION, "frames": []}
    for split, frames in scene.splits.items():
        cameras = training if split == "train" else scene.cameras(split)
        entries = [
            _files(frame, path.parent, split, is_whole) | _camera(camera)
            for frame, camera in zip(frames, cameras, strict=True)
            if frame.read
        ]
        document["frames"] += entries
        document[f"{split}_filenames"] = [entry["file_path"] for entry in entries]
    with replacing(path) as partial:
        partial.write_text(json.dumps(document, indent=1), "utf-8")


def _files(frame: Frame, folder: Path, split: str, is_whole: bool) -> dict[str, Any]:
    def written(kind: str, image: np.ndarray) -> str:
        with replacing(folder / (name := f"{kind}/{split}_{frame.name}.png")) as partial:
            iio.imwrite(partial, image, extension=".png")
        return name

    source = frame.source or Path(frame.name)
    is_within = source.is_relative_to(folder := folder.absolute())
    files = {"file_path": source.relative_to(folder).as_posix() if is_within else os.fspath(source)}
    if is_whole and frame.read and not frame.source:
        files["file_path"] = written("images", frame.read(frame.camera.width, frame.camera.height))
    if is_whole and frame.usable:
        files["mask_path"] = written("masks", frame.usable().astype(np.uint8) * 255)
    return files


def _camera(camera: Camera) -> dict[str, Any]:
    *terms, fisheye = camera.lens
    intrinsics = map(float, (camera.fx, camera.fy, camera.cx, camera.cy))
    return {
        "transform_matrix": [*camera.pose.tolist(), [0.0, 0.0, 0.0, 1.0]],
        **dict(zip(("fl_x", "fl_y", "cx", "cy"), intrinsics, strict=True)),
        **{"w": camera.width, "h": camera.height, "camera_model": "OPENCV_FISHEYE" if fisheye else "OPENCV"},
        **dict(zip(camera.lens._fields, terms, strict=False)),
    }
