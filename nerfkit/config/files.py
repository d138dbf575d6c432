"""Where config files and scenes are."""

import os
from pathlib import Path

from nerfkit.config.options import ConfigError

BUILTIN_PREFIX = "builtin:"
EASYSHIP_FOLDER = Path("data/nerf_synthetic/Easyship")
# A wheel carries the checkout's `configs/` inside this package.
_SHIPPED = (Path(__file__).parent / "shipped_files", Path(__file__).parents[2] / "configs")


def shipped_configs() -> dict[str, Path]:
    """Return the configs that come with nerfkit, by name."""
    folder = next(folder for folder in _SHIPPED if folder.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.txt"))}


def find_config(name: str) -> Path:
    """Return the file at `name`, a run folder's settings, or a shipped config such as `easyship`."""
    path = run_in(Path(name).expanduser())
    if path.exists() and not path.is_dir():
        return path
    if (path / "args.txt").is_file() and str(path).lower() not in shipped_configs():
        return path / "args.txt"
    shipped, stem = shipped_configs(), path.stem.lower()
    if path.parent in (Path(), Path("configs")) and path.suffix in ("", ".txt") and stem in shipped:
        return shipped[stem]
    raise ConfigError(f"{name}: no such config file. The shipped configs are: {', '.join(shipped)}")


def run_in(path: str | Path) -> Path:
    """Return the run in a folder that `nerfkit reconstruct` wrote, and any other path as it is."""
    return Path(path, "run") if Path(path, "reconstruct.json").is_file() else Path(path)


def absolute(path: str) -> str:
    # Not `Path.resolve`: a scene reached through a link keeps the link's name.
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
