"""Overwrite protection: a command may replace an earlier nerfkit output, and no other file.

Outputs are recognised by nerfkit's name in their metadata. Earlier ones are removed only once all the new ones exist.
"""

import contextlib
import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nerfkit.config.settings import DataSettings
from nerfkit.data.formats import formats_in, read_scene
from nerfkit.errors import InputError
from nerfkit.files import free_name, require_writable, writing
from nerfkit.host.signals import StopRequest
from nerfkit.runs.folder import RunFolder

log = logging.getLogger(__name__)

_HEAD, _TAIL = 4 << 20, 16  # bytes that are read from a file's two ends
_SCENE_LEVELS = 4  # how many folders above a photo its scene may be
_SIGNATURES = {
    ".png": rb"\x89PNG.{33}tEXtSoftware\0nerfkit",
    ".npy": rb"\x93NUMPY.{4}\{'descr': '<f4', 'fortran_order': False, 'shape': \(\d+, \d+\)",
    ".mp4": rb".{4}ftyp.*?\xa9cmt.{16}nerfkit",
    ".gif": rb"GIF89a.*\x21\xfe\x07nerfkit\0;\Z",
    ".html": rb'<!doctype html>.{,600}content="nerfkit">',
    ".json": rb'\{\s*"version": \d+,\s*"run": .*"per_view"',
    ".glb": rb'glTF.*?"generator":"nerfkit"',
    ".ply": rb"ply\n[^\n]*\ncomment nerfkit\n",
    ".spz": rb"\x1f\x8b\x08\x08.{6}nerfkit\0",
    ".obj": rb"# nerfkit\n",
    ".tar": rb"PK.{,400}written_by.{,16}nerfkit",
    ".safetensors": rb'.{8}\{"__metadata__":\{.*?"compact":"true"',
}


def require_replaceable(paths: Sequence[Path], kind: str | None = None) -> None:
    """Raise InputError unless each path is free or holds an earlier output. `kind` overrides their suffix."""
    for folder in sorted({path.parent for path in paths}):
        files = [path for path in paths if path.parent == folder]
        _refuse_photo_folder(folder, files)
        for path in files:
            if path.is_dir():
                raise InputError(f"{path}: this is a folder, and a file is to be written")
            if RunFolder.is_record(path):
                raise InputError(f"{path}: this place is for the run's own records. Choose another name")
            is_free = not path.exists() or (path.is_file() and not path.stat().st_size)  # as from `mktemp`
            if not (is_free or _is_output(path, kind)):
                cause = "this is not an earlier output of its kind, so it is left alone"
                raise InputError(f"{path}: {cause}. Choose another name, or delete it first")
        require_writable(files[0])


@contextlib.contextmanager
def replacing_outputs(folder: Path, earlier: Iterable[Path]) -> Iterator[Path]:
    """Yield the folder to write new outputs in. If the block succeeds, they replace the `earlier` ones.

    With nothing to lose that is `folder` itself. Otherwise it is a subfolder, which stays after a failure.
    """
    earlier = list(earlier)
    if not any(map(_is_output, earlier)):
        yield folder
        return
    unfinished = free_name(folder / "unfinished")
    try:
        yield unfinished
    except BaseException:
        log.info("The earlier results in %s are untouched.", folder)
        raise
    move_outputs(unfinished, folder, earlier)


def move_outputs(source: Path, folder: Path, earlier: Iterable[Path]) -> None:
    """Move all that `source` holds into `folder`, and remove the earlier outputs that this leaves stale."""
    # Defer Ctrl-C, or the folder could be left with a mix of old and new files.
    with StopRequest() as stop, writing(folder):
        stale = {path for path in earlier if _is_output(path)}
        for file in [path for path in source.rglob("*") if path.is_file()]:
            target = folder / file.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, target)
            stale.discard(target)
        for path in stale:
            path.unlink(missing_ok=True)
        shutil.rmtree(source)
    stop.check()


def _is_output(path: Path, kind: str | None = None) -> bool:
    kind = kind or path.suffix.lower()
    if not path.is_file() or kind not in _SIGNATURES:
        return False
    with path.open("rb") as file:
        ends = file.read(_HEAD)
        file.seek(max(file.tell(), path.stat().st_size - _TAIL))
        ends += file.read()
    if not re.match(_SIGNATURES[kind], ends, re.DOTALL):
        return False
    if kind != ".npy":
        return True
    # .npy has no metadata, so a depth map is recognised by its PNG or its video.
    owners = path.with_suffix(".png"), *(Path(f"{path.parent}{suffix}") for suffix in (".mp4", ".gif"))
    return any(map(_is_output, owners))


def _refuse_photo_folder(folder: Path, paths: Sequence[Path]) -> None:
    """Keep images out of a scene's photo folders, where they would be taken for photos, or hide them."""
    images = [path.resolve() for path in paths if path.suffix.lower() == ".png"]
    is_sized = re.fullmatch(r"images(_\d+)?", (real := folder.resolve()).name)
    if not (images and (folder.is_dir() or is_sized)):
        return
    roots = (root for each in (folder.absolute(), real) for root in (each, *each.parents[:_SCENE_LEVELS]))
    for root in dict.fromkeys(roots):
        with contextlib.suppress(OSError):
            if not (formats := formats_in(root)):
                continue
            sources = _sources(root, formats[0])
            holds_photos = real in {source.parent for source in sources} and real != root.resolve()
            if holds_photos or (is_sized and real.parent == root.resolve()) or sources.intersection(images):
                raise InputError(f"{folder}: this is for the scene's own images. Choose another place")


def _sources(root: Path, dataset_type: str) -> set[Path]:
    try:
        scene = read_scene(DataSettings(str(root), dataset_type))
    except InputError:
        return set()
    return {frame.source.resolve() for frames in scene.splits.values() for frame in frames if frame.source}
