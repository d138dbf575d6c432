"""Read the host, the GPUs and torch's allocator, so that a sensor which fails or hangs holds up nothing."""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from nerfkit.watch.records import Allocator, Gpu, Host
from nerfkit.watch.sensors.host import HostSensors
from nerfkit.watch.sensors.nvml import Driver, open_driver

T = TypeVar("T")
_START_TIMEOUT_S = 15  # without persistence mode the driver takes seconds for each GPU


class Guard(Generic[T]):
    """Calls `read` on a daemon thread. While one call hangs no other is made, so threads never pile up."""

    def __init__(self, read: Callable[[], T], on_failure: Callable[[str], T]) -> None:
        self._read = read
        self._on_failure = on_failure
        self._answers: queue.SimpleQueue[T] = queue.SimpleQueue()
        self._overdue = False

    def ask(self) -> None:
        """Begin a reading, unless the last is still under way."""
        if self._overdue and not self.ready():
            return
        self._answers = queue.SimpleQueue()  # a late answer is stale
        self._overdue = False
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


class Readings(NamedTuple):
    gpus: tuple[Gpu, ...]
    host: Host
    allocator: Allocator | None


class Sensors:
    """Reads all the sensors. NVML starts in the background, and until it has, readings have no GPUs."""

    def __init__(
        self,
        gpu_uuid: str | None = None,
        allocator: Callable[[], Allocator] | None = None,
        pid: int | None = None,
    ) -> None:
        """`pid` is the process whose share of the host is read, if that is not this one."""
        self.driver: Driver | None = None
        start_nvml = partial(open_driver, gpu_uuid)
        self._opening = Guard(start_nvml, lambda why: Driver(problem=f"NVML: {why}", broken=True))
        self._opening.ask()
        self._start_deadline = time.monotonic() + _START_TIMEOUT_S
        self._host = Guard(HostSensors(pid=pid).read, lambda why: Host(failed=(f"all ({why})",)))
        self._allocator = allocator and Guard(allocator, lambda why: Allocator(failed=(f"all ({why})",)))
        self._gpus: list[Guard[Gpu]] = []

    def wait_for_driver(self) -> Driver:
        if self.driver is None:
            self.driver = self._opening.answer(self._start_deadline - time.monotonic())
            self._gpus = [Guard(gpu.read, gpu.unreadable) for gpu in self.driver.gpus]
        return self.driver

    def read(self, timeout: float) -> Readings:
        if self._opening.ready() or time.monotonic() > self._start_deadline:
            self.wait_for_driver()
        guards: list[Guard[Any]] = [self._host, *self._gpus, *([self._allocator] if self._allocator else [])]
        for guard in guards:
            guard.ask()
        deadline = time.monotonic() + timeout
        host, *rest = [guard.answer(deadline - time.monotonic()) for guard in guards]
        unwatched = (Gpu(),) * (self.driver.first_index if self.driver else 0)  # keeps nvidia-smi's numbers
        return Readings((*unwatched, *rest[: len(self._gpus)]), host, rest[-1] if self._allocator else None)
