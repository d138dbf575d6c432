"""Reading a sensor that may fail or hang."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Guard(Generic[T]):
    """Calls `read` on a daemon thread. While one call hangs no other is made, so threads never pile up."""

    def __init__(self, read: Callable[[], T], on_failure: Callable[[str], T]) -> None:
        self._read, self._on_failure = read, on_failure
        self._answers: queue.SimpleQueue[T] = queue.SimpleQueue()
        self._overdue = False

    def ask(self) -> None:
        """Begin a reading, unless the last is still under way."""
        if self._overdue and not self.ready():
            return
        self._answers, self._overdue = queue.SimpleQueue(), False  # a late answer is stale
        threading.Thread(target=self._run, args=(self._answers,), name="nerfkit-sensor", daemon=True).start()

    def ready(self) -> bool:
        return not self._answers.empty()

    def answer(self, timeout: float) -> T:
        try:
            return self._answers.get(timeout=0 if self._overdue else max(0.0, timeout))
        except queue.Empty:
            self._overdue = True
            return self._on_failure("no answer")

    def _run(self, answers: "queue.SimpleQueue[T]") -> None:
        try:
            answers.put(self._read())
        except Exception as error:  # whatever a driver does, training goes on
            answers.put(self._on_failure(f"{type(error).__name__}: {error}"))
