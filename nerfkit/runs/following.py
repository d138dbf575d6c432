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
_LEAST_INTERVAL_S, _TIME_SHARE = 4.0, 0.04  # between snapshots, and of the run's time that they may take
# A run counts as going for this long after its last telemetry, and after its start.
_SILENT_S, _STARTING_S = 10.0, 60.0


class SnapshotWriter:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._next = folder, 0.0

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
            self._next = start + max(_LEAST_INTERVAL_S, (time.monotonic() - start) / _TIME_SHARE)

    def close(self) -> None:
        for path in (self._folder.snapshot, self._folder.snapshot_request):
            with contextlib.suppress(OSError):
                path.unlink()


class Follower:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._next = folder, 0.0
        self._seen = self._newest(with_snapshot=False)

    @property
    def is_training(self) -> bool:
        telemetry, settings = _age(self._folder.telemetry), _age(self._folder.path / "args.txt")
        is_finished = _age(self._folder.path / "final.png") < settings
        return not is_finished and (telemetry < _SILENT_S or settings < min(telemetry, _STARTING_S))

    def news(self, wants_snapshots: bool) -> Path | None:
        """Return a file that holds the run's model, if there is a newer one. It looks at the disk once a second."""
        if time.monotonic() < self._next:
            return None
        self._next = time.monotonic() + _POLL_S
        if wants_snapshots and self.is_training:
            with contextlib.suppress(OSError):  # another user's run is followed by its checkpoints alone
                self._folder.snapshot_request.touch()
        before, self._seen = self._seen, max(self._seen, self._newest(with_snapshot=True))
        return self._seen[1] if self._seen != before else None

    def _newest(self, with_snapshot: bool) -> tuple[float, Path]:
        paths = [*self._folder.checkpoints()[-1:], *[self._folder.snapshot] * with_snapshot]
        return max(
            [
                (-math.inf, self._folder.snapshot),
                *((_modified(path), path) for path in paths if path.exists()),
            ]
        )


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return -math.inf


def _age(path: Path) -> float:
    return time.time() - _modified(path)
