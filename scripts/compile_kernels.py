"""Compile every Triton kernel for some cards, without one, and print each one's registers and spills.

Both models take a step on tensors that have no memory, and each launch is compiled in its place. So what is compiled is
what a card would be given. The exit status is 1 if a kernel fails to compile, or no step launches it.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from nerfkit.host.team import Team
from nerfkit.kernels.classic_types import Batch, Window
from nerfkit.kernels.cuda.checks import hashgrid, steps
from nerfkit.kernels.cuda.checks.trial import Trial, ragged_cells
from nerfkit.kernels.cuda.classic.encoding import encode
from nerfkit.kernels.cuda.hashgrid import network, stage, unfused
from nerfkit.kernels.cuda.hashgrid.tracer import CardTracer
from nerfkit.kernels.cuda.language import KERNELS
from nerfkit.kernels.cuda.replay import Late
from nerfkit.kernels.devices import DTYPES
from nerfkit.kernels.hash_types import FEATURES, WEIGHTS, Draw, Ledger, Rates
from nerfkit.kernels.room import Room
from nerfkit.kernels.types import Work

# What `--precision auto` picks, and the shared memory that a block may have.
CARDS = {75: ("fp16", 64 << 10), 80: ("bf16", 163 << 10), 86: ("bf16", 99 << 10), 90: ("bf16", 227 << 10)}


def take_steps(dtype: torch.dtype) -> None:
    trial = Trial(torch.device("meta"), dtype, 0, 64, 128)
    net, cells = trial.card(hashgrid.rough_net()), trial.card(ragged_cells())
    tracer = CardTracer(net, dtype, Room(4096, 1 << 20), Team(), sys.exit)
    tracer.enter(cells, hashgrid.STRAIGHT)
    moments = net.table.new_zeros(len(net.table), 2, FEATURES), net.weights.new_zeros(2, WEIGHTS)
    ledger = Ledger(*moments, cells.byte(), torch.zeros(3, 6))
    with mock.patch.object(Late, "exchange", lambda _, figures, **note: ([1.0] * len(figures), note, True)):
        tracer.learn(hashgrid.random_source(), ledger, Draw(0, 4096, 0.3), Rates(1.0, 1.0), Work())
        steps.classic_case(trial)[2].learn([Batch(Window(0, 0, 0, 99, 99, 0), (0, 0))], 0, 1.0, 1.0, Work())
    encode(torch.zeros(64, 3, device="meta", requires_grad=True), 10).sum().backward()


@contextlib.contextmanager
def compiling_for(capability: int, keep: Callable[[JITFunction, Any], None]) -> Iterator[None]:
    """Triton's own launch path, with a driver that only names the card."""
    driver, run = mock.Mock(), JITFunction.run
    driver.get_current_device.return_value = capability  # Triton keeps a cache for each device
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)

    def compile_instead(kernel: JITFunction, *arguments: Any, **options: Any) -> None:
        keep(kernel, run(kernel, *arguments, **options | {"warmup": True}))

    triton.runtime.driver.set_active(driver)
    networks = mock.patch.object(stage, "network_for", lambda _: network if capability >= 80 else unfused)
    with mock.patch.object(JITFunction, "run", compile_instead), networks:
        yield


def usage(compiled: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        resources = subprocess.run(
            [tool, "-res-usage", file.name], capture_output=True, text=True, check=True
        ).stdout
    registers, stack = (int(re.findall(rf"\b{name}:(\d+)", resources)[-1]) for name in ("REG", "STACK"))
    ptx = compiled.asm["ptx"]
    # The exact sine keeps a small array on the stack. The rest of the stack is spilled registers.
    arrays = sum(map(int, re.findall(r"\.local .*\[(\d+)\]", ptx)))
    return {
        "registers": registers,
        "spilled_bytes": max(0, stack - arrays - -arrays % 8),
        "shared_bytes": compiled.metadata.shared,
        "tensor_cores": "mma" in ptx,
    }


def name_of(kernel: JITFunction) -> str:
    return f"{kernel.__module__.removeprefix('nerfkit.kernels.cuda.')}.{kernel.__name__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cards", type=int, nargs="+", choices=CARDS, default=list(CARDS), help="compute capabilities"
    )
    parser.add_argument("--precision", choices=DTYPES, help="by default, what auto picks on each")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each")
    arguments, faults = parser.parse_args(), []
    for card in arguments.cards:
        precision, found = arguments.precision or CARDS[card][0], {}
        with compiling_for(
            card, lambda kernel, code, found=found: found.setdefault(code.hash, (name_of(kernel), code))
        ):
            take_steps(DTYPES[precision])
        for name, compiled in found.values():
            row = {"card": f"sm_{card}", "precision": precision, "kernel": name, **usage(compiled)}
            line = "{card} {precision} {kernel:32} {registers:3} registers, {spilled_bytes:5} B spilled"
            print(
                json.dumps(row)
                if arguments.json
                else line.format(**row) + ", tensor cores" * row["tensor_cores"]
            )
            faults += [f"{name} needs more shared memory than sm_{card} has"] * (
                row["shared_bytes"] > CARDS[card][1]
            )
        idle = set(map(name_of, KERNELS)) - {name for name, _ in found.values()}
        faults += [f"no step launched {name}" for name in idle if card >= 80 or ".network." not in name]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
