"""The guard on every file that a command is asked to write: it may replace an earlier output, and nothing else.

Each output carries nerfkit's name in its metadata. Those of the first release do not, and a file that only looks like
one of them is moved out of the way, since it may be the user's after all.
"""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from nerfkit.config.settings import DataSettings
from nerfkit.data.formats import formats_in, read_scene
from nerfkit.errors import InputError
from nerfkit.files import require_writable, writing
from nerfkit.runs.folder import RunFolder

log = logging.getLogger(__name__)

_HEAD, _TAIL, _SCENE_LEVELS = 4 << 20, 16, 4  # bytes that are read, and folders above an image
_NEVER = rb"(?!)"
# For each kind of file: the pattern of one that we wrote, and of one that the first release may have.
_SIGNS = {
    ".png": (rb"\x89PNG.{33}tEXtSoftware\0nerfkit", rb"\x89PNG.{33}IDAT\x78\x5e"),
    ".npy": (_NEVER, rb"\x93NUMPY.{4}\{'descr': '<f4', 'fortran_order': False, 'shape': \(\d+, \d+\)"),
    ".mp4": (rb".{4}ftyp.*?\xa9cmt.{16}nerfkit", rb".{4}ftyp.*? rc_lookahead=10 rc=crf mbtree=1 crf=16\.0 "),
    ".gif": (rb"GIF89a.*\x21\xfe\x07nerfkit\0;\Z", rb"GIF89a.{4}\xf7.{770}\x21\xff\x0bNETSCAPE"),
    ".html": (rb'<!doctype html>.{,600}(content="nerfkit">|<title>[^<]* - nerfkit report</title>)', _NEVER),
    ".json": (rb'\{\s*"version": \d+,\s*"run": .*"per_view"', _NEVER),
    ".glb": (rb'glTF.*?"generator":"nerfkit"', rb'glTF.*?"generator":"[^"]*/trimesh"'),
    ".ply": (rb"ply\n[^\n]*\ncomment nerfkit\n", rb"ply\n[^\n]*\ncomment [^\n]*/trimesh\n"),
    ".obj": (rb"# nerfkit\n", rb"# [^\n]*/trimesh\n"),
    ".tar": (rb"PK.{,400}written_by.{,16}nerfkit", rb"PK.{28}archive/data\.pkl.{,400}global_step"),
    ".safetensors": (rb'.{8}\{"__metadata__":\{.*?"compact":"true"', _NEVER),
}

Author = Literal["nobody", "nerfkit", "perhaps nerfkit", "user"]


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
            if _author(path, kind) == "user":
                advice = "Choose another name, or delete it first"
                raise InputError(
                    f"{path}: this is not an earlier output of its kind, so it is left alone. {advice}"
                )
        require_writable(files[0])


def make_room(paths: Sequence[Path], stale: Iterable[Path] = (), kind: str | None = None) -> None:
    """Get ready to write `paths`, and remove the earlier outputs that are `stale`. The user's own files stay."""
    require_replaceable(paths, kind)
    stale = set(stale)
    authors = {path: _author(path, kind) for path in sorted({*paths, *stale})}
    doubtful = [path for path, author in authors.items() if author == "perhaps nerfkit"]
    for folder in dict.fromkeys(path.parent for path in doubtful):
        names = [path.name for path in doubtful if path.parent == folder]
        places = (folder / f"replaced_{n}" for n in itertools.count(1))
        aside = next(place for place in places if not any((place / name).exists() for name in names))
        with writing(aside):
            aside.mkdir(exist_ok=True)
            for name in names:
                (folder / name).rename(aside / name)
        some = names[0] + f" (with {len(names) - 1} more)" * (len(names) > 1)
        log.warning("%s may be yours or an earlier release's, so it is now in %s.", some, aside)
    for path in stale:
        if authors[path] == "nerfkit":
            path.unlink(missing_ok=True)


def _author(path: Path, kind: str | None = None) -> Author:
    if not path.exists() or (path.is_file() and not path.stat().st_size):  # as `mktemp` leaves it
        return "nobody"
    if not path.is_file():
        return "user"
    kind = kind or path.suffix.lower()
    with path.open("rb") as file:
        ends = file.read(_HEAD)
        file.seek(max(file.tell(), path.stat().st_size - _TAIL))
        ends += file.read()
    is_marked, is_alike = (re.match(sign, ends, re.DOTALL) for sign in _SIGNS.get(kind, (_NEVER, _NEVER)))
    if kind == ".npy" and is_alike:
        # The format has no metadata, so a depth map goes by its picture or its video.
        owners = path.with_suffix(".png"), *(Path(f"{path.parent}{suffix}") for suffix in (".mp4", ".gif"))
        if owner := next(filter(Path.is_file, owners), None):
            return _author(owner)
    return "nerfkit" if is_marked else "perhaps nerfkit" if is_alike else "user"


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
