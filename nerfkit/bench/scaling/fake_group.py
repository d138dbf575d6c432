"""A rank that does all its own work and sends nothing, so that compute can be timed apart from the link."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nerfkit.host.process_group import ProcessGroup, pack, unpack
from nerfkit.kernels import synchronize


@dataclass
class FakeProcessGroup(ProcessGroup):
    """It takes the others to have found what it did, and counts what it would have sent."""

    reductions: int = 0
    reduced_bytes: int = 0
    gathers: int = 0
    gathered_bytes: int = 0
    met_at: float | None = None  # when it first needed the others, since this was cleared

    def sum_(self, tensor: Tensor) -> Tensor:
        return self.max_(tensor).mul_(self.size)

    def max_(self, tensor: Tensor) -> Tensor:
        self.meet(tensor.device)
        self.reductions, self.reduced_bytes = self.reductions + 1, self.reduced_bytes + tensor.nbytes
        return tensor

    def gather(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        self.meet(tensors[0].device)
        self.gathers += 1
        self.gathered_bytes += sum(each.nbytes for each in tensors)
        # Packing and unpacking are this rank's own work, so they are done.
        parcel, sizes = pack(tensors), [each.nbytes for each in tensors]
        return [
            unpack(parcel if rank == self.rank else parcel.clone(), sizes, tensors)
            for rank in range(self.size)
        ]

    def meet(self, device: torch.device) -> None:
        if self.met_at is None:
            synchronize(device)
            self.met_at = time.perf_counter()
