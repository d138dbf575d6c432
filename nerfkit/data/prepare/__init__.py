"""Making a scene from plain photos or a video, with COLMAP's structure from motion."""

import hashlib
import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nerfkit.config.settings import DataSettings
from nerfkit.data.calibration.folds import find_folds
from nerfkit.data.damage import require_undamaged
from nerfkit.data.images import list_images, natural_key
from nerfkit.data.load import examine_scene
from nerfkit.data.prepare.colmap_process import run_colmap
from nerfkit.data.prepare.photos import copy_photos, lenses_of, write_jpeg
from nerfkit.data.prepare.video import sharpest_frames
from nerfkit.data.scene import subsample
from nerfkit.errors import InputError, RunError
from nerfkit.files import require_writable, write_file
from nerfkit.host.extras import require
from nerfkit.host.threads import parallel_map, thread_count

log = logging.getLogger(__name__)

_MIN_IMAGES = 3
_VIDEO_FRAMES = 100


class PrepareOptions(NamedTuple):
    frames: int | None = None  # the max to use. By default all the photos, or 100 frames of a video.
    max_side: int = 3200
    fisheye: bool = False


class Prepared(NamedTuple):
    images: int
    placed: int
    error: float  # the mean reprojection error, in pixels

    def __str__(self) -> str:
        return f"Placed {self.placed} of {self.images} images, to {self.error:.2f} pixels."


def prepare(source: Path | Sequence[Path], out: Path, options: PrepareOptions) -> Prepared:
    """Write `out/images` and `out/sparse/0`, whole or not at all, from a video, a folder of photos or a list of them.

    After an interruption, a crash or a full disk, a call with the same input resumes from a hidden folder beside `out`.
    """
    if isinstance(source, Path) and not source.exists():
        raise InputError(f"{source}: no such folder or video")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: this exists already, and is left alone. Choose another --out")
    require("finding cameras", "pycolmap")
    require_writable(out)
    name, files = (source, files_of(source)) if isinstance(source, Path) else (source[0].parent, source)
    work = out.resolve().with_name(f".partial-{out.resolve().name}")
    _write_request(name, files, work, options)
    result = _find_cameras(name, work)
    if out.exists():
        out.rmdir()
    (work / "scene").rename(out)
    shutil.rmtree(work)
    scene = examine_scene(DataSettings(str(out), llffhold=0, calibrate="off")).scene
    if folds := find_folds(scene.splits["train"]):
        log.warning("%s Film more of the surroundings, which tell the sides apart.", folds.evidence)
    if result.placed < 0.8 * result.images:
        text = "%d images overlap the rest too little to be placed, and will not be trained on."
        log.warning(text, result.images - result.placed)
    return result


def files_of(source: Path) -> list[Path]:
    """Return the video that `source` names, or the photos in the folder that it names."""
    return list_images(source) or list_images(source / "images") if source.is_dir() else [source]


def digest_of(files: Sequence[Path]) -> str:
    """Return a digest of the files' contents, in this order. Their names, folders and times do not affect it."""

    def file_digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return f"sha256:{hashlib.sha256(b''.join(parallel_map(file_digest, files))).hexdigest()}"


def write_images(files: Sequence[Path], is_video: bool, folder: Path, options: PrepareOptions) -> list[Path]:
    """Put a video's frames or copies of the photos in `folder`, and return them in the order of their capture."""
    if not is_video:
        ordered = sorted(files, key=lambda file: natural_key(str(file)))
        return copy_photos(subsample(ordered, options.frames or len(files)), folder, options.max_side)
    written = []
    for index, frame in enumerate(sharpest_frames(files[0], options.frames or _VIDEO_FRAMES)):
        written.append(folder / f"{index:05d}.jpg")
        write_jpeg(written[-1], frame, options.max_side)
    return written


def _write_request(source: Path, files: Sequence[Path], work: Path, options: PrepareOptions) -> None:
    """Put the images and a request for `nerfkit.data.sfm` in `work`, unless they are there for the same input."""
    is_video = source.is_file()
    # The copies take the photos' names, so those count too.
    names = [] if is_video else [file.name for file in files]
    given = json.dumps([digest_of(files), names, *options]).encode()
    stamp = work / "input.json"
    request = work / "request.json"
    if stamp.exists() and stamp.read_bytes() == given:
        log.info("Going on from where the cameras were left.")
    else:
        if not is_video:
            require_undamaged(files)
        if work.exists():
            log.info("The unfinished work in %s was for other input, so it starts again.", work)
            shutil.rmtree(work)
        write_file(stamp, given)
    if request.exists():
        return
    try:
        written = write_images(files, is_video, work / "scene" / "images", options)
        if len(written) < _MIN_IMAGES:
            needs = f"finding cameras needs at least {_MIN_IMAGES}"
            raise InputError(f"{source}: it has {len(written)} images, and {needs}")
    except InputError:  # resuming would only fail again
        shutil.rmtree(work)
        raise
    job = {
        "names": [path.name for path in written],
        "lenses": lenses_of(written),
        "is_video": is_video,
        "is_fisheye": options.fisheye,
        "threads": thread_count(),
    }
    write_file(request, json.dumps(job))


def _find_cameras(source: Path, work: Path) -> Prepared:
    for leftover in (work / "scene" / "images").glob(".partial-*"):  # of a copy that was killed
        leftover.unlink()
    run_colmap(source, work)
    if not (path := work / "result.json").exists():
        shutil.rmtree(work)
        raise RunError(
            f"{source}: no cameras could be found. The images must overlap widely, show a still and textured "
            "scene, and be taken from different places"
        )
    return Prepared(len(list_images(work / "scene" / "images")), **json.loads(path.read_bytes()))
