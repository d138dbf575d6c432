"""Threads for work that releases the GIL: Numba kernels and image decoding."""

import functools
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import torch

from nerfkit.host.limits import quota_cores

T = TypeVar("T")
U = TypeVar("U")


def thread_count() -> int:
    """Return torch's thread count, within any CPU quota unless `OMP_NUM_THREADS` is set."""
    quota = None if "OMP_NUM_THREADS" in os.environ else quota_cores()
    return min(torch.get_num_threads(), quota) if quota else torch.get_num_threads()


def on_every_thread(work: Callable[[int], T], threads: int) -> list[T]:
    """Run `work(0)` to `work(threads - 1)` at once, the first on the calling thread."""
    others = [_pool(threads, os.getpid()).submit(work, index) for index in range(1, threads)]
    try:
        first = work(0)
    finally:
        rest = [other.result() for other in others]  # they write to the caller's buffers
    return [first, *rest]


def in_shares(work: Callable[[int, int], T], count: int) -> list[T]:
    """Run `work(start, stop)` on every thread, for equal shares of `range(count)`."""
    threads = max(1, min(thread_count(), count))
    return on_every_thread(lambda n: work(count * n // threads, count * (n + 1) // threads), threads)


def parallel_map(work: Callable[[T], U], items: Iterable[T]) -> Generator[U, None, None]:
    """Apply `work` to the items on all threads, and return the results in order."""
    return cast(Generator[U, None, None], _pool(thread_count(), os.getpid()).map(work, items))


@functools.cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    # Keyed by process, because a forked child inherits the pool and not its threads.
    return ThreadPoolExecutor(threads, thread_name_prefix="nerfkit")
