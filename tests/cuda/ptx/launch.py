"""One launch of a kernel: its threads, registers and memories, and the loop that steps through its instructions.

Each thread of the grid is one element of a numpy array, so a register is one array.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from tests.cuda.ptx.datatypes import UNSIGNED, Array, bits_of, decode, encode, is_float
from tests.cuda.ptx.program import Instruction, Program, UnknownInstruction, require

# By kernel: "launches", each opcode once for each warp that reached it, and the 32-byte sectors of global
# memory that the warps touched, as "ld_sectors", "st_sectors" and so on.
COUNTS: defaultdict[str, Counter[str]] = defaultdict(Counter)
NOTES: Counter[str] = Counter()  # races and other suspect events, which do not stop a kernel

WARP = 32
_SHARED_START = 1024  # as on a card, where the first kilobyte is reserved
_LOCAL_BYTES = 512  # for each thread
_UNWRITTEN = 0xDEADBEEF  # what a register holds at first
_MAX_STEPS = 3_000_000
_FINISHED = 1 << 30  # the position of a thread that has returned
_COLLECTIVES = {"bar", "barrier", "shfl", "redux", "mma", "ldmatrix", "stmatrix", "wgmma"}


class Fault(Exception):
    """The kernel is wrong: a bad address, a deadlock or an endless loop."""


class Memory:
    """A range of bytes. To find races, it records which warp last wrote and read each byte, and in which epoch.

    A block's epoch is the number of barriers that it has passed.
    """

    NOBODY, SEVERAL = -1, -2

    def __init__(self, start: int, data: Array) -> None:
        self.start = start
        self.data = data
        self._history: Array | None = None

    def record_access(self, index: Array, warps: Array, epochs: Array, block_warps: int, write: bool) -> bool:
        """Record a read or a write, and return whether it races with another warp's write or read."""
        if self._history is None:
            self._history = np.full((4, len(self.data)), self.NOBODY, np.int32)
        writer, written_at, reader, read_at = self._history
        warps, epochs = (np.broadcast_to(each[:, None], index.shape) for each in (warps, epochs))
        others, when = (reader[index], read_at[index]) if write else (writer[index], written_at[index])
        other_block = (others >= 0) & (others // block_warps != warps // block_warps)
        clashes = (others != self.NOBODY) & (others != warps) & ((when == epochs) | other_block)
        if write:
            writer[index] = warps
            written_at[index] = epochs
        else:
            several = (reader[index] != self.NOBODY) & (reader[index] != warps) & (read_at[index] == epochs)
            reader[index] = warps
            read_at[index] = epochs
            reader[index[several | (reader[index] != warps)]] = self.SEVERAL
        return bool(clashes.any())


class Launch:
    """All the threads of one grid, with their registers and memories."""

    def __init__(
        self,
        name: str,
        program: Program,
        grid: Sequence[int],
        arguments: list[int],
        tensors: list[Memory],
        shared_bytes: int,
    ) -> None:
        self.name = name
        self.program = program
        across, down, deep = grid
        blocks = across * down * deep
        self.size = blocks * program.block_size
        self.threads = np.arange(self.size)
        self.blocks = self.threads // program.block_size
        special = {
            "%tid.x": self.threads % program.block_size,
            "%ntid.x": program.block_size,
            "%laneid": self.threads % WARP,
            "%ctaid.x": self.blocks % across,
            "%ctaid.y": self.blocks // across % down,
            "%ctaid.z": self.blocks // (across * down),
            "%nctaid.x": across,
            "%nctaid.y": down,
            "%nctaid.z": deep,
        }
        self.registers = {key: np.full(self.size, value, np.uint32) for key, value in special.items()}
        self.constants: dict[tuple[str, int], Array] = {}
        self.carry = np.zeros(self.size, np.uint64)
        self.mask: Array | None = None  # the threads that run this instruction; None is all of them
        self.place = "?"

        # Triton appends pointers to scratch memory, which stay null.
        self.parameters = dict.fromkeys(program.parameters, 0)
        self.parameters.update(zip(program.parameters, arguments, strict=False))
        self.symbols = {"global_smem": _SHARED_START, "__local_depot0": 0}
        self.globals = list(tensors)
        start = 4096
        for symbol, table in program.tables.items():
            self.symbols[symbol] = start
            self.globals.append(Memory(start, table))
            start += (len(table) // 4096 + 1) * 4096
        self.shared_end = _SHARED_START + shared_bytes
        self.shared_stride = -(-self.shared_end // 1024) * 1024
        self.shared = Memory(0, np.full(blocks * self.shared_stride, 0xFF, np.uint8))  # NaNs at first
        self.local = Memory(0, np.zeros(self.size * _LOCAL_BYTES, np.uint8))
        self.epochs = np.zeros(blocks, np.int32)  # how many barriers each block has passed

    def active(self) -> Array:
        """Return the indices of the threads that run the current instruction."""
        return self.threads if self.mask is None else np.flatnonzero(self.mask)

    def note(self, event: str) -> None:
        NOTES[f"{self.name} at {self.place}: {event}"] += 1

    def read_bits(self, operand: str, bits: int) -> Array:
        """Return an operand's bits in each thread: unsigned integers, or booleans if `bits` is 1."""
        values = self.registers.get(operand)
        if values is not None:
            return values if bits == 1 else values.astype(UNSIGNED[bits], copy=False)
        if operand.startswith("!"):
            return ~self.read_bits(operand[1:], 1)
        if (operand, bits) not in self.constants:
            value = self._constant(operand) & ((1 << bits) - 1)
            self.constants[operand, bits] = np.full(self.size, value, UNSIGNED.get(bits, bool))
        return self.constants[operand, bits]

    def _constant(self, operand: str) -> int:
        if self.program.width(operand):
            return _UNWRITTEN
        if operand in self.symbols:
            return self.symbols[operand]
        require(operand[0] in "-0123456789")  # not a special register or a symbol that is lacking here
        return int(operand[2:], 16) if operand[:2].lower() in ("0f", "0d") else int(operand.rstrip("U"), 0)

    def read(self, operand: str, kind: str) -> Array:
        return (
            self.read_bits(operand, 1)
            if kind == "pred"
            else decode(self.read_bits(operand, bits_of(kind)), kind)
        )

    def inputs(self, instruction: Instruction) -> list[Array]:
        """Read all the operands after the first, in the instruction's type."""
        return [self.read(each, instruction.kind) for each in instruction.operands[1:]]

    def write(self, register: str, values: Array, kind: str = "bits") -> None:
        """Set a register in the active threads. Floats are rounded to `kind`; integers are cut or extended to fit."""
        if register == "_":
            return
        bits = self.program.width(register)
        require(bits)
        values = encode(values, kind) if is_float(kind) else values
        values = np.ascontiguousarray(values, UNSIGNED.get(bits, bool))
        if self.mask is not None:
            values = np.where(self.mask, values, self.read_bits(register, bits))
        self.registers[register] = values

    def write_result(self, instruction: Instruction, values: Array) -> None:
        """Write the first operand, in the instruction's type."""
        self.write(instruction.operands[0], values, instruction.kind)

    def for_all_threads(self, values: Array) -> Array:
        """Expand a row for each active thread to a row for every thread, with zeros for the others."""
        rows = np.zeros((self.size, *values.shape[1:]), values.dtype)
        rows[self.active()] = values
        return rows

    def addresses(self, operand: str) -> Array:
        """Evaluate `[base+offset]` in each thread."""
        base, _, offset = operand.strip("[] ").replace(" ", "").partition("+")
        bits = self.program.width(base) or 64
        return (self.read_bits(base, bits) + self.read_bits(offset or "0", bits)).astype(np.int64)

    def locate(
        self, space: str, addresses: Array, threads: Array, size: int, use: str
    ) -> tuple[Array, Array]:
        """Check a "read", "write" or "atomic" access. Return the memory's bytes, and [threads, size] indices."""
        if (addresses % size).any():
            raise Fault(f"misaligned {use} of {size} bytes of {space} memory")
        if space == "shared":
            memory = self.shared
            start = _SHARED_START
            end = self.shared_end
            offsets = addresses + self.blocks[threads] * self.shared_stride
        elif space == "local":
            memory = self.local
            start = 0
            end = _LOCAL_BYTES
            offsets = addresses + threads * _LOCAL_BYTES
        else:
            holders = (each for each in self.globals if 0 <= addresses[0] - each.start < len(each.data))
            if (memory := next(holders, None)) is None:
                raise Fault(f"global {use} out of bounds, at {addresses[0]:#x}, which is in no argument")
            start = memory.start
            end = memory.start + len(memory.data)
            offsets = addresses - memory.start
        low, high = addresses.min(), addresses.max() + size
        if low < start or high > end:
            raise Fault(
                f"{space} {use} out of bounds, bytes {low - start} to {high - start} of {end - start}"
            )
        index = offsets[:, None] + np.arange(size)
        if space != "local" and use != "atomic":
            epochs = self.epochs[self.blocks[threads]]
            write = use == "write"
            if memory.record_access(index, threads // WARP, epochs, self.program.block_size // WARP, write):
                self.note(f"{space} {'write-after-read' if write else 'read-after-write'} race")
        return memory.data, index

    def run(self) -> None:
        """Run the kernel. The threads that are furthest behind go first, so that those that diverged meet again."""
        program = self.program
        counts = COUNTS[self.name]
        steps = 0
        positions = np.zeros(self.size, np.int64)
        waiting = np.zeros(self.size, bool)
        while (at := int(np.where(waiting, _FINISHED, positions).min())) != _FINISHED:
            group = positions == at
            waiting &= ~group
            everyone = group.all()
            warps = int(group.reshape(-1, WARP).any(1).sum())
            while True:  # up to the next branch or label
                instruction = program.code[at]
                counts[instruction.opcode] += warps
                steps += 1
                if steps > _MAX_STEPS:
                    raise Fault(f"{self.name} at {instruction.place}: no end after {_MAX_STEPS} steps")
                if not everyone and instruction.opcode in _COLLECTIVES and instruction.guard is None:
                    early = group & ~self._all_arrived(instruction, group | (positions == _FINISHED))
                    positions[early] = at
                    waiting[early] = True
                    group = group & ~early
                    if not group.any():
                        break
                self.mask = None if everyone else group
                if instruction.guard:
                    self.mask = group & self.read_bits(instruction.guard, 1)
                at += 1
                if instruction.opcode in ("bra", "ret", "exit"):
                    target = program.labels[instruction.operands[0]] if instruction.operands else _FINISHED
                    positions[group] = at
                    positions[self.active()] = target
                    break
                if self.mask is None or self.mask.any():
                    self._execute(instruction)
                if at in program.targets:
                    positions[group] = at
                    break
        if waiting.any():
            stuck = program.code[positions[waiting][0]]
            raise Fault(f"{self.name} at {stuck.place}: deadlock: {stuck.text}")

    def _all_arrived(self, instruction: Instruction, arrived: Array) -> Array:
        """Return a mask of the threads whose whole warp has arrived, or whose whole block has, for a barrier."""
        barrier = instruction.opcode in ("bar", "barrier") and "warp" not in instruction.modifiers
        team = self.program.block_size if barrier else WARP
        return np.repeat(arrived.reshape(-1, team).all(1), team)

    def _execute(self, instruction: Instruction) -> None:
        self.place = instruction.place
        text = instruction.text
        try:
            require(instruction.handler)
            instruction.handler(self, instruction)
        except Fault as fault:
            raise Fault(f"{self.name} at {self.place}: {fault}: {text}") from None
        except UnknownInstruction:
            raise UnknownInstruction(f"{self.name} at {self.place}: unknown instruction: {text}") from None
        except Exception as error:
            raise RuntimeError(f"{self.name} at {self.place}: the emulator failed on: {text}") from error
