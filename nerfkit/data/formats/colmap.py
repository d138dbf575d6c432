"""A COLMAP model beside its images."""

from pathlib import Path

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.lens import Lens
from nerfkit.cameras.poses import from_quaternion, inverse
from nerfkit.config.settings import DataSettings
from nerfkit.data.formats.colmap_files import Intrinsics, View, read_cameras, read_points, read_views
from nerfkit.data.formats.frames import FrameMaker, hold_out, image_folder, numbers
from nerfkit.data.images import ImageFinder, Picture
from nerfkit.data.scene import Scene
from nerfkit.errors import InputError

_PLACES = ("sparse/0", "sparse", "colmap/sparse/0", "colmap_text", "colmap_sparse/0", ".")


def model_folder(root: Path) -> Path | None:
    return next((root / place for place in _PLACES if _file(root / place, "cameras").is_file()), None)


def _file(folder: Path, name: str) -> Path:
    return path if (path := folder / f"{name}.bin").is_file() else folder / f"{name}.txt"


def read_colmap(folder: Path, data: DataSettings) -> Scene:
    model, (images, shrunk_by) = model_folder(folder), image_folder(folder, data.factor)
    assert model is not None
    path, points = _file(model, "images"), _file(model, "points3D")
    cameras = read_cameras(_file(model, "cameras"))
    finder = ImageFinder(folder, images.name)
    maker = FrameMaker()
    frames = []
    for view in read_views(path):
        where = f"{path}, image {view.name}"
        if view.camera not in cameras:
            raise InputError(f"{where}: there is no camera {view.camera} in {_file(model, 'cameras')}")
        camera = _camera(view, cameras[view.camera], where)
        if image := finder.find(f"images/{view.name}") or finder.find(view.name):
            frames.append(maker.frame(view.name, camera, Picture.at(image), where))
        else:
            maker.missing.append(f"{view.name!r} in {images}")
    maker.require(frames, path)
    cloud = read_points(points) if points.is_file() else None
    return Scene("colmap", hold_out(frames, data.llffhold), "RDF", cloud, None, shrunk_by, maker.findings())


def _camera(view: View, intrinsics: Intrinsics, where: str) -> Camera:
    quaternion, terms = numbers(view.rotation, [(4,)], f"{where}: the rotation"), intrinsics.terms
    if np.linalg.norm(quaternion) < 1e-6:
        raise InputError(f"{where}: the rotation is singular")
    if any(terms.get(name) for name in ("d1", "d2", "d3")):
        raise InputError(f"{where}: FULL_OPENCV's k4 to k6 are not supported. Run `colmap image_undistorter`")
    translation = numbers(view.translation, [(3,)], f"{where}: the translation")
    pose = inverse(np.column_stack([from_quaternion(quaternion), translation]))
    lens = Lens._make(
        [*(terms.get(name, 0.0) for name in Lens._fields[:6]), float("FISHEYE" in intrinsics.model)]
    )
    fx, fy = (terms.get(name, terms.get("f", 0.0)) for name in ("fx", "fy"))
    return Camera(pose, fx, fy, terms["cx"], terms["cy"], intrinsics.width, intrinsics.height, lens)
