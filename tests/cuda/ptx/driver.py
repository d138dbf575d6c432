"""Takes the place of Triton's CUDA driver and launcher, so that `kernel[grid](...)` runs in the emulator."""

import ctypes
import operator
import re
import struct
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.cuda.ptx.datatypes import bits_of
from tests.cuda.ptx.launch import COUNTS, WARP, Launch, Memory
from tests.cuda.ptx.program import Program

COMPILED: dict[str, tuple[str, Any]] = {}  # by hash: the kernel's name, and Triton's CompiledKernel

_TRITON_RUN = JITFunction.run


def _runtime_values(value: Any, kind: Any) -> Iterator[tuple[Any, str]]:
    """Yield an argument's parts that are passed at run time, with Triton's names for their types."""
    if isinstance(kind, tuple):
        for pair in zip(value, kind, strict=True):
            yield from _runtime_values(*pair)
    elif kind != "constexpr":
        yield value, kind


def _marshal(arguments: dict[str, Any], signature: dict[str, Any]) -> tuple[list[int], list[Memory]]:
    """Return the bits of each parameter, and the tensors' whole storages."""
    words = []
    memories = {}
    for name, whole in arguments.items():
        for value, kind in _runtime_values(whole, signature[name]):
            if isinstance(value, torch.Tensor):
                if value.device.type != "cpu":
                    raise ValueError(f"the argument {name} is on {value.device}, not on the CPU")
                start = value.untyped_storage().data_ptr()
                size = value.untyped_storage().nbytes()
                if size:
                    data = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start))
                    memories[start] = Memory(start, data)
                words.append(value.data_ptr())
            elif kind in ("fp32", "fp64"):
                words.append(int.from_bytes(struct.pack("<f" if kind == "fp32" else "<d", value), "little"))
            elif re.fullmatch(r"[iu]\d+", kind):
                bits = bits_of(kind)
                lowest = -(1 << (bits - 1)) if kind[0] == "i" and bits > 1 else 0
                if not lowest <= operator.index(value) < lowest + (1 << bits):
                    raise OverflowError(f"the argument {name} is {value}, which does not fit {kind}")
                words.append(int(value))
            else:
                raise NotImplementedError(f"the emulator cannot pass the argument {name}, of type {kind}")
    return words, list(memories.values())


def install(capability: int) -> None:
    """From now on, kernels compile for this compute capability (86 is sm_86), and run here.

    Keep inputs small: looking for races takes 16 bytes for each byte of a tensor.
    """
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps a cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, WARP),
    )
    programs: dict[str, Program] = {}

    def run(kernel: JITFunction, *args: Any, grid: Any, warmup: bool = False, **keywords: Any) -> Any:
        compiled = _TRITON_RUN(kernel, *args, grid=grid, warmup=True, **keywords)
        name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        COMPILED[compiled.hash] = name, compiled
        if warmup:
            return compiled
        if compiled.hash not in programs:
            programs[compiled.hash] = Program(compiled.asm["ptx"])
        bound = kernel.signature.bind(
            *args, **{key: keywords[key] for key in keywords.keys() & kernel.arg_names}
        )
        bound.apply_defaults()
        grid = [*map(operator.index, grid(bound.arguments) if callable(grid) else grid), 1, 1][:3]
        if min(grid) < 0:
            raise ValueError(f"the grid of {name} is {grid}")
        words, tensors = _marshal(bound.arguments, compiled.src.signature)
        COUNTS[name]["launches"] += 1
        if all(grid):
            shared = compiled.metadata.shared
            with np.errstate(all="ignore"):
                Launch(name, programs[compiled.hash], grid, words, tensors, shared).run()
        return compiled

    triton.runtime.driver.set_active(driver)
    JITFunction.run = run
