"""Instructions that load, store and atomically update memory."""

import numpy as np

from tests.cuda.ptx.arithmetic import ELEMENTWISE
from tests.cuda.ptx.datatypes import SIGNED, UNSIGNED, Array, bits_of, is_float
from tests.cuda.ptx.launch import COUNTS, WARP, Launch
from tests.cuda.ptx.program import Instruction, elements, handles, require

_ACCESS = (
    r"global|shared|local|v[248]|nc|volatile|c[agsv]|w[bt]|L1::\w+"
    r"|relaxed|acquire|release|acq_rel|cta|gpu|sys"
)


def _access(
    launch: Launch, instruction: Instruction, address: str, count: int, use: str
) -> tuple[Array, Array]:
    """Locate `count` values for each active thread."""
    space = next((each for each in instruction.modifiers if each in ("global", "shared", "local")), None)
    require(space)
    threads = launch.active()
    addresses = launch.addresses(address)[threads]
    if space == "global":
        sectors = np.unique((threads // WARP << 44) + (addresses >> 5))
        COUNTS[launch.name][f"{instruction.opcode}_sectors"] += len(sectors)
    return launch.locate(space, addresses, threads, count * bits_of(instruction.kind) // 8, use)


@handles("ld", f"param|{_ACCESS}")
def _load(launch: Launch, instruction: Instruction) -> None:
    targets = elements(instruction.operands[0])
    address = instruction.operands[1]
    bits = bits_of(instruction.kind)
    if "param" in instruction.modifiers:
        value = launch.parameters.get(address.strip("[]"))
        require(value is not None)
        values = np.full((launch.size, 1), value & ((1 << bits) - 1), UNSIGNED[bits])
    else:
        data, index = _access(launch, instruction, address, len(targets), "read")
        values = launch.for_all_threads(data[index].view(UNSIGNED[bits]))
    if instruction.kind[0] == "s":
        values = values.view(SIGNED[bits])
    for target, column in zip(targets, values.T, strict=True):
        launch.write(target, column)


@handles("st", _ACCESS)
def _store(launch: Launch, instruction: Instruction) -> None:
    address = instruction.operands[0]
    sources = elements(instruction.operands[1])
    bits = bits_of(instruction.kind)
    data, index = _access(launch, instruction, address, len(sources), "write")
    values = np.stack([launch.read_bits(each, bits)[launch.active()] for each in sources], 1)
    data[index] = values.view(np.uint8)
    kept = data[index].view(values.dtype)
    if (kept != values).any():
        space = "shared" if data is launch.shared.data else "global"
        gap = np.abs(kept.astype(np.int64) - values)
        launch.note(f"{space} stores of different values to one address, by up to {gap.max():.0f} ulp")


@handles("atom red", f"add|min|max|and|or|xor|{_ACCESS}")
def _atomic(launch: Launch, instruction: Instruction) -> None:
    """Threads that share an address take turns, in their order."""
    *targets, address, sources = instruction.operands
    kind = instruction.kind
    sources = elements(sources)
    require(not is_float(kind) or kind in ("f32", "f64"))
    combine = next(ELEMENTWISE[each] for each in instruction.modifiers if each in ELEMENTWISE)
    data, index = _access(launch, instruction, address, len(sources), "atomic")
    values = np.stack([launch.read(each, kind)[launch.active()] for each in sources], 1)
    order = np.argsort(index[:, 0], kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(index[order, 0], index[order, 0])
    before = np.empty_like(values)
    for turn in range(turns.max() + 1):
        rows = order[turns == turn]
        before[rows] = data[index[rows]].view(values.dtype)
        data[index[rows]] = combine(before[rows], values[rows]).view(np.uint8)
    if targets:
        for target, column in zip(elements(targets[0]), launch.for_all_threads(before).T, strict=True):
            launch.write(target, column, kind)
