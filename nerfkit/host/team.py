"""The processes that share a run. A lone process is a team of one, for which every collective does nothing.

Every rank must make the same collective calls in the same order.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nerfkit.errors import RunError

_ALIGN = 8  # bytes, so that a tensor of any type can be viewed where it lands


@dataclass
class Team:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks of this host
    local_size: int = 1
    waited_s: float = 0.0  # in collectives so far, on the host's clock

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int, rank: int | None = None) -> range:
        """This rank's part of `range(count)`, or another's."""
        rank = self.rank if rank is None else rank
        return range(count * rank // self.size, count * (rank + 1) // self.size)

    def sum_(self, tensor: Tensor) -> Tensor:
        self.call(lambda: dist.all_reduce(tensor))
        return tensor

    def meet(self, device: torch.device) -> None:
        """Wait for every rank's device. A card's collectives return at once, and so would hide who is late."""
        if self.size > 1 and device.type == "cuda":
            torch.cuda.synchronize(device)
            self.sum_(torch.zeros(1))

    def max_(self, tensor: Tensor) -> Tensor:
        self.call(lambda: dist.all_reduce(tensor, dist.ReduceOp.MAX))
        return tensor

    def min_(self, tensor: Tensor) -> Tensor:
        self.call(lambda: dist.all_reduce(tensor, dist.ReduceOp.MIN))
        return tensor

    def complete_(self, tensor: Tensor) -> Tensor:
        """Fill in the rows of the other ranks' shares."""
        for rank in range(self.size):
            rows = self.share(len(tensor), rank)
            self.broadcast_(tensor[rows.start : rows.stop], rank)
        return tensor

    def whole(self, own: Tensor, count: int) -> Tensor:
        """On the CPU, all `count` rows of which each rank has its share."""
        if self.size == 1:
            return own
        whole, rows = torch.empty(count, *own.shape[1:], dtype=own.dtype), self.share(count)
        whole[rows.start : rows.stop] = own
        return self.complete_(whole)

    def gather(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """Every rank's tensors, in the order of the ranks. Only their first dimensions may differ."""
        if self.size == 1:
            return [list(tensors)]
        sizes = torch.zeros(self.size, len(tensors), dtype=torch.int64)
        sizes[self.rank] = torch.tensor([tensor.nbytes for tensor in tensors])
        parcel, gathered = pack(tensors), []
        for rank, theirs in enumerate(self.sum_(sizes).tolist()):
            received = parcel if rank == self.rank else parcel.new_empty(sum(map(_padded, theirs)))
            gathered.append(unpack(self.broadcast_(received, rank), theirs, tensors))
        return gathered

    def poll(self, value: Any) -> list[Any]:
        """Every rank's value. They travel as JSON, since a pickle from another host could run code."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        return [json.loads(theirs.numpy().tobytes()) for (theirs,) in self.gather([text])]

    def call(self, collective: Callable[[], object]) -> None:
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


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Their bytes, on the first one's device."""
    places = [_padded(tensor.nbytes) for tensor in tensors]
    parcel = tensors[0].new_empty(sum(places), dtype=torch.uint8)
    for part, tensor in zip(parcel.split(places), tensors, strict=True):
        part[: tensor.nbytes].view(tensor.dtype).copy_(tensor.flatten())
    return parcel


def unpack(parcel: Tensor, sizes: Sequence[int], like: Sequence[Tensor]) -> list[Tensor]:
    parts = zip(parcel.split(list(map(_padded, sizes))), sizes, like, strict=True)
    return [
        part[:size].view(each.dtype).view(-1, *each.shape[1:]).to(each.device) for part, size, each in parts
    ]


def _padded(size: int) -> int:
    return size + -size % _ALIGN
