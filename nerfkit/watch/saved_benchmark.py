"""This machine's saved Easyship benchmark: a pace for each kind of hardware and backend."""

import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nerfkit.files import state_dir, write_file
from nerfkit.watch.records import Pace, WatchError

VERSION = 1


def saved_path() -> Path:
    """Return the file's path. It is not in the cache, since it cannot be measured again once the machine is slow."""
    return state_dir() / "baselines.json"


def saved_pace(key: str) -> Pace | None:
    entry = _read().get(_on_this_machine(key))
    return entry and Pace(entry["step_s"], entry["flops_per_step"])


def save_paces(paces: Mapping[str, Pace], date: str) -> Path:
    """Replace these keys' entries, and keep the others."""
    entries = _read() | {
        _on_this_machine(key): {"step_s": pace.step_s, "flops_per_step": pace.work, "date": date}
        for key, pace in paces.items()
    }
    write_file(path := saved_path(), json.dumps({"version": VERSION, "baselines": entries}, indent=2) + "\n")
    return path


def _on_this_machine(key: str) -> str:
    # A cluster's nodes share one home folder.
    return f"{platform.node()}: {key}"


def _read() -> dict[str, Any]:
    path = saved_path()
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > VERSION:
            raise WatchError(f"{path}: baseline format {document['version']} needs a newer nerfkit")
        if not all(entry["step_s"] > 0 < entry["flops_per_step"] for entry in document["baselines"].values()):
            raise ValueError("a figure is not above 0")
    except FileNotFoundError:
        return {}
    except WatchError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise WatchError(f"{path}: the saved benchmark cannot be read ({error}). Fix or delete it") from None
    return dict(document["baselines"])
