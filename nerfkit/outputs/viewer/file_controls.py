"""Controls that edit a file. The file is their only state, so tabs, viewers and a text editor can all share it."""

import abc
import hashlib
import itertools
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from nerfkit.errors import InputError
from nerfkit.files import cache_dir, write_file, writing
from nerfkit.outputs.viewer.browser import RED, paragraph

_LOCK_WAIT_S = 30
_NOTICE_S = 15
_DECIMALS = 6  # to which two files' numbers must agree, for one to count as a copy of the other

Action = Callable[[], str | None]  # it may return a remark for the user


class FileControls(abc.ABC):
    """One browser's controls for a file. Each action reads the file first, and can be undone."""

    def __init__(self, client: Any, path: Path) -> None:
        self._client = client
        self._path = path
        self._content: bytes | None = None  # what the page shows. None stands for no file.
        self._is_read = False
        self._problem = ""  # why the file cannot be used
        # The content before and after each action.
        self._history: list[tuple[bytes | None, bytes | None]] = []
        self._lock = threading.RLock()

    @abc.abstractmethod
    def _read(self) -> None:
        """Take the state from the file, which may be absent. If that raises InputError, the state is unchanged."""

    @abc.abstractmethod
    def _show(self) -> str:
        """Bring the page up to date with the state, and return a sentence that describes it."""

    def _finish_adding(self) -> None:
        """Add the controls that come last, and show the file."""
        gui = self._client.gui
        self._undo_button = gui.add_button("Undo", color="gray")
        self._undo_button.on_click(lambda _: self._act(self._undo))
        self._note = gui.add_html("")
        self.follow()

    def follow(self) -> None:
        """Show any change that was made to the file elsewhere."""
        with self._lock:
            if self._catch_up():
                self._tell()

    def _act(self, action: Action, removes: bool = False) -> None:
        """Run an action on the file as it is now. One that `removes` something needs the user to have seen that."""
        with self._lock:
            try:
                with _folder_lock(self._path.parent):
                    was_stale = self._catch_up()
                    if self._problem:
                        raise InputError(self._problem)
                    if was_stale and removes:
                        raise self._changed_elsewhere()
                    remark = action()
            except (InputError, OSError) as error:
                self._refuse(error)
            else:
                self._tell(remark or "")

    def _write(self, content: bytes | None) -> None:
        """Replace the file, or given None delete it. Only an action may call this."""
        if (before := self._content) != content:
            self._replace(content)
            self._history.append((before, content))

    def _undo(self) -> None:
        if self._is_own:
            self._replace(self._history[-1][0])
            self._history.pop()

    @property
    def _is_own(self) -> bool:
        """Whether the file is as this page left it. If not, Undo would lose a change that was made elsewhere."""
        return bool(self._history) and self._history[-1][1] == self._content

    def _replace(self, content: bytes | None) -> None:
        if self._catch_up():  # a text editor takes no lock
            raise self._changed_elsewhere()
        if content is None:
            with writing(self._path):
                self._path.unlink()
        else:
            write_file(self._path, content)
        self._catch_up()

    def _catch_up(self) -> bool:
        """Read the file again, and return whether it has changed."""
        known = self._content, self._problem
        try:
            content = self._path.read_bytes() if self._path.exists() else None
            # A problem may lie in another file, so the same content is tried again.
            if self._is_read and known == (content, ""):
                return False
            self._content = content
            self._read()
            self._problem = ""
        except InputError as error:
            self._problem = str(error)
        except OSError as error:
            self._problem = f"{self._path}: {error.strerror}"
        is_first = not self._is_read
        self._is_read = True
        return is_first or known != (self._content, self._problem)

    def _changed_elsewhere(self) -> InputError:
        return InputError(
            f"{self._path.name} had been changed elsewhere. The page now shows it, so try again"
        )

    def _refuse(self, error: Exception) -> None:
        """Say why an action has failed, in a notification, since the note may be scrolled out of sight."""
        self._tell()
        self._client.add_notification(
            "Nothing was changed", f"{error}.", color="red", auto_close_seconds=_NOTICE_S
        )

    def _tell(self, remark: str = "") -> None:
        note = paragraph(self._show())
        if self._problem:
            note = paragraph(f"{self._problem}. The file is left as it is: fix it, or delete it.", RED)
        if remark:
            note += paragraph(remark)
        self._note.content = note
        self._undo_button.disabled = not self._is_own


def save_numbered(content: bytes, first: Path) -> Path:
    """Save JSON as `first`, or else as NAME_2.json and so on, unless one of them has it already. Returns which."""
    numbered = (first.with_stem(f"{first.stem}_{number}") for number in itertools.count(2))
    paths = itertools.chain([first], numbered)
    path = next(each for each in paths if not each.exists() or is_same_json(each.read_bytes(), content))
    if not path.exists():
        write_file(path, content)
    return path


def is_same_json(first: bytes, second: bytes) -> bool:
    """Return whether two documents differ only in their layout and by rounding."""

    def parsed(content: bytes) -> Any:
        return json.loads(content, parse_float=lambda text: round(float(text), _DECIMALS))

    try:
        return first == second or parsed(first) == parsed(second)
    except (ValueError, RecursionError):
        return False


def _folder_lock(folder: Path) -> filelock.BaseFileLock:
    """Return the lock that viewers hold while they write in a folder. It is in the cache, and leaves nothing there."""
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()
    return filelock.FileLock(cache_dir() / "viewer" / f"{name}.lock", timeout=_LOCK_WAIT_S)
