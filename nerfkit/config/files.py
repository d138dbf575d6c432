"""Reading and writing `key = value` config files."""

import codecs
import difflib
import io
import os
from pathlib import Path
from typing import Any

import configargparse

from nerfkit.config.options import ConfigError
from nerfkit.config.settings import ALIASES, OPTIONS, Settings

ARGS_VERSION = 1
BUILTIN_PREFIX = "builtin:"
EASYSHIP_FOLDER = Path("data/nerf_synthetic/Easyship")
_MAX_BYTES = 1 << 20

# A wheel carries the checkout's `configs/` inside this package.
_SHIPPED = (Path(__file__).parent / "shipped_files", Path(__file__).parents[2] / "configs")


def shipped_configs() -> dict[str, Path]:
    """Return the configs that come with nerfkit, by name."""
    folder = next(folder for folder in _SHIPPED if folder.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.txt"))}


def find_config(name: str) -> Path:
    """Return the file at `name`, or else the shipped config called `easyship`, `configs/easyship.txt` or so."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped, stem = shipped_configs(), path.stem.lower()
    if path.parent in (Path(), Path("configs")) and path.suffix in ("", ".txt") and stem in shipped:
        return shipped[stem]
    raise ConfigError(f"{name}: no such config file. The shipped configs are: {', '.join(shipped)}")


def absolute(path: str) -> str:
    # Not `Path.resolve`: a scene reached through a link keeps the link's name.
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def decode_text(data: bytes) -> str:
    """Decode text as editors save it: UTF-8 or UTF-16, with or without a byte-order mark."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    return data.decode("utf-8-sig")


def read_config(path: Path) -> dict[str, Any]:
    """Return the values that a file sets. A later line overrides an earlier one."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ConfigError(f"{path}: over 1 MB, which is too large for a config file")
        text = decode_text(data)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path}: not a text file in UTF-8 or UTF-16") from None

    values: dict[str, Any] = {}
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        where = f"{path}, line {number}"
        try:
            pairs = configargparse.DefaultConfigFileParser().parse([line])
        except configargparse.ConfigFileParserException:
            raise ConfigError(f"{where}: expected `key = value`, not {line.strip()!r}") from None
        for spelled, word in pairs.items():
            key = spelled.removeprefix("--")
            if key == "config":  # nerf-pytorch's args.txt names the file that it came from
                continue
            key = ALIASES.get(key, key)
            if key not in OPTIONS:
                raise ConfigError(f"{where}: unknown key {spelled!r}.{suggestion(key)}")
            if not isinstance(word, str):
                raise ConfigError(f"{where}: {key} takes one value, not a list")
            if (value := OPTIONS[key].parse(word, where)) is not None:
                values[key] = value
    return values


def suggestion(key: str, prefix: str = "") -> str:
    """Return a sentence that names the nearest known key, if one is near."""
    known = {name.lower(): name for name in (*OPTIONS, *ALIASES, "config")}
    nearest = difflib.get_close_matches(key.lower().replace("-", "_"), known, n=1, cutoff=0.55)
    return f" Did you mean {prefix}{known[nearest[0]]}?" if nearest else ""


def config_text(settings: Settings) -> str:
    """Return `settings` as the text of a file that `read_config` reads back unchanged."""
    lines = [f"# nerfkit settings, format {ARGS_VERSION}"]
    for key, value in settings.values().items():
        if isinstance(value, str) and set(value) & set("#;'\""):
            value = f"'{value}'" if '"' in value else f'"{value}"'
        lines.append(f"{key} = {value}")
    return "\n".join(lines) + "\n"
