"""Keeping a GPU busy: CUDA graphs, scalars that are set without a copy, and results that are read steps later."""

import logging
import math
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nerfkit.compute.work import Work
from nerfkit.host.limits import is_out_of_memory

log = logging.getLogger(__name__)

LAG = 4
"""The host runs at most this many steps ahead of the GPU, and reads what happened so many steps ago."""
_MAX_GRAPHS = 48
_QUARTERS = 1, 2, 4, 5, 6, 7, 8  # a capacity is one of these times a quarter of a power of two
_HEADROOM = 1.15  # over the most samples that a ray needed lately
_DECAY = 0.998  # the rate at which that need is forgotten
_GRAIN = 256  # divides every capacity

Job = Callable[[], None]


def bucket(count: float, multiple: int) -> int:
    """Round `count` up to one of a few capacities. All are multiples of `multiple`, a power of two."""
    quarter = max(multiple, 1 << max(0, int(count).bit_length() - 3))
    return next(quarter * quarters for quarters in _QUARTERS if quarter * quarters >= count)


class DeviceScalars:
    """Holds numbers that change between replays. A fill's value is a kernel's argument, so nothing is copied."""

    def __init__(self, device: torch.device, dtype: torch.dtype, count: int) -> None:
        self.values = torch.zeros(count, dtype=dtype, device=device)
        self._known = [0.0] * count

    def __getitem__(self, slot: Any) -> Tensor:
        return self.values[int(slot) : int(slot) + 1]

    def set(self, *pairs: tuple[Any, float]) -> None:
        for slot, value in pairs:
            if self._known[int(slot)] != value:
                self._known[int(slot)] = value
                self[slot].fill_(value)


class GraphCache:
    """Runs a job the first time that its key is seen, and from then on replays a graph of it.

    A job may read and write only tensors that outlive it. What it allocates, all the graphs share. They also share
    their stream's cuBLAS workspace, which torch frees when any one of them is destroyed, even one whose capture
    failed (github.com/pytorch/pytorch/issues/193402). So they are only ever destroyed together.
    """

    def __init__(self, device: torch.device, on_failure: Callable[[str], None]) -> None:
        self._device = device
        self._on_failure = on_failure
        self._captures = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if self._captures else None
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._too_large: set[Hashable] = set()  # the keys whose capture ran out of memory
        self._pool: Any = None
        self._has_warned = False

    def clear(self) -> None:
        """Forget every graph. Call it when a tensor that a job uses has been replaced."""
        self._destroy_graphs()
        self._too_large.clear()

    def run(self, key: Hashable, job: Job) -> None:
        if key in self._graphs:
            self._graphs[key].replay()
        elif not self._captures or key in self._too_large:
            job()
        else:
            if len(self._graphs) >= _MAX_GRAPHS:
                self._destroy_graphs()
            self._warm_up(job)
            try:
                self._capture(key, job)
            except Exception as error:  # the job has been done, and must not be done again
                self._note_failure(key, error)

    def _note_failure(self, key: Hashable, error: Exception) -> None:
        if not is_out_of_memory(error):
            self._captures = False
            self._on_failure(f"a step could not be captured as a CUDA graph ({error})")
            return
        self._too_large.add(key)
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Memory ran out while part of a step was captured as a CUDA graph, so its kernels are launched "
                "one by one, more slowly. A smaller --chunk and --netchunk need less."
            )

    def _destroy_graphs(self) -> None:
        # Explicitly, since a traceback can keep a failed graph alive until after the next one is captured.
        for graph in self._graphs.values():
            graph.reset()
        self._graphs = {}
        self._pool = None

    def _warm_up(self, job: Job) -> None:
        """Run the job once on the capture's stream, which is where cuBLAS must find its workspace."""
        assert self._stream is not None
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                job()
        finally:
            usual.wait_stream(self._stream)

    def _capture(self, key: Hashable, job: Job) -> None:
        graph = self._graphs[key] = torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            # The outer block restores the stream if the capture fails. Other threads, such as NCCL's, may go on.
            with torch.cuda.stream(self._stream), capture:
                job()
        except BaseException:
            self._destroy_graphs()
            raise


class GpuTimer:
    """Times a `with` block on the GPU, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2) if device.type == "cuda"]

    def __enter__(self) -> "GpuTimer":
        for event in self._events[:1]:
            event.record()
        return self

    def __exit__(self, *exception: object) -> None:
        for event in self._events[1:]:
            event.record()

    def seconds(self) -> float:
        """Return the block's duration. Call it once the GPU has passed the block's end."""
        return self._events[0].elapsed_time(self._events[1]) / 1e3 if self._events else 0.0


class DelayedReader:
    """Reads a step's figures a fixed number of steps later, so that every rank reads those of the same step."""

    def __init__(self, like: Tensor, lag: int = LAG) -> None:
        self._on_gpu = on_gpu = like.device.type == "cuda"
        copies = [torch.zeros(like.shape, dtype=like.dtype, pin_memory=on_gpu) for _ in range(lag + 1)]
        self._slots = deque((copy, torch.cuda.Event() if on_gpu else None) for copy in copies)
        self._sent = 0
        self._notes = deque[Mapping[str, Any]](maxlen=lag + 1)

    def exchange(self, figures: Tensor, **note: Any) -> tuple[list[Any], Mapping[str, Any], bool]:
        """Start copying this step's figures, and return an earlier step's with its note, and whether those are new.

        The first step's stand in until the lag has built up. Only a host that is a whole lag ahead waits.
        """
        self._slots.rotate(-1)
        copy, event = self._slots[-1]
        copy.copy_(figures, non_blocking=self._on_gpu)
        if event is not None:
            event.record()
        self._sent += 1
        self._notes.append(note)
        copy, event = self._slots[-len(self._notes)]
        if event is not None:
            event.synchronize()
        return copy.tolist(), self._notes[0], self._sent == 1 or self._sent > len(self._slots)


class SampleBudget:
    """Sizes a step's buffers of samples by what recent steps needed, since a CUDA graph cannot wait for the count.

    A level is one pass along the rays, such as the coarse network's. A ray whose samples do not fit is dropped.
    """

    def __init__(self, device: torch.device, work: Work) -> None:
        self.work = work
        self.is_exact = True  # whether it waits for the count, so that no ray is dropped
        self.allowances: dict[int, float] = {}  # samples for each ray, by level
        self._needs: dict[int, float] = {}
        self._flops: dict[int, int] = {}
        # For each level: the samples evaluated and kept, the rays dropped, and the need.
        self._counts = torch.zeros(2, 4, device=device)
        self._reader = DelayedReader(self._counts)

    def max_rays(self, samples: int, max_per_ray: Sequence[int]) -> int:
        """Return how many rays fit in `samples`, if each level gives one at most `max_per_ray`."""
        allowed = sum(min(cap, self.allowances.get(level, cap)) for level, cap in enumerate(max_per_ray))
        return max(1, int(samples / allowed))

    def capacity(self, level: int, ends: Tensor, max_per_ray: int) -> int:
        """Return the rows of a buffer, for rays whose counts of samples have the running sum `ends`."""
        if self.is_exact:
            return bucket(int(ends[-1]), _GRAIN)
        # Few rays vary more than the headroom allows for.
        allowed = len(ends) * self.allowances.get(level, max_per_ray) + 2 * max_per_ray
        return math.ceil(min(allowed, len(ends) * max_per_ray) / _GRAIN) * _GRAIN

    def record(self, level: int, evaluated: Tensor, kept: Tensor, fits: Tensor, flops: int) -> None:
        """Count a pass from [R] tensors. `flops` are one sample's, forward. Backward takes twice as many."""
        self._flops[level] = flops
        self._counts[level, :3] += torch.stack([evaluated, kept * fits, ~fits]).sum(dim=1)
        self._counts[level, 3:].clamp_(min=kept.float().mean())

    def clear(self) -> None:
        """Forget the counts of the step under way."""
        self._counts.zero_()

    def finish_step(self) -> None:
        """Add an earlier step's counts to `work`, and bring the allowances up to date."""
        counts, _, is_new = self._reader.exchange(self._counts)
        self.clear()
        for level, flops in self._flops.items():
            evaluated, kept, dropped, need = counts[level]
            self.work.forward(int(evaluated), flops)
            self.work.backward(int(kept), flops)
            self.work.dropped += int(dropped) if is_new else 0
            self._needs[level] = max(need, _DECAY * self._needs.get(level, 0))
            self.allowances[level] = bucket(16 * max(1, _HEADROOM * self._needs[level]), 1) / 16
