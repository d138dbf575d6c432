"""Numba's cache of compiled kernels, made so that a full disk or a damaged file costs only the time to compile."""

import functools
import logging
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, NullCache
from numba.core.serialize import dumps

from nerfkit.files import cache_dir, probe

log = logging.getLogger(__name__)


def kernel_cache(function: Callable[..., Any], folder: Path) -> Any:
    """Return the cache for a function's dispatcher, whose files are kept in `folder`."""
    usual = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        _probe(folder)  # or Numba would fall back to a folder that is not named after the source
        cache = FunctionCache(function)
    except (OSError, RuntimeError) as error:
        _cannot_save(getattr(error, "strerror", "no folder can be made"))
        return NullCache()
    finally:
        numba.config.CACHE_DIR = usual
    cache._cache_file = _CheckedFiles(cache._cache_file)
    cache._impl.locator.ensure_cache_path = lambda: None
    return cache


class _CheckedFiles:
    """Stores each kernel compressed, for zlib's checksum: damaged machine code would crash the process."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def load(self, key: Any) -> Any:
        try:
            stored_key, packed = self._files.load(key) or (None, b"")
            return pickle.loads(zlib.decompress(packed)) if stored_key == key else None
        except Exception:  # a damaged pickle can raise anything
            _warn_once(f"The cache in {cache_dir()} has a damaged kernel, which is compiled again.")
            return None

    def save(self, key: Any, data: Any) -> None:
        entry = key, zlib.compress(dumps(data), 1)
        try:
            try:
                self._files.save(key, entry)
            except OSError:
                raise
            except Exception:  # the index of this function's signatures is damaged
                self._files.flush()
                self._files.save(key, entry)
        except OSError as error:
            _cannot_save(error.strerror)


_probe = functools.cache(probe)
_warn_once = functools.cache(lambda text: log.warning("%s", text))


def _cannot_save(cause: object) -> None:
    _warn_once(f"The cache in {cache_dir()} cannot be written ({cause}), so the next start compiles again.")
