"""`telemetry.jsonl`: a session line, then a line for each sample. A resumed run appends another session."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from nerfkit.watch.records import Allocator, Gpu, Host, Pace, Rank, Sample, Session, WatchError

VERSION = 1
FILE_NAME = "telemetry.jsonl"  # in a run folder
T = TypeVar("T")


def encode(record: Session | Sample) -> str:
    """Return a record as a line of JSON. Fields at their defaults, such as unsupported sensors, are left out."""
    kind = {"type": "session", "version": VERSION} if isinstance(record, Session) else {"type": "sample"}
    return json.dumps(kind | _fields(record), default=_fields, separators=(",", ":"), allow_nan=False) + "\n"


def _fields(record: Any) -> dict[str, Any]:
    pairs = [(field, getattr(record, field.name)) for field in dataclasses.fields(record)]
    return {field.name: value for field, value in pairs if value != field.default and value != {}}


def read_telemetry(path: Path, lines: Iterable[bytes] | None = None) -> Iterator[Session | Sample]:
    """Yield the records in order. A line that a crash or a live writer has left unfinished is skipped.

    Give `lines` if `path` is a stream that has already been read.
    """
    in_session = False
    with path.open("rb") if lines is None else contextlib.nullcontext(lines) as file:
        for number, line in enumerate(file, start=1):
            try:
                entry = json.loads(line)
            except (ValueError, RecursionError):
                continue
            try:
                if entry["type"] == "session":
                    if entry["version"] > VERSION:
                        raise WatchError(f"{path}: telemetry format {entry['version']} needs a newer nerfkit")
                    in_session = True
                    yield _build(Session, entry, saved=entry.get("saved") and _build(Pace, entry["saved"]))
                elif entry["type"] == "sample" and in_session:
                    gpus = tuple(_build(Gpu, gpu) for gpu in entry.get("gpus", ()))
                    allocator = _build(Allocator, entry["allocator"]) if "allocator" in entry else None
                    host = _build(Host, entry.get("host", {}))
                    ranks = tuple(_build(Rank, rank) for rank in entry.get("ranks", ()))
                    yield _build(Sample, entry, gpus=gpus, host=host, allocator=allocator, ranks=ranks)
            except (LookupError, TypeError, AttributeError) as error:
                raise WatchError(f"{path}, line {number}: not a telemetry record ({error})") from None
    if not in_session:
        raise WatchError(f"{path}: it holds no telemetry")


def _build(kind: type[T], entry: Mapping[str, Any], **nested: Any) -> T:
    """Return a record from its JSON entry. Keys that a later release has added are ignored."""
    known = {key: tuple(v) if isinstance(v, list) else v for key, v in entry.items() if hasattr(kind, key)}
    return kind(**known | nested)
