"""A multiresolution hash grid, and the two small networks behind it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nerfkit.compute.buffers import huge_zeros
from nerfkit.host.limits import require_memory

from .kernels.types import TUNED, HashNet, HashShape

_FIRST_FEATURES = 1e-4  # at most, so that the field starts even
_ROWS_AT_ONCE = 1 << 14
_BYTES_PER_FEATURE = 12  # with its gradient, and a copy as it is made or saved
# 2^32 over the plastic number and its square, which spread a lattice evenly.
_MULTIPLIERS = (0xC13FA9A9, 0x91E10DA5)


class HashField(nn.Module):
    """The table and the networks' weights, which are empty until they are `laid_out` for a box, or loaded."""

    scales: Tensor
    hashing: Tensor

    def __init__(self, shape: HashShape = TUNED) -> None:
        super().__init__()
        self.shape = shape
        self.table = nn.Parameter(torch.zeros(0, shape.features))
        self.weights = nn.Parameter(torch.zeros(shape.layer_starts[-1]))
        self.register_buffer("scales", torch.ones(shape.levels))
        self.register_buffer("hashing", torch.zeros(shape.levels, 5, dtype=torch.int32))

    @classmethod
    def laid_out(
        cls, box: np.ndarray, coarsest: float, finest: float, bits: int, seed: int, shape: HashShape = TUNED
    ) -> "HashField":
        """Make a field for a box, whose levels' cubes range between these sides, each with at most 2^`bits` entries."""
        field = cls(shape)
        scales = 1 / np.geomspace(coarsest, min(finest, coarsest / 2), shape.levels)
        rows = []
        entries = 0
        for scale in scales:
            multipliers, level_bits = _hash(box * scale, bits)
            rows.append([*multipliers, 32 - level_bits, entries])
            entries += 1 << level_bits
        require_memory(_BYTES_PER_FEATURE * entries * shape.features, "this hash table", "Lower hash_bits")
        field.scales = torch.from_numpy(scales).float()
        field.hashing = torch.from_numpy(np.array(rows, np.int64).astype(np.int32))
        field.table = nn.Parameter(huge_zeros(entries, shape.features))
        field.randomise(seed)
        return field

    @torch.no_grad()
    def randomise(self, seed: int) -> None:
        """Initialise the parameters, which gives an even density and a grey colour."""
        random = np.random.default_rng(seed)
        for rows in self.table.split(_ROWS_AT_ONCE):
            rows.copy_(torch.from_numpy((random.random(rows.shape, np.float32) * 2 - 1) * _FIRST_FEATURES))
        layers = [
            random.uniform(-1, 1, math.prod(sizes)) * math.sqrt(6 / sum(sizes)) for sizes in self.shape.layers
        ]
        self.weights.copy_(torch.from_numpy(np.concatenate(layers)))

    def net(self) -> HashNet:
        return HashNet(self.table, self.weights, self.scales, self.hashing)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Take the table's size from `state`. The kernels trust `hashing`, so it is checked here."""
        names = "table", "weights", "scales", "hashing"
        table, weights, scales, hashing = (state.get(prefix + name, getattr(self, name)) for name in names)
        if hashing.dtype != torch.int32 or {table.dtype, weights.dtype, scales.dtype} != {torch.float32}:
            raise ValueError("the hash grid's tensors are of the wrong type")
        if table.shape[1:] != self.table.shape[1:] or hashing.shape != self.hashing.shape:
            raise ValueError("the hash grid has other levels or features")
        for *_, shift, first in hashing.tolist():
            if not (0 < shift < 32 and 0 <= first <= len(table) - (1 << 32 - shift)):
                raise ValueError("a level of the hash grid lies outside its table")
        if self.table.is_meta:  # the state's own tensor is about to become the table
            self.table = nn.Parameter(huge_zeros(*table.shape))
            state[prefix + "table"] = self.table.detach().copy_(table)
        elif len(table) != len(self.table):  # it stays the same Parameter, which an optimiser may hold
            self.table.data = huge_zeros(*table.shape).to(self.table.device)
            self.table.grad = None
        super()._load_from_state_dict(state, prefix, *rest)


def _hash(cubes: np.ndarray, max_bits: int) -> tuple[list[int], int]:
    """Return the multipliers and the bits of a level with this many lattice cubes along each axis."""
    # Corner (i, j, k) is at (j + k - i, i + k - j, i + j - k) half cubes. If the box is small enough, those
    # are counted off row by row, and nothing collides. An odd row and an even layer make every count even.
    x, y, z = (2 * math.ceil(count) + 4 for count in cubes)
    row, layer = x + 1, (x + 1) * y
    bits = (layer * z // 2).bit_length()
    strides = (row + layer - 1) // 2, (layer + 1 - row) // 2, (row + 1 - layer) // 2
    if bits > max_bits:  # neighbours along i stay neighbours, and so often share a cache line
        return [1 << 32 - max_bits, *_MULTIPLIERS], max_bits
    return [stride << 32 - bits for stride in strides], bits
