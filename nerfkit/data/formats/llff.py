"""LLFF: `poses_bounds.npy`, with a row for each image in the order of their names."""

from pathlib import Path

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.config.settings import DataSettings
from nerfkit.data.formats.frames import FrameMaker, checked_pose, hold_out, image_folder, numbers
from nerfkit.data.images import ImageFile, list_images
from nerfkit.data.limits import check_frames
from nerfkit.data.scene import Scene
from nerfkit.errors import InputError


def read_llff(folder: Path, data: DataSettings) -> Scene:
    path, (images, shrunk_by) = folder / "poses_bounds.npy", image_folder(folder, data.factor)
    rows, files = _table(path), list_images(images)
    if len(rows) != len(files):
        raise InputError(f"{path} has {len(rows)} poses, and {images} has {len(files)} images")
    maker, frames = FrameMaker(), []
    for index, (row, file) in enumerate(zip(rows, files, strict=True)):
        where = f"{path}, frame {index}"
        matrix = numbers(row, [(17,)], f"{where}: the row")[:15].reshape(3, 5)
        height, width, focal = matrix[:, 4].tolist()
        pose = checked_pose(matrix[:, :4], f"{where}: the pose")
        camera = Camera(pose, focal, focal, width / 2, height / 2, round(width), round(height))
        frames.append(maker.frame(file.name, camera, ImageFile.at(file), where))
    maker.require(frames, path)
    near, far = float(rows[:, 15].min()), float(rows[:, 16].max())
    depths = (near, far) if 0 < near < far else None
    findings = maker.findings() if shrunk_by == 1 else ()  # images_N is meant to be smaller
    return Scene("llff", hold_out(frames, data.llffhold), "DRB", None, depths, shrunk_by, findings)


def _table(path: Path) -> np.ndarray:
    try:
        # Mapped, so that a header that claims a huge array allocates nothing.
        rows = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # NumPy evaluates the header, and that can fail in many ways
        raise InputError(f"{path}: not a whole NumPy array of numbers ({error})") from None
    if rows.ndim != 2 or rows.shape[1] != 17 or rows.dtype.kind not in "fiu":
        found = f"{rows.dtype} of shape {rows.shape}"
        raise InputError(f"{path}: expected 17 numbers for each image, not {found}")
    check_frames(len(rows), path)
    return np.array(rows, float)
