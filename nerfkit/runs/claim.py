"""Keeping a run's folder to one run at a time."""

import contextlib

import filelock

from nerfkit.errors import InputError
from nerfkit.host.ranks import launch_name
from nerfkit.runs.folder import RunFolder


class Claim(contextlib.ExitStack):
    """The lock is the system's, so it ends with the process however that ends."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder, self._lock = folder, filelock.FileLock(folder.path / ".lock")
        self._launch = folder.path / ".launch"

    def __enter__(self) -> "Claim":
        """A folder that exists is taken at once, before its checkpoints are read."""
        if self._folder.is_run():
            self._take()
        return self

    def create(self) -> None:
        self._folder.create()
        if not self._lock.is_locked:
            self._take()
            if self._folder.checkpoints():
                raise InputError(
                    f"{self._folder.path}: another run has just written here. Choose another --expname"
                )

    def is_restart(self) -> bool:
        """Whether torchrun has started this command again, after it had begun the run."""
        return bool(launch_name()) and self._launch.exists() and self._launch.read_text() == launch_name()

    def note_launch(self) -> None:
        if launch_name():
            self._launch.write_text(launch_name())

    def _take(self) -> None:
        try:
            self.enter_context(self._lock.acquire(timeout=0))
        except filelock.Timeout:
            raise InputError(
                f"{self._folder.path}: another run is using this folder. Stop it, or choose another --expname"
            ) from None
        except OSError as error:
            raise InputError(
                f"{self._folder.path}: cannot be locked ({error.strerror}). Choose another --basedir"
            ) from None
        self._folder.sweep()
