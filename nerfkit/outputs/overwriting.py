"""The guard on every file that a command is asked to write: it may replace an earlier output, and nothing else.

Each output carries nerfkit's name in its metadata. Earlier outputs go only once all the new ones exist.
"""

import contextlib
import itertools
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

_HEAD, _TAIL, _SCENE_LEVELS = 4 << 20, 16, 4  # bytes that are read, and folders above an image
# The pattern of each kind of file that we write.
_SIGNS = {
    ".png": rb"\x89PNG.{33}tEXtSoftware\0nerfkit",
    ".npy": rb"\x93NUMPY.{4}\{'descr': '<f4', 'fortran_order': False, 'shape': \(\d+, \d+\)",
    ".mp4": rb".{4}ftyp.*?\xa9cmt.{16}nerfkit",
    ".gif": rb"GIF89a.*\x21\xfe\x07nerfkit\0;\Z",
    ".html": rb'<!doctype html>.{,600}content="nerfkit">',
    ".json": rb'\{\s*"version": \d+,\s*"run": .*"per_view"',
    ".glb": rb'glTF.*?"generator":"nerfkit"',
    ".ply": rb"ply\n[^\n]*\ncomment nerfkit\n",
    ".obj": rb"# nerfkit\n",
    ".tar": rb"PK.{,400}written_by.{,16}nerfkit",
    ".safetensors": rb'.{8}\{"__metadata__":\{.*?"compact":"true"',
}


def require_replaceable(paths: Sequence[Path], kind: str | None = None) -> None:
    """Raise InputError unless each path is free or holds an earlier output. `kind` is a suffix, if theirs is not."""
    for folder, together in itertools.groupby(
        sorted(paths, key=lambda path: path.parent), lambda path: path.parent
    ):
        files = list(together)
        _refuse_a_scenes_images(folder, files)
        for path in files:
            if path.is_dir():
                raise InputError(f"{path}: this is a folder, and a file is to be written")
            if RunFolder.is_record(path):
                raise InputError(f"{path}: this place is for the run's own records. Choose another name")
            if not (_is_free(path) or _is_ours(path, kind)):
                advice = "Choose another name, or delete it first"
                raise InputError(
                    f"{path}: this is not an earlier output of its kind, so it is left alone. {advice}"
                )
        require_writable(files[0])


@contextlib.contextmanager
def replacing_outputs(folder: Path, earlier: Iterable[Path]) -> Iterator[Path]:
    """Yield the folder to write new outputs in. If the block succeeds, they take the place of the `earlier` ones.

    That is `folder` itself if there is nothing to lose, and otherwise one inside it, which a failure leaves there.
    """
    earlier = list(earlier)
    if not any(map(_is_ours, earlier)):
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
    # Ctrl-C waits for these few moments, or the folder would be left with a part of each result.
    with StopRequest() as stop, writing(folder):
        stale = {path for path in earlier if _is_ours(path)}
        for file in [path for path in source.rglob("*") if path.is_file()]:
            target = folder / file.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, target)
            stale.discard(target)
        for path in stale:
            path.unlink(missing_ok=True)
        shutil.rmtree(source)
    stop.check()


def _is_free(path: Path) -> bool:
    return not path.exists() or (path.is_file() and not path.stat().st_size)  # as `mktemp` leaves it


def _is_ours(path: Path, kind: str | None = None) -> bool:
    kind = kind or path.suffix.lower()
    if not path.is_file() or kind not in _SIGNS:
        return False
    with path.open("rb") as file:
        ends = file.read(_HEAD)
        file.seek(max(file.tell(), path.stat().st_size - _TAIL))
        ends += file.read()
    if not re.match(_SIGNS[kind], ends, re.DOTALL):
        return False
    if kind != ".npy":
        return True
    # The format has no metadata, so a depth map goes by its picture or its video.
    owners = path.with_suffix(".png"), *(Path(f"{path.parent}{suffix}") for suffix in (".mp4", ".gif"))
    return any(map(_is_ours, owners))


def _refuse_a_scenes_images(folder: Path, paths: Sequence[Path]) -> None:
    """Keep pictures out of any scene's image folders. A new one there would be taken for a photo, or hide one."""
    pictures = [path.resolve() for path in paths if path.suffix.lower() == ".png"]
    is_sized = re.fullmatch(r"images(_\d+)?", (real := folder.resolve()).name)
    if not (pictures and (folder.is_dir() or is_sized)):
        return
    roots = (root for each in (folder.absolute(), real) for root in (each, *each.parents[:_SCENE_LEVELS]))
    for root in dict.fromkeys(roots):
        with contextlib.suppress(OSError):
            if not (formats := formats_in(root)):
                continue
            sources = _sources(root, formats[0])
            holds_photos = real in {source.parent for source in sources} and real != root.resolve()
            if holds_photos or (is_sized and real.parent == root.resolve()) or sources.intersection(pictures):
                raise InputError(f"{folder}: this is for the scene's own images. Choose another place")


def _sources(root: Path, dataset_type: str) -> set[Path]:
    try:
        scene = read_scene(DataSettings(str(root), dataset_type))
    except InputError:
        return set()
    return {frame.source.resolve() for frames in scene.splits.values() for frame in frames if frame.source}
