"""Numba compilation, cached on disk."""

import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from nerfkit.host.files import cache_dir

log = logging.getLogger(__name__)

# Reordering lets sums vectorise. The other fast-math flags stay off, so a NaN stays visible.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` on first use, to run without the GIL.

    Numba notices edits only to the function's own file, and not to what it calls, so the cache
    folder is named after all the source beside it and in the packages above it.
    """
    usual = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(cache_dir() / f"numba-{_digest(Path(function.__code__.co_filename).parent)}")
    try:
        return numba.njit(cache=True, no_cfunc_wrapper=True, **_OPTIONS, **options)(function)
    finally:
        numba.config.CACHE_DIR = usual


def stage(function: Callable[..., Any]) -> Any:
    """Compile a kernel that allocates nothing, without the reference counting that threads would contend for."""
    return kernel(function, _nrt=False)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


@functools.cache
def _digest(package: Path) -> str:
    root = Path(__file__).parents[1]
    folders = [package, *(folder for folder in package.parents if root in folder.parents)]
    shared = [Path(__file__), root / "cameras" / "lens.py", root / "cameras" / "camera.py"]
    paths = [*shared, *(path for folder in folders for path in sorted(folder.glob("*.py")))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


class _Announcer(event.Listener):
    """Explains the pause, once, when one of our functions is not in the cache."""

    said = False

    def on_start(self, started: Any) -> None:
        if not self.said and started.data["dispatcher"].py_func.__module__.startswith("nerfkit."):
            self.said = True
            log.info("Compiling for this CPU. Later starts reuse the result.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
