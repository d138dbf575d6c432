"""Compile every Triton kernel for some cards, without one, and print each one's registers and spills.

Both models make a pass on tensors that have no memory, and each launch is compiled in its place. So what is compiled
is what a GPU would be given. The exit status is 1 if a kernel fails to compile, or no pass launches it.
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

from nerfkit.kernels.cuda.checks import nerf, passes, run_check
from nerfkit.kernels.cuda.checks.inputs import CheckSetup
from nerfkit.kernels.cuda.hashgrid import network, renderer, unfused
from nerfkit.kernels.cuda.language import KERNELS
from nerfkit.kernels.devices import DTYPES

# What `--precision auto` picks, and the shared memory that a block may have.
CARDS = {75: ("fp16", 64 << 10), 80: ("bf16", 163 << 10), 86: ("bf16", 99 << 10), 90: ("bf16", 227 << 10)}


def launch_kernels(dtype: torch.dtype) -> None:
    """Run the self-test's checks, whose comparisons are left out, on tensors that have no memory."""
    setup = CheckSetup(torch.device("meta"), dtype, 0, 64, 128)
    ignoring = mock.Mock(return_value=None)
    with (
        mock.patch.object(passes, "agree", ignoring),
        mock.patch.object(passes.DenseAdam, "step", ignoring),
        mock.patch.object(
            renderer.TritonHashRenderer, "render", lambda self, rays: rays
        ),  # which reads a count
    ):
        for check in (
            passes.check_pixels,
            passes.check_sparse_adam,
            passes.check_hash_pass,
            passes.check_nerf_pass,
        ):
            run_check(check, setup)
        with mock.patch.object(nerf, "agree", ignoring):
            nerf.check_lookup(setup)
            nerf.check_resampling(setup)


@contextlib.contextmanager
def compiling_for(capability: int, keep: Callable[[JITFunction, Any], None]) -> Iterator[None]:
    """Triton's own launch path, with a driver that only names the card."""
    driver, run = mock.Mock(), JITFunction.run
    driver.get_current_device.return_value = capability  # Triton keeps a cache for each device
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)

    def compile_instead(kernel: JITFunction, *arguments: Any, **options: Any) -> None:
        keep(kernel, run(kernel, *arguments, **options | {"warmup": True}))

    triton.runtime.driver.set_active(driver)
    networks = mock.patch.object(renderer, "network_for", lambda _: network if capability >= 80 else unfused)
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
            launch_kernels(DTYPES[precision])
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
        faults += [f"no pass launched {name}" for name in idle if card >= 80 or ".network." not in name]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
