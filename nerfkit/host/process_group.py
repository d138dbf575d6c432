"""The torch.distributed ranks of a run. A lone process is a group of one, for which every collective does nothing.

Every rank must make the same collective calls in the same order.
"""

import json
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nerfkit.errors import InputError, RunError
from nerfkit.host.signals import Abandoned

_ALIGN = 8  # bytes, so that a tensor of any type can be viewed where it lands
_SMALL = 1 << 20  # bytes, below which a collective's time is mostly its latency
_HEADROOM = 1.15  # of an exchange's buffers, over the longest recent message
_DECAY = 0.98  # the rate at which that is forgotten
T = TypeVar("T")
_ERRORS = {kind.__name__: kind for kind in (KeyboardInterrupt, Abandoned, InputError, RunError)}


@dataclass
class ProcessGroup:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks of this host
    local_size: int = 1
    waited_s: float = 0.0  # in collectives so far, on the host's clock
    _later: list[Tensor] = field(default_factory=list)
    _exchanged_bytes: int = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, count: int, rank: int | None = None) -> range:
        """Return this rank's shard of `range(count)`, or that of `rank`."""
        rank = self.rank if rank is None else rank
        return range(count * rank // self.size, count * (rank + 1) // self.size)

    def sum_(self, tensor: Tensor) -> Tensor:
        self.call(lambda: dist.all_reduce(tensor))
        return tensor

    def sum_later(self, tensor: Tensor) -> None:
        """Sum a float32 tensor over the ranks by the end of `finish_sums`. Small ones on the CPU share a collective."""
        if self.size > 1 and tensor.device.type == "cpu" and tensor.nbytes < _SMALL:
            self._later.append(tensor)
        else:
            self.sum_(tensor)

    def join_later(self, tensor: Tensor) -> None:
        """Do the same for a tensor whose every row is 0 on all the ranks but one."""
        self.sum_later(tensor)

    def finish_sums(self) -> None:
        if self._later:
            self._give_sums(self.sum_(self._joined_later()))

    def _joined_later(self) -> Tensor:
        return torch.cat([torch.zeros(0), *(each.flatten() for each in self._later)])

    def _give_sums(self, sums: Tensor) -> None:
        for each, total in zip(self._later, sums.split([each.numel() for each in self._later]), strict=True):
            each.copy_(total.view_as(each))
        self._later.clear()

    def exchange(self, message: Tensor) -> list[Tensor]:
        """Return every rank's flat float32 CPU tensor, and do the sums that are waiting. It is for every step.

        Unlike `gather`, it takes one round, unless a message is much longer than the recent ones.
        """
        parts = [torch.tensor([len(message)]), self._joined_later(), message]
        sizes = [each.nbytes for each in parts]
        head = sum(map(_padded, sizes[:2]))
        buffers = [torch.empty(head + self._exchanged_bytes, dtype=torch.uint8) for _ in range(self.size)]
        fits = message.nbytes <= self._exchanged_bytes
        pack(parts if fits else parts[:2], buffers[self.rank])
        self._broadcast_each(buffers)
        lengths, sums = zip(*(unpack(each[:head], sizes[:2], parts[:2]) for each in buffers), strict=True)
        self._give_sums(sum(sums[1:], sums[0]))
        longest = int(max(lengths)) * message.itemsize
        if longest > self._exchanged_bytes:
            messages = [each for (each,) in self.gather([message])]
        else:
            messages = [each[head:].view(message.dtype)[:n] for each, n in zip(buffers, lengths, strict=True)]
        self._exchanged_bytes = _padded(int(max(_HEADROOM * longest, _DECAY * self._exchanged_bytes)))
        return messages

    def _broadcast_each(self, buffers: Sequence[Tensor]) -> None:
        """Send each rank's own buffer to the others."""

        def broadcast() -> None:
            for work in [dist.broadcast(each, rank, async_op=True) for rank, each in enumerate(buffers)]:
                work.wait()

        self.call(broadcast)

    def max_(self, tensor: Tensor) -> Tensor:
        self.call(lambda: dist.all_reduce(tensor, dist.ReduceOp.MAX))
        return tensor

    def all_gather_(self, tensor: Tensor) -> Tensor:
        """All-gather in place: fill in the rows of the other ranks' shards."""
        for rank in range(self.size):
            rows = self.share(len(tensor), rank)
            self.broadcast_(tensor[rows.start : rows.stop], rank)
        return tensor

    def whole(self, own: Tensor, count: int) -> Tensor:
        """Return all `count` rows on the CPU, given this rank's shard of them."""
        if self.size == 1:
            return own
        whole = torch.empty(count, *own.shape[1:], dtype=own.dtype)
        rows = self.share(count)
        whole[rows.start : rows.stop] = own
        return self.all_gather_(whole)

    def gather(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """Return every rank's tensors, in the order of the ranks. Only their first dimensions may differ."""
        if self.size == 1:
            return [list(tensors)]
        sizes = torch.zeros(self.size, len(tensors), dtype=torch.int64)
        sizes[self.rank] = torch.tensor([tensor.nbytes for tensor in tensors])
        buffer = pack(tensors)
        gathered = []
        for rank, theirs in enumerate(self.sum_(sizes).tolist()):
            received = buffer if rank == self.rank else buffer.new_empty(sum(map(_padded, theirs)))
            gathered.append(unpack(self.broadcast_(received, rank), theirs, tensors))
        return gathered

    def all_gather_json(self, value: Any) -> list[Any]:
        """Return every rank's value. Values travel as JSON, since a pickle from another host could run code."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        return [json.loads(theirs.numpy().tobytes()) for (theirs,) in self.gather([text])]

    def call(self, collective: Callable[[], object]) -> None:
        """Run a collective and time it. A lost connection becomes a RunError."""
        if self.size > 1:
            start = time.perf_counter()
            try:
                collective()
            except RuntimeError as error:
                cause = str(error).strip().partition("\n")[0]
                raise RunError(f"rank {self.rank} has lost touch with the others ({cause})") from None
            self.waited_s += time.perf_counter() - start

    def broadcast_(self, tensor: Tensor, rank: int) -> Tensor:
        if tensor.numel():
            self.call(lambda: dist.broadcast(tensor, rank))
        return tensor


def pack(tensors: Sequence[Tensor], buffer: Tensor | None = None) -> Tensor:
    """Return the tensors' bytes in one flat buffer: at the start of this one, or else on the first one's device."""
    padded_sizes = [_padded(tensor.nbytes) for tensor in tensors]
    buffer = tensors[0].new_empty(sum(padded_sizes), dtype=torch.uint8) if buffer is None else buffer
    for part, tensor in zip(buffer[: sum(padded_sizes)].split(padded_sizes), tensors, strict=True):
        part[: tensor.nbytes].view(tensor.dtype).copy_(tensor.flatten())
    return buffer


def unpack(buffer: Tensor, sizes: Sequence[int], like: Sequence[Tensor]) -> list[Tensor]:
    parts = zip(buffer.split(list(map(_padded, sizes))), sizes, like, strict=True)
    return [part[:size].view(t.dtype).view(-1, *t.shape[1:]).to(t.device) for part, size, t in parts]


def _padded(size: int) -> int:
    return size + -size % _ALIGN


def shared_map(
    world: ProcessGroup, job: Callable[[T], Sequence[np.ndarray]], items: Sequence[T]
) -> Generator[Sequence[np.ndarray], None, None]:
    """Map `job` over `items` on all ranks, and yield the results in order on rank 0. All must iterate, then close it.

    In each round every rank takes one item. If a job fails all ranks raise, and if rank 0 stops iterating all stop.
    """
    if world.size == 1:
        yield from map(job, items)
        return
    for start in range(0, len(items), world.size):
        arrays: Sequence[np.ndarray] = ()
        fault = None
        try:
            arrays = job(items[start + world.rank]) if start + world.rank < len(items) else ()
        except (KeyboardInterrupt, InputError, RunError) as error:
            fault = type(error).__name__, str(error)
        layout = [(each.dtype.str, each.shape) for each in arrays]
        reports = world.all_gather_json({"fault": fault, "arrays": layout})
        if reports[0] is None:
            return
        buffer = bytearray(b"".join(each.tobytes() for each in arrays) or b"\0")
        buffers = world.gather([torch.frombuffer(buffer, dtype=torch.uint8)])
        for report, (theirs,) in list(zip(reports, buffers, strict=True))[: len(items) - start]:
            if report["fault"]:
                raise _ERRORS[report["fault"][0]](report["fault"][1])
            try:
                if world.is_main:
                    yield _unpack_arrays(theirs.numpy(), report["arrays"])
            except GeneratorExit:
                if start + world.size < len(items) and not any(each["fault"] for each in reports):
                    world.all_gather_json(None)  # the others have begun the next round
                raise


def _unpack_arrays(buffer: np.ndarray, layout: Sequence[tuple[str, Sequence[int]]]) -> list[np.ndarray]:
    arrays = []
    start = 0
    for dtype, shape in layout:
        arrays.append(np.frombuffer(buffer, dtype, int(np.prod(shape)), start).reshape(shape).copy())
        start += arrays[-1].nbytes
    return arrays
