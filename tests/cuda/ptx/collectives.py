"""Instructions by which threads wait for each other and exchange values."""

import numpy as np

from tests.cuda.ptx.arithmetic import ELEMENTWISE
from tests.cuda.ptx.launch import WARP, Launch
from tests.cuda.ptx.program import Instruction, handles, require


@handles("bar barrier", "sync|warp|cta|aligned")
def _barrier(launch: Launch, instruction: Instruction) -> None:
    require(len(instruction.operands) == 1)  # not one for a part of the block
    if "warp" not in instruction.modifiers:
        launch.epochs[np.unique(launch.blocks[launch.active()])] += 1


@handles("fence", ".*")
def _fence(launch: Launch, instruction: Instruction) -> None:
    """Do nothing, since every thread sees an emulated write at once."""


@handles("shfl", "sync|bfly|idx|up|down")
def _shuffle(launch: Launch, instruction: Instruction) -> None:
    target, source, distance, clamp, _ = instruction.operands
    mode = instruction.modifiers[1]
    lanes = launch.threads % WARP
    require(clamp in (("0", "0x0") if mode == "up" else ("31", "0x1f")))
    distance = launch.read_bits(distance, 32).astype(np.int64) & 31
    by_mode = {"bfly": lanes ^ distance, "idx": distance, "up": lanes - distance, "down": lanes + distance}
    others = by_mode[mode]
    others = np.where((others < 0) | (others >= WARP), lanes, others)
    launch.write(target, launch.read_bits(source, 32)[launch.threads - lanes + others])


@handles("redux", "sync|add|min|max|and|or|xor")
def _reduce(launch: Launch, instruction: Instruction) -> None:
    _, source, members = instruction.operands
    require((launch.read_bits(members, 32)[launch.active()] == 0xFFFFFFFF).all())
    values = launch.read(source, instruction.kind).reshape(-1, WARP)
    launch.write_result(instruction, np.repeat(ELEMENTWISE[instruction.modifiers[1]].reduce(values, 1), WARP))
