"""Making a scene from plain photos or a video, with COLMAP's structure from motion."""

import contextlib
import json
import logging
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, NamedTuple

from nerfkit.config.settings import DataSettings
from nerfkit.data.calibration.folds import find_folds
from nerfkit.data.images import list_images, natural_key
from nerfkit.data.load import examine_scene
from nerfkit.data.prepare.photos import copy_photos, lenses_of, write_jpeg
from nerfkit.data.prepare.video import sharpest_frames
from nerfkit.data.scene import subsample
from nerfkit.errors import InputError, RunError
from nerfkit.files import require_writable, write_file
from nerfkit.host.extras import require
from nerfkit.host.progress import progress_bar
from nerfkit.host.threads import thread_count

log = logging.getLogger(__name__)

_LEAST_IMAGES, _VIDEO_FRAMES = 3, 100


class PrepareOptions(NamedTuple):
    frames: int | None = None  # at most; by default all the photos, or 100 frames of a video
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

    After an interruption the work so far stays in a hidden folder beside `out`, for the same call to go on with.
    """
    if isinstance(source, Path) and not source.exists():
        raise InputError(f"{source}: no such folder or video")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: this exists already, and is left alone. Choose another --out")
    require("finding cameras", "pycolmap")
    require_writable(out)
    name, files = (source, files_of(source)) if isinstance(source, Path) else (source[0].parent, source)
    work = out.resolve().with_name(f".partial-{out.resolve().name}")
    try:
        _gather(name, files, work, options)
        result = _find_cameras(name, work)
        if out.exists():
            out.rmdir()
        (work / "scene").rename(out)
    except Exception:
        shutil.rmtree(work, ignore_errors=True)
        raise
    shutil.rmtree(work)
    if folds := find_folds(
        examine_scene(DataSettings(str(out), llffhold=0, calibrate="off")).scene.splits["train"]
    ):
        log.warning("%s Film more of the surroundings, which tell the sides apart.", folds.evidence)
    if result.placed < 0.8 * result.images:
        text = "%d images overlap the rest too little to be placed, and will not be trained on."
        log.warning(text, result.images - result.placed)
    return result


def files_of(source: Path) -> list[Path]:
    """Return the video that `source` names, or the photos in the folder that it names."""
    return list_images(source) or list_images(source / "images") if source.is_dir() else [source]


def _gather(source: Path, files: Sequence[Path], work: Path, options: PrepareOptions) -> None:
    """Put the images and a request for `nerfkit.data.sfm` in `work`, unless it has those of the same input."""
    stamps = [[str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns] for file in files]
    path, given = work / "request.json", [stamps, *options]
    if path.exists() and json.loads(path.read_bytes()).get("input") == given:
        log.info("Going on from where the cameras were left.")
        return
    shutil.rmtree(work, ignore_errors=True)
    (images := work / "scene" / "images").mkdir(parents=True)
    if is_video := source.is_file():
        for index, frame in enumerate(sharpest_frames(source, options.frames or _VIDEO_FRAMES)):
            write_jpeg(images / f"{index:05d}.jpg", frame, options.max_side)
        written = list_images(images)
    else:
        ordered = sorted(files, key=lambda file: natural_key(str(file)))
        written = copy_photos(subsample(ordered, options.frames or len(files)), images, options.max_side)
    if len(written) < _LEAST_IMAGES:
        needs = f"finding cameras needs at least {_LEAST_IMAGES}"
        raise InputError(f"{source}: it has {len(written)} images, and {needs}")
    request = {
        "input": given,
        "names": [path.name for path in written],
        "lenses": lenses_of(written),
        "is_video": is_video,
        "is_fisheye": options.fisheye,
        "threads": thread_count(),
    }
    write_file(path, json.dumps(request))


def _find_cameras(source: Path, work: Path) -> Prepared:
    command = [sys.executable, "-P", "-m", "nerfkit.data.sfm", "."]  # COLMAP takes only paths in UTF-8
    with (
        tempfile.TemporaryFile("w+", errors="replace") as messages,
        Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=messages, cwd=work) as process,
    ):
        try:
            _show_progress(process.stdout)
        except BaseException:
            process.kill()
            raise
        if process.wait():
            messages.seek(0)
            said = messages.read().strip().rpartition("\n")[2] or f"it ended with status {process.returncode}"
            raise RunError(f"{source}: COLMAP failed ({said})")
    if not (path := work / "result.json").exists():
        raise RunError(
            f"{source}: no cameras could be found. The images must overlap widely, show a still and textured "
            "scene, and be taken from different places"
        )
    return Prepared(len(list_images(work / "scene" / "images")), **json.loads(path.read_bytes()))


def _show_progress(lines: Any) -> None:
    current = None
    with contextlib.ExitStack() as stack:
        for stage, done, total in map(json.loads, lines):
            if stage != current:
                stack.close()
                log.info("%s.", stage)
                current, bar = stage, stack.enter_context(progress_bar(None, stage, total))
            bar.update(done - bar.n)
