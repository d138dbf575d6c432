"""Write files whole or not at all, and find nerfkit's own folders."""

import contextlib
import errno
import functools
import itertools
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import platformdirs

from nerfkit.errors import InputError

log = logging.getLogger(__name__)

_FILE_MANAGER_FILES = ".DS_Store", "Thumbs.db", "desktop.ini"


class WriteError(OSError):
    """A write has failed. Unlike the system's error for a full disk, it names the file."""

    def __str__(self) -> str:
        return f"{self.filename}: cannot be written ({self.strerror})"


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Report an OSError in the block as a failure to write `path`."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), os.fspath(path)) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write, which takes its place if the block succeeds."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
            _flush_folder(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    """Write a file atomically. Text is stored as UTF-8, with escapes for any file name in it that is not UTF-8."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with replacing(path) as partial:
        partial.write_bytes(data)


def copy_file(source: Path, target: Path) -> None:
    """Copy a whole file, or leave `target` as it was."""
    with replacing(target) as partial:
        shutil.copyfile(source, partial)


def append(path: Path, record: bytes) -> None:
    """Append the whole record, or none of it if the disk is full."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as file:
            end = file.tell()
            if file.write(record) != len(record):
                file.truncate(end)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def require_writable(path: Path) -> None:
    """Raise InputError if `path` cannot be written. Call it before long work whose result would be lost."""
    try:
        with writing(path):
            probe(path.parent)
    except WriteError as error:
        raise InputError(str(error)) from None


def probe(folder: Path) -> None:
    """Make the folder, and raise OSError if no file can be made in it.

    `tempfile` would not do: on Windows it mistakes a PermissionError for a name in use, and tries 2**31 others.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".partial-{uuid.uuid4().hex[:8]}"
    try:
        path.touch()
    finally:
        path.unlink(missing_ok=True)


def is_empty(folder: Path) -> bool:
    """Tell whether a path is a folder that holds nothing but what file managers and interrupted writes leave."""
    return folder.is_dir() and all(
        entry.name in _FILE_MANAGER_FILES or entry.name.startswith(".partial-") for entry in folder.iterdir()
    )


def free_name(path: Path) -> Path:
    """Return `path` if nothing is there, and otherwise the first of NAME_2, NAME_3 and so on that is free."""
    numbered = (path.with_name(f"{path.name}_{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


def public_name(path: str | os.PathLike[str]) -> str:
    """Return a path as it may appear in a file that is passed on: an absolute one loses its folders.

    The folders could give away the user's name. The path may come from another operating system.
    """
    parsed = PureWindowsPath(path)  # which takes both kinds of slash
    if parsed.anchor or parsed.parts[:1] == ("..",):
        return parsed.name
    return os.fspath(path)


def _flush_folder(folder: Path) -> None:
    """Make a rename durable. Otherwise a power cut could undo it after an older file had been deleted."""
    with contextlib.suppress(OSError):  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def state_dir() -> Path:
    """Return the folder for this machine's benchmarks: `$NERFKIT_STATE`, or else the user's folder for state."""
    if named := os.environ.get("NERFKIT_STATE"):
        return Path(named).expanduser()
    # The first release used this one on every system, and what it saved must still be found.
    base = os.environ.get("XDG_STATE_HOME") or os.environ.get("APPDATA") or "~/.local/state"
    released = Path(base, "nerfkit").expanduser()
    return released if released.is_dir() else platformdirs.user_state_path("nerfkit", False, roaming=True)


@functools.cache
def cache_dir() -> Path:
    """Return a writable folder: `$NERFKIT_CACHE`, else the user's cache folder, else a temporary one."""
    folder = Path(os.environ.get("NERFKIT_CACHE") or platformdirs.user_cache_dir("nerfkit", False))
    try:
        probe(folder := folder.expanduser())
    except (OSError, RuntimeError) as error:
        message = "Cannot use %s as a cache (%s), so every start compiles. Set NERFKIT_CACHE."
        log.warning(message, folder, getattr(error, "strerror", error))
        return Path(_temporary_cache().name)
    return folder


@functools.cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    # Cached so that it lives, and is removed, with the process.
    return tempfile.TemporaryDirectory(prefix="nerfkit-")
