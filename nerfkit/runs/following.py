"""Following a run from another process. Checkpoints are minutes apart, so a follower asks the run for snapshots.

It asks by touching a file in the run's folder. A snapshot is a checkpoint without the training state.
"""

import contextlib
import math
import time
from dataclasses import replace
from pathlib import Path

from nerfkit.runs.checkpoint import Checkpoint, save_checkpoint
from nerfkit.runs.folder import RunFolder

_POLL_S, _WANTED_FOR_S = 1.0, 10.0
_MIN_INTERVAL_S = 4.0  # between snapshots
_TIME_SHARE = 0.04  # of the run's time that snapshots may take
# A run counts as training for this long after its last telemetry, and after its start.
_SILENT_S, _STARTING_S = 10.0, 60.0


class SnapshotWriter:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._next = 0.0

    def is_due(self) -> bool:
        """Call after each step. It looks at the disk once a second."""
        if (now := time.monotonic()) < self._next:
            return False
        if _age(self._folder.snapshot_request) < _WANTED_FOR_S:
            return True
        self._next = now + _POLL_S
        return False

    def write(self, state: Checkpoint) -> None:
        start = time.monotonic()
        try:
            save_checkpoint(replace(state, training={}), self._folder.snapshot)
        finally:
            self._next = start + max(_MIN_INTERVAL_S, (time.monotonic() - start) / _TIME_SHARE)

    def close(self) -> None:
        for path in (self._folder.snapshot, self._folder.snapshot_request):
            with contextlib.suppress(OSError):
                path.unlink()


class Follower:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._next = 0.0
        self._seen = _newest(folder.checkpoints()[-1:])

    @property
    def is_training(self) -> bool:
        telemetry, settings = _age(self._folder.telemetry), _age(self._folder.path / "args.txt")
        is_finished = _age(self._folder.path / "final.png") < settings
        return not is_finished and (telemetry < _SILENT_S or settings < min(telemetry, _STARTING_S))

    def news(self, wants_snapshots: bool) -> Path | None:
        """Return the file of a newer model, if there is one. It looks at the disk once a second."""
        if time.monotonic() < self._next:
            return None
        self._next = time.monotonic() + _POLL_S
        if wants_snapshots and self.is_training:
            with contextlib.suppress(OSError):  # another user's run is followed by its checkpoints alone
                self._folder.snapshot_request.touch()
        newest = _newest([*self._folder.checkpoints()[-1:], self._folder.snapshot])
        if newest <= self._seen:
            return None
        self._seen = newest
        return newest[1]


def _newest(paths: list[Path]) -> tuple[float, Path]:
    return max(((_modified(path), path) for path in paths if path.exists()), default=(-math.inf, Path()))


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return -math.inf


def _age(path: Path) -> float:
    return time.time() - _modified(path)
