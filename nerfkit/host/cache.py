"""Where results that can be made again are kept."""

import functools
import logging
import os
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)


@functools.cache
def cache_dir() -> Path:
    """A writable folder: `$NERFKIT_CACHE`, else the user's cache folder, else a temporary one."""
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    folder = Path(os.environ.get("NERFKIT_CACHE") or Path(base, "nerfkit"))
    try:
        folder = folder.expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:
        log.warning(
            "Cannot use %s as a cache (%s), so every start compiles. Set NERFKIT_CACHE.", folder, error
        )
        return Path(_scratch().name)
    return folder


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    # Cached so that it lives, and is removed, with the process.
    return tempfile.TemporaryDirectory(prefix="nerfkit-")
