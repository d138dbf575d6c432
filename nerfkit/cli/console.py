"""Messages on the terminal, around the progress bar."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from tqdm import tqdm

from nerfkit.files import writing


def show(text: str, stream: TextIO | None = None) -> None:
    """Print above the progress bar, in whatever encoding the terminal has."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    with writing("standard output"):
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream)
        stream.flush()


class _Console(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream
        is_alone = os.environ.get("WORLD_SIZE", "1") == "1"
        self._rank = "" if is_alone else os.environ.get("RANK", "").lstrip("0")

    def emit(self, record: logging.LogRecord) -> None:
        urgent = record.levelno >= logging.WARNING
        # Other ranks would repeat rank 0, so they print only errors, and warnings about their own device.
        is_own = record.levelno >= logging.ERROR or (urgent and record.name.startswith("nerfkit.compute"))
        if self._rank and not is_own:
            return
        stream = sys.stderr if urgent else self._stream
        text = f"{record.levelname.lower()}: {record.getMessage()}" if urgent else record.getMessage()
        # A closed pipe, as `head` or `tee` leaves on Ctrl-C, must not cost a checkpoint.
        with contextlib.suppress(OSError):
            show(f"rank {self._rank}: {text}" if self._rank else text, stream)


@contextlib.contextmanager
def messages_to(stream: TextIO) -> Iterator[None]:
    """Send the package's messages to `stream`, and its warnings and errors to stderr."""
    handler = _Console(stream)
    logger = logging.getLogger("nerfkit")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
