"""Stages on threads of their own, joined by queues that hold one item, so that memory does not grow with the items."""

import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

_END = object()


def run_stages(items: Iterable[Any], stages: Sequence[Callable[[Any], Any]]) -> None:
    """Pass each item through the stages, in order. `items` is iterated on this thread.

    When anything fails, the stages before it stop, those after it finish what they have, and the failure is raised.
    """
    queues: list[queue.Queue[Any]] = [queue.Queue(maxsize=1) for _ in stages]
    faults: dict[int, BaseException] = {}

    def work(index: int) -> None:
        # It goes on taking items after a failure, so that no stage is left waiting to hand one over.
        while (item := queues[index].get()) is not _END:
            if all(failed < index for failed in list(faults)):
                try:
                    item = stages[index](item)
                except BaseException as error:
                    faults[index] = error
                    continue
                for later in queues[index + 1 : index + 2]:
                    later.put(item)
            del item
        for later in queues[index + 1 : index + 2]:
            later.put(_END)

    threads = [
        threading.Thread(target=work, args=(n,), name="nerfkit-stage", daemon=True)
        for n in range(len(stages))
    ]
    for thread in threads:
        thread.start()
    try:
        for item in items:
            queues[0].put(item)
            del item
            if faults:
                break
    finally:
        queues[0].put(_END)
        for thread in threads:
            thread.join()
    if faults:
        raise faults[max(faults)]
