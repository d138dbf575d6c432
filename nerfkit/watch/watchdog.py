"""`Watchdog`, the public interface for a user's own training loop."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from nerfkit.watch.findings import Finding
from nerfkit.watch.monitor import Monitor
from nerfkit.watch.records import Session
from nerfkit.watch.sensors import Sensors, cuda


class Watchdog:
    """Watches a training loop from a background thread, and says why when it slows down.

        with Watchdog() as dog:
            for batch in batches:
                ...
                dog.step()

    Args:
        total_steps: The length of the run, so that a finding can say what it will cost.
        telemetry: A file to append the samples to, which `nerfkit doctor` can read.
        gpu_uuid: The GPU to watch, as `nvidia-smi -L` gives it. By default that is torch's current GPU
            if torch has started CUDA, and otherwise every GPU.
        on_message: Takes each message, on the background thread. By default they go to stderr.
    """

    def __init__(
        self,
        *,
        total_steps: int | None = None,
        telemetry: str | os.PathLike[str] | None = None,
        gpu_uuid: str | None = None,
        on_message: Callable[[str], None] | None = None,
    ) -> None:
        say = on_message or (lambda text: print(f"watchdog: {text}", file=sys.stderr))
        torch = sys.modules.get("torch")
        allocator = None
        if gpu_uuid is None and torch is not None and torch.cuda.is_initialized():
            device = torch.cuda.current_device()
            gpu_uuid = cuda.gpu_uuid(torch, device)
            allocator = cuda.allocator_reader(torch, device)
        session = Session(total_steps=total_steps, on_gpu=True if gpu_uuid else None)
        path = None if telemetry is None else Path(telemetry)
        self._monitor = Monitor(session, Sensors(gpu_uuid, allocator), 0, path, lambda level, text: say(text))

    def step(self, samples: float = 0) -> None:
        """Call at the end of every step. If steps differ in size, `samples` is this one's, in any unit."""
        self._monitor.tally.step(float(samples), flops=0.0)

    def pause(self, reason: str = "pause") -> AbstractContextManager[None]:
        """Return a context manager for time that is not training, such as validation or saving."""
        return self._monitor.tally.pause(reason)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Return a context manager for one part of a step. Time added to the phase "input" is an `input_stall`."""
        return self._monitor.tally.phase(name)

    @property
    def findings(self) -> list[Finding]:
        """Return all findings so far, including those that have cleared."""
        return list(self._monitor.diagnosis.findings)

    def close(self) -> None:
        self._monitor.close()

    def __enter__(self) -> "Watchdog":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
