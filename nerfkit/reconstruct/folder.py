"""The folder that `reconstruct` writes, and its record of what has been done."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from nerfkit.data.limits import read_json
from nerfkit.errors import InputError
from nerfkit.files import is_empty, require_writable, write_file

VERSION = 1
_RECORD, _FORMAT = "reconstruct.json", "nerfkit-reconstruction"


class OutputFolder:
    def __init__(self, path: Path, record: dict[str, Any]) -> None:
        self.path, self.scene, self.run, self.record = path, path / "scene", path / "run", record

    def note(self, **facts: Any) -> None:
        self.record |= facts
        write_file(self.path / _RECORD, json.dumps(self.record, indent=1) + "\n")

    def is_current(self, name: str, stamp: str) -> bool:
        """Tell whether a file is there, and was made from the model and the crop that `stamp` stands for."""
        return (self.path / name).exists() and self.record.get(name) == stamp


@contextlib.contextmanager
def opened(path: Path, request: dict[str, Any]) -> Iterator[OutputFolder]:
    """Lock a folder that is new, or was made for the same `request`. One that gets nothing is left as it was."""
    record, is_new = {"format": _FORMAT, "version": VERSION} | request, not (path / _RECORD).exists()
    if is_new and path.exists() and not is_empty(path):
        raise InputError(
            f"{path}: nerfkit reconstruct did not write this, and leaves it alone. Choose another --out"
        )
    require_writable(path / _RECORD)
    lock = filelock.FileLock(path / ".lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"{path}: another reconstruction is using this folder") from None
    try:
        folder = OutputFolder(path, record if is_new else _read(path / _RECORD, request))
        folder.note()
        yield folder
    finally:
        lock.release()
        if {entry.name for entry in path.iterdir()} <= {_RECORD, ".lock"}:  # so that other input may be tried
            for name in (_RECORD, ".lock"):
                (path / name).unlink(missing_ok=True)


def _read(path: Path, request: dict[str, Any]) -> dict[str, Any]:
    record = read_json(path)
    if not isinstance(record, dict) or record.get("format") != _FORMAT:
        raise InputError(f"{path}: not a record of nerfkit reconstruct. Choose another --out")
    if record.get("version") not in range(1, VERSION + 1):
        raise InputError(f"{path}: format {record.get('version')} needs a newer nerfkit")
    for key, value in request.items():
        if record.get(key) != value:
            raise InputError(
                f"{path.parent}: this was made with {key} = {record.get(key)}, not {value}. Choose another --out"
            )
    return record
