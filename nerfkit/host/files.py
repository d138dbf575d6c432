"""Write files atomically, and find the cache folder."""

import contextlib
import errno
import functools
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nerfkit.errors import InputError

log = logging.getLogger(__name__)

_LITTER = ".DS_Store", "Thumbs.db", "desktop.ini"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write, which takes its place if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        _flush_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Raise InputError if `path` cannot be written. Call it before long work whose result would be lost."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror})") from None


def is_empty(folder: Path) -> bool:
    """Tell whether a path is a folder that holds nothing but what file managers and interrupted writes leave."""
    return folder.is_dir() and all(
        entry.name in _LITTER or entry.name.startswith(".partial-") for entry in folder.iterdir()
    )


def append_line(path: Path, text: str) -> None:
    """Append the whole line, or none of it if the disk is full."""
    line = f"{text}\n".encode()
    with path.open("ab", buffering=0) as file:
        end = file.tell()
        if file.write(line) != len(line):
            file.truncate(end)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _flush_folder(folder: Path) -> None:
    """Make a rename durable. Otherwise a power cut could undo it after an older file had been deleted."""
    with contextlib.suppress(OSError):  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@functools.cache
def cache_dir() -> Path:
    """Return a writable folder: `$NERFKIT_CACHE`, else the user's cache folder, else a temporary one."""
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    folder = Path(os.environ.get("NERFKIT_CACHE") or Path(base, "nerfkit"))
    try:
        folder = folder.expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:
        message = "Cannot use %s as a cache (%s), so every start compiles. Set NERFKIT_CACHE."
        log.warning(message, folder, error)
        return Path(_scratch().name)
    return folder


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    # Cached so that it lives, and is removed, with the process.
    return tempfile.TemporaryDirectory(prefix="nerfkit-")
