"""The progress bar of any job but training."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left"


def progress_bar(items: Iterable[Any] | None, title: str, total: int | None = None) -> "tqdm[Any]":
    """Return a bar with the time left, which shows only on a terminal and for a job that is not over at once."""
    return tqdm(items, title, total, leave=False, delay=0.5, disable=None, bar_format=_FORMAT)
