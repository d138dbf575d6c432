"""Instructions for the tensor cores. One register of a warp holds an [8, 8] tile of 16-bit numbers."""

import numpy as np

from tests.cuda.ptx.datatypes import HALVES, Array, decode
from tests.cuda.ptx.launch import WARP, Launch
from tests.cuda.ptx.program import Instruction, elements, handles, require


@handles("ldmatrix stmatrix", "sync|aligned|m8n8|x[124]|trans|shared")
def _move_tiles(launch: Launch, instruction: Instruction) -> None:
    loading = instruction.opcode == "ldmatrix"
    registers, address = instruction.operands if loading else instruction.operands[::-1]
    threads = launch.active()
    addresses = launch.addresses(address)

    def arranged(words: Array) -> Array:
        tiles = words.view(np.uint16).reshape(-1, 8, 8)
        return np.ascontiguousarray(tiles.mT if "trans" in instruction.modifiers else tiles)

    for number, register in enumerate(elements(registers)):
        rows = threads[threads % WARP // 8 == number]  # eight lanes give the addresses of a tile's rows
        data, index = launch.locate("shared", addresses[rows], rows, 16, "read" if loading else "write")
        if loading:
            launch.write(register, launch.for_all_threads(arranged(data[index]).view(np.uint32).ravel()))
        else:
            data[index] = arranged(launch.read_bits(register, 32)[threads]).view(np.uint8).reshape(-1, 16)


def _tiles(launch: Launch, registers: str, kind: str) -> list[Array]:
    """Return [active warps, 8, 8] tiles for each register."""
    pairs = (launch.read(each, f"{kind}x2")[launch.active()] for each in elements(registers))
    return [each.reshape(-1, 8, 8).astype(np.float64) for each in pairs]


@handles("mma", "sync|aligned|m16n8k(8|16)|row|col")
def _warp_product(launch: Launch, instruction: Instruction) -> None:
    sum_kind, kind, *_ = instruction.types
    require(sum_kind == "f32" and kind in HALVES)
    targets, left, right, addends = instruction.operands
    left, right = _tiles(launch, left, kind), _tiles(launch, right, kind)
    addends = [launch.read(each, "f32") for each in elements(addends)]
    halves = [sum(left[half + 2 * step] @ tile.mT for step, tile in enumerate(right)) for half in (0, 1)]
    sums = launch.for_all_threads(np.hstack([each.reshape(-1, 2) for each in halves]))
    for target, column, addend in zip(elements(targets), sums.T, addends, strict=True):
        launch.write(target, column + addend, "f32")


def _described_matrix(launch: Launch, descriptor: str, rows: Array, transposed: bool, kind: str) -> Array:
    """Read [active warps, rows, 16] from shared memory, laid out and swizzled as a wgmma descriptor says."""
    leaders = launch.active()[::WARP]
    words = launch.read_bits(descriptor, 64)[leaders, None, None]

    def field(start: int, length: int) -> Array:
        return (words >> start & ((1 << length) - 1)).astype(np.int64)

    require(not field(49, 3).any())  # a base offset
    start, leading, stride = (16 * field(each, 14) for each in (0, 16, 32))
    swizzle = field(62, 2).flat[0]
    row_bytes = (16, 128, 64, 32)[swizzle]
    rows = rows[..., None]
    inner = np.arange(16)
    if not transposed:
        along = inner * 2 if swizzle else inner % 8 * 2 + inner // 8 * leading
        offsets = rows % 8 * row_bytes + rows // 8 * stride + along
    elif swizzle:
        run = row_bytes // 2
        offsets = rows % run * 2 + rows // run * leading + inner % 8 * row_bytes + inner // 8 * stride
    else:
        offsets = rows % 8 * 2 + rows // 8 * stride + inner % 8 * 16 + inner // 8 * leading
    addresses = start + offsets
    addresses ^= (addresses >> 7 & (row_bytes // 16 - 1)) << 4
    data, index = launch.locate("shared", addresses.ravel(), np.repeat(leaders, addresses[0].size), 2, "read")
    return decode(data[index].view(np.uint16), kind).reshape(addresses.shape).astype(np.float64)


@handles("wgmma", r"mma_async|fence|commit_group|wait_group|sync|aligned|m64n\d+k16")
def _warp_group_product(launch: Launch, instruction: Instruction) -> None:
    """The emulated product finishes at once, so wgmma's fences and waits do nothing."""
    if "mma_async" not in instruction.modifiers:
        return
    targets, left, right, accumulate, left_sign, right_sign, *transposed = instruction.operands
    targets = elements(targets)
    kind = instruction.kind
    require(instruction.types[0] == "f32" and kind in HALVES and left_sign == right_sign == "1")
    right = _described_matrix(launch, right, np.arange(2 * len(targets)), transposed[-1] == "1", kind)
    if left.startswith("{"):
        tiles = _tiles(launch, left, kind)
        left = np.block([[tiles[0], tiles[2]], [tiles[1], tiles[3]]])
    else:
        rows = np.arange(16) + 16 * (launch.active()[::WARP, None] // WARP % 4)
        left = _described_matrix(launch, left, rows, transposed[0] == "1", kind)
    product = left @ right.mT
    accumulate = launch.read_bits(accumulate, 1)
    for number, target in enumerate(targets):
        top = number // 2 % 2 * 8
        first = number // 4 * 8
        column = launch.for_all_threads(
            product[:, top : top + 8, first : first + 8].reshape(-1, 2)[:, number % 2]
        )
        launch.write(target, column + np.where(accumulate, launch.read(target, "f32"), 0), "f32")
