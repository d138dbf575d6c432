"""What the kernels need on the card to trace rays: the network, the grid and the dials.

R  rays
"""

from types import ModuleType

import torch
from torch import Tensor

from nerfkit.kernels.cuda.hashgrid import choosing, compositing, encoding, layout, marching, network, unfused
from nerfkit.kernels.cuda.hashgrid.choosing import Chosen
from nerfkit.kernels.cuda.replay import Dials, rung
from nerfkit.kernels.hash_types import HashNet, Marching, Shots, Targets

_MOST_SLOTS = 1 << 26  # for the steps of the rays in flight


class Stage:
    def __init__(self, net: HashNet, dtype: torch.dtype) -> None:
        self.net, self.dtype, self.device = HashNet(*(part.detach() for part in net)), dtype, net.table.device
        self.network = network_for(self.device)
        self.whole = Dials(self.device, torch.int64, layout.WHOLE_DIALS)
        self.real = Dials(self.device, torch.float32, layout.REAL_DIALS)
        self.cells, self.slots = torch.empty(0, device=self.device), (0, 0)

    @property
    def dials(self) -> tuple[Tensor, Tensor]:
        return self.whole.values, self.real.values

    @property
    def most_rays(self) -> int:
        return max(int(layout.RAY_BLOCK), 1 << (_MOST_SLOTS // self.slots[0]).bit_length() - 1)

    def enter(self, cells: Tensor, course: Marching) -> bool:
        """Returns whether graphs that were captured before still serve."""
        steps = marching.most_steps(cells.shape, course)
        slots = 1 << steps.bit_length(), choosing.most_kept(course, steps)
        is_same = (cells.shape, slots) == (self.cells.shape, self.slots)
        self.cells = (
            self.cells.copy_(cells) if is_same else cells.clone(memory_format=torch.contiguous_format)
        )
        self.slots, self.marching = slots, course
        self.whole.set(*enumerate(cells.shape, int(layout.SIZES)))
        self.real.set(
            *enumerate(course[1:8], int(layout.SIDE)),
            (layout.RADIUS, course.radius),
            *enumerate((*course.low, *course.centre), int(layout.LOW)),
        )
        return is_same

    def choose(self, shots: Tensor) -> tuple[Tensor, Tensor, Chosen]:
        """The paths, the encoded views, and the samples that count."""
        paths, views = marching.plan(shots, *self.dials)
        marched = marching.march(paths, self.cells, *self.dials, self.slots[0])
        return (
            paths,
            views,
            choosing.choose(self.net, shots, paths, marched, self.real.values, self.slots[1], self.dtype),
        )

    def render(self, shots: Shots) -> tuple[Tensor, int, int]:
        """[R, 5], and the samples evaluated and kept. It asks the card how many there are, so no ray is dropped."""
        count = len(shots.origins)
        table = as_table(shots, None, rung(count, int(layout.RAY_BLOCK)))
        self.whole.set((layout.COUNT, count))
        paths, views, chosen = self.choose(table)
        evaluated, kept = torch.stack([chosen.evaluated.sum(), chosen.counts.sum()]).tolist()
        points, total, _ = choosing.pack(paths, chosen, rung(kept, int(layout.SAMPLE_BLOCK)))
        features = encoding.encode(self.net, points, total, self.dtype)
        outputs = self.network.forward(self.net.weights, features, points, views, total)
        return compositing.forward(table, chosen, outputs)[:count], evaluated, kept

    def logits(self, points: Tensor) -> Tensor:
        padded, total = as_points(points)
        features = encoding.encode(self.net, padded, total, self.dtype)
        views = padded.new_zeros(1, int(layout.VIEW))
        return self.network.forward(self.net.weights, features, padded, views, total)[: len(points), 3]


def network_for(device: torch.device) -> ModuleType:
    return unfused if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8 else network


def as_table(shots: Shots, targets: Targets | None, rows: int) -> Tensor:
    """[rows, ROW], padded with zeros."""
    filled = torch.column_stack(
        [*shots, *([targets.colours, targets.counted, targets.tiles] if targets else [])]
    )
    return torch.nn.functional.pad(
        filled.float(), (0, int(layout.ROW) - filled.shape[1], 0, rows - len(filled))
    )


def as_points(points: Tensor) -> tuple[Tensor, Tensor]:
    """[N, 3] or [N, 4] -> a padded table, and its [1] total."""
    padding = 0, 4 - points.shape[1], 0, rung(len(points), int(layout.SAMPLE_BLOCK)) - len(points)
    return torch.nn.functional.pad(points, padding), torch.full((1,), len(points), device=points.device).int()
