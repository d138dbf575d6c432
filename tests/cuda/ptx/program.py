"""Parses a kernel's PTX into instructions, each with the function that runs it."""

import re
from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tests.cuda.ptx.datatypes import Array, bits_of

if TYPE_CHECKING:
    from tests.cuda.ptx.launch import Launch

_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|f64|(f16|bf16|f32)(x2)?")


class UnknownInstruction(NotImplementedError):
    """The kernel may be right, but the emulator lacks one of its instructions, or this form of it."""


class Instruction(NamedTuple):
    """One PTX statement, of the form `@guard opcode.modifiers.types operands`."""

    guard: str | None
    opcode: str
    modifiers: list[str]
    types: list[str]
    operands: list[str]
    place: str  # in the Python source
    text: str
    handler: "Handler | None"

    @property
    def kind(self) -> str:
        return self.types[-1]


Handler = Callable[["Launch", Instruction], None]
_HANDLERS: dict[str, tuple[Handler, str]] = {}


def handles(opcodes: str, modifiers: str = "") -> Callable[[Handler], Handler]:
    """Register the function that runs these opcodes. It only gets modifiers that match the pattern `modifiers`."""

    def declare(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(opcodes.split(), (handler, modifiers)))
        return handler

    return declare


def require(supported: Any) -> None:
    """Refuse a form of an instruction that its handler would get wrong."""
    if not supported:
        raise UnknownInstruction


def elements(operand: str) -> list[str]:
    """Split a vector operand such as `{%r1, %r2}`. A scalar gives one element."""
    return [each.strip() for each in operand.strip("{} ").split(",")]


def parse_instruction(statement: str, place: str) -> Instruction:
    guard = None
    text = statement
    if statement.startswith("@"):
        guard, text = statement[1:].split(" ", 1)
    name, _, rest = text.partition(" ")
    opcode, *suffixes = name.replace("::cta", "").split(".")
    types = [each for each in suffixes if _TYPE.fullmatch(each)]
    modifiers = [each for each in suffixes if each not in types]
    operands = [each.strip() for each in re.findall(r"(?:\{.*?\}|\[.*?\]|[^,])+", rest)]
    handler, allowed = _HANDLERS.get(opcode, (None, ""))
    if not all(re.fullmatch(allowed, each) for each in modifiers):
        handler = None
    return Instruction(guard, opcode, modifiers, types, operands, place, text, handler)


class Program:
    """A kernel's PTX, parsed."""

    def __init__(self, ptx: str) -> None:
        files = {number: PurePath(path).name for number, path in re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)}
        ptx = re.sub(r"//.*", "", ptx).split(".section")[0]
        self.tables: dict[str, Array] = {}  # constants in global memory
        for name, size, listed in re.findall(r"\.global .*\.b8 (\S+)\[(\d+)\] = \{(.*)\}", ptx):
            values = [int(each, 0) for each in elements(listed)]
            self.tables[name] = np.array(values + [0] * (int(size) - len(values)), np.uint8)
        head, body = ptx[ptx.index(".entry") :].split("{", 1)
        self.parameters: list[str] = re.findall(r"\.param .*?(\w+_param_\d+)", head)
        self.block_size = int(re.search(r"\.(?:reqntid|maxntid) (\d+)", head)[1])
        self.code: list[Instruction] = []
        self.labels: dict[str, int] = {}
        self._widths: dict[str, int] = {}
        self._parse_body(body, files)
        self.targets = {self.labels[each.operands[0]] for each in self.code if each.opcode == "bra"}

    def _parse_body(self, body: str, files: dict[str, str]) -> None:
        body = re.sub(r"\.loc\s+(\d+) (\d+).*", r".loc \1 \2;", body)  # these end without a semicolon
        body = re.sub(r"\.(file|pragma).*", "", body)
        place = "?"
        for statement in body.split(";"):
            statement = " ".join(statement.split()).lstrip("{} ")
            while label := re.match(r"([$\w]+):(?!:)", statement):
                self.labels[label[1]] = len(self.code)
                statement = statement[label.end() :].lstrip("{} ")
            if source := re.match(r"\.loc (\d+) (\d+)", statement):
                place = f"{files.get(source[1], '?')}:{source[2]}"
            elif declared := re.match(r"\.reg ?\.(\w+) (.*)", statement):
                for name in elements(declared[2]):
                    self._widths[name.split("<")[0]] = 1 if declared[1] == "pred" else bits_of(declared[1])
            elif statement and not statement.startswith(".local"):
                self.code.append(parse_instruction(statement, place))

    def width(self, register: str) -> int | None:
        """Return the bits in a register, which is 1 for a predicate, or None if it is not declared."""
        return self._widths.get(register) or self._widths.get(register.rstrip("0123456789"))
