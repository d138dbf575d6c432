"""Making a scene from plain photos or a video, with COLMAP's structure from motion."""

import contextlib
import itertools
import logging
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from nerfkit.data.images import ImageFile, list_images, read_rgba
from nerfkit.data.scene import subsample
from nerfkit.errors import InputError, RunError
from nerfkit.host.extras import require
from nerfkit.host.threads import parallel_map, thread_count

log = logging.getLogger(__name__)

_LEAST_IMAGES = 3
_MOST_EXHAUSTIVE = 100  # images. Beyond that, each is matched only with those that follow it.
_SEARCHED_SIDE, _FEATURES = 1600, 4096
_VIDEO_FRAMES = 100
_SHARPNESS_SIDE = 640


def prepare(source: Path, out: Path, frames: int | None, side: int, fisheye: bool) -> str:
    """Write `out/images` and `out/sparse/0`, whole or not at all, and return a sentence about the result."""
    if not source.exists():
        raise InputError(f"{source}: no such folder or video")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: this exists already, and is left alone. Choose another --out")
    try:
        import pycolmap
    except ImportError as error:
        raise InputError(f"finding cameras needs pycolmap ({error}). Run `pip install pycolmap`") from None

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".partial-{out.name}-") as scratch:
        scene = Path(scratch, "scene")
        (images := scene / "images").mkdir(parents=True)
        if source.is_dir():
            _copy_photos(source, images, frames, side)
        else:
            for index, image in enumerate(sharpest_frames(source, frames or _VIDEO_FRAMES)):
                _write(images / f"{index:05d}.jpg", image, side)
        if (count := len(list_images(images))) < _LEAST_IMAGES:
            needs = f"finding cameras needs at least {_LEAST_IMAGES}"
            raise InputError(f"{source}: it has {count} images, and {needs}")
        model = _reconstruct(pycolmap, images, Path(scratch), count, fisheye)
        if model is None or model.num_reg_images() < _LEAST_IMAGES:
            raise RunError(
                f"{source}: no cameras could be found. The images must overlap widely, show a still and textured "
                "scene, and be taken from different places"
            )
        (scene / "sparse" / "0").mkdir(parents=True)
        model.write(scene / "sparse" / "0")
        if out.exists():
            out.rmdir()
        scene.rename(out)
    placed = model.num_reg_images()
    if placed < 0.8 * count:
        text = "%d images overlap the rest too little to be placed, and will not be trained on."
        log.warning(text, count - placed)
    return f"Placed {placed} of {count} images, to {model.compute_mean_reprojection_error():.2f} pixels."


def _copy_photos(source: Path, images: Path, most: int | None, side: int) -> None:
    photos = list_images(source) or list_images(source / "images")

    def copy(path: Path) -> None:
        file, suffix = ImageFile.at(path), path.suffix.lower()
        # A copy keeps the focal length in its EXIF data, which gives COLMAP a start.
        if file.exif_orientation == 1 and max(file.size) <= side and suffix in (".jpg", ".jpeg", ".png"):
            shutil.copyfile(path, images / path.name)
        else:
            name = path.name if suffix in (".jpg", ".jpeg") else f"{path.name}.jpg"
            _write(images / name, read_rgba(path, file.exif_orientation)[..., :3], side)

    list(parallel_map(copy, subsample(photos, most or len(photos))))


def _write(path: Path, rgb: np.ndarray, side: int) -> None:
    if (scale := side / max(rgb.shape)) < 1:
        size = [math.ceil(length * scale - 1e-9) for length in rgb.shape[1::-1]]
        rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
    cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 97])[1].tofile(path)


def _reconstruct(pycolmap: Any, images: Path, scratch: Path, count: int, fisheye: bool) -> Any:
    """Run COLMAP, and return the reconstruction with the most images, or None."""
    database, threads = scratch / "database.db", thread_count()
    pycolmap.logging.minloglevel = int(pycolmap.logging.Level.FATAL)
    pycolmap.set_random_seed(0)
    log.info("Finding features in %d images.", count)
    alike = len({ImageFile.at(path).size for path in list_images(images)}) == 1
    sift = {"max_num_features": _FEATURES}
    pycolmap.extract_features(
        database,
        images,
        camera_mode=pycolmap.CameraMode.SINGLE if alike else pycolmap.CameraMode.AUTO,
        reader_options={"camera_model": "OPENCV_FISHEYE" if fisheye else "SIMPLE_RADIAL"},
        extraction_options={"max_image_size": _SEARCHED_SIDE, "num_threads": threads, "sift": sift},
    )
    is_small = count <= _MOST_EXHAUSTIVE
    pairs = "every pair" if is_small else "neighbours in the order of their names"
    log.info("Matching %s. This is the slow part.", pairs)
    match = pycolmap.match_exhaustive if is_small else pycolmap.match_sequential
    match(database, matching_options={"num_threads": threads})
    log.info("Placing the cameras.")
    options = {"num_threads": threads, "random_seed": 0, "min_model_size": _LEAST_IMAGES}
    models = pycolmap.incremental_mapping(database, images, scratch / "models", options)
    return max(models.values(), key=lambda model: model.num_reg_images(), default=None)


def sharpest_frames(path: Path, count: int) -> Iterator[np.ndarray]:
    """Yield the sharpest frame of each of `count` equal parts of a video, upright, as [height, width, 3] uint8."""
    require("reading a video", "imageio_ffmpeg")
    import imageio_ffmpeg

    name = str(path.resolve())  # so that ffmpeg cannot take it for an option or an address
    try:
        total = imageio_ffmpeg.count_frames_and_secs(name)[0]
        with contextlib.closing(imageio_ffmpeg.read_frames(name)) as stream:
            width, height = next(stream)["size"]
            frames = (np.frombuffer(data, np.uint8).reshape(height, width, 3) for data in stream)
            numbered = enumerate(tqdm(frames, "Reading the video", total, leave=False, delay=1, disable=None))
            for _, stretch in itertools.groupby(numbered, lambda pair: pair[0] * count // max(total, 1)):
                yield max((frame for _, frame in stretch), key=_sharpness)
    except (OSError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise InputError(f"{path}: cannot be read as a video ({reason})") from None


def _sharpness(frame: np.ndarray) -> float:
    scale = min(1.0, _SHARPNESS_SIDE / max(frame.shape))
    grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
    grey = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return float(cv2.Laplacian(grey, cv2.CV_32F).var())
