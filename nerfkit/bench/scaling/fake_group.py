"""A rank that does all its own work and sends nothing, so that compute can be timed apart from the link."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nerfkit.compute.devices import synchronize
from nerfkit.host.process_group import ProcessGroup, pack, unpack


@dataclass
class FakeProcessGroup(ProcessGroup):
    """Assumes that the other ranks computed the same values, and counts what it would have sent."""

    reductions: int = 0
    reduced_bytes: int = 0
    gathers: int = 0
    gathered_bytes: int = 0
    exchanges: int = 0  # among the gathers
    first_collective_at: float | None = None  # the time of the first one since this was cleared

    def sum_(self, tensor: Tensor) -> Tensor:
        return self.max_(tensor).mul_(self.size)

    def sum_later(self, tensor: Tensor) -> None:
        self._mark(tensor.device)
        super().sum_later(tensor)

    def join_later(self, tensor: Tensor) -> None:
        """The other ranks' rows stay 0."""
        self.sum_later(tensor.clone())

    def max_(self, tensor: Tensor) -> Tensor:
        self._mark(tensor.device)
        self.reductions += 1
        self.reduced_bytes += tensor.nbytes
        return tensor

    def gather(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        self._mark(tensors[0].device)
        self.gathers += 1
        sizes = [each.nbytes for each in tensors]
        self.gathered_bytes += sum(sizes)
        flat = pack(tensors)  # packing and unpacking are this rank's own work, so they are timed
        copies = (flat if rank == self.rank else flat.clone() for rank in range(self.size))
        return [unpack(each, sizes, tensors) for each in copies]

    def _broadcast_each(self, buffers: Sequence[Tensor]) -> None:
        own = buffers[self.rank]
        self._mark(own.device)
        self.gathers += 1
        self.exchanges += 1
        self.gathered_bytes += own.nbytes
        for each in buffers:
            each.copy_(own)

    def _mark(self, device: torch.device) -> None:
        if self.first_collective_at is None:
            synchronize(device)
            self.first_collective_at = time.perf_counter()
