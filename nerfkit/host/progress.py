"""Progress bars for every job except training, which has its own."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left"


def shows_bars() -> bool:
    """Tell whether stderr can redraw a line: a terminal can, and so can a notebook's cell."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def progress_bar(items: Iterable[Any] | None, title: str, total: int | None = None) -> "tqdm[Any]":
    """Return a bar with the time left, which appears only once the job has taken half a second."""
    return tqdm(items, title, total, leave=False, delay=0.5, disable=not shows_bars(), bar_format=_FORMAT)
