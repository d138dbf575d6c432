"""Bound the speed of a CPU's training step on more cores than this machine has.

One core takes steps that are laid out for many, and each task is timed. The tasks are then dealt out as threads would
take them. All other time counts as serial, torch's own operations included. Memory bandwidth is left out, so a real
machine can be slower. The arguments after the script's own are those of `nerfkit train`.
"""

import argparse
import contextlib
import heapq
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch

from nerfkit.cli import train
from nerfkit.cli.flags import flag_values
from nerfkit.data.pixels import PixelStore
from nerfkit.host import threads
from nerfkit.host.process import tune_process
from nerfkit.host.threads import on_every_thread
from nerfkit.models.hashgrid import schedule
from nerfkit.models.hashgrid.kernels.cpu import fused, renderer, rmsprop
from nerfkit.models.hashgrid.kernels.types import LEVELS
from nerfkit.models.nerf.kernels.cpu import network
from nerfkit.runs.resolve import resolve
from nerfkit.training.start import starting_point
from nerfkit.training.trainer import Trainer


class Clock:
    """Stands in for the threads, and adds up each phase's work, its largest task, and its time on all the cores."""

    def __init__(self, cores: int) -> None:
        self.cores = cores
        self.reset()

    def reset(self) -> None:
        self.work, self.largest, self.span = (Counter[str]() for _ in range(3))

    def run(self, phase: str, task: Callable[[int], Any], tasks: Iterable[int]) -> list[Any]:
        ends, results, lengths = [0.0] * self.cores, [], []
        for index in tasks:
            start = time.perf_counter()
            results.append(task(index))
            lengths.append(time.perf_counter() - start)
        self.work[phase] += sum(lengths)
        # There the first thread took every task, and each is only a few rays or points.
        if phase in ("forward", "occupancy"):
            lengths = [sum(lengths) / self.cores] * self.cores
        for length in lengths:
            heapq.heapreplace(ends, ends[0] + length)
        self.largest[phase] += max(lengths)
        self.span[phase] += max(ends)
        return results

    def on_every_thread(self, work: Callable[[int], Any], count: int) -> list[Any]:
        name = work.__qualname__
        if "_on_threads" in name:
            return [work(0)]
        phase = "shares" if "in_shares" in name else "occupancy" if "_run" in name else name.split(".")[1]
        return self.run(phase, work, range(count))

    def fused_step(self, job: Any, update: Any, given: tuple, scratch: Any, lists: Any) -> bool:
        numbers, updates = fused.Numbers(*given), range(fused.OTHER_UPDATES + LEVELS * update.table.parts)
        self.run(
            "rays",
            lambda n: fused.forward_and_backward(job, n, update, numbers, scratch),
            range(len(job.sums)),
        )
        if job.saved.counts.min() >= 0:
            self.run("update", lambda n: fused.apply(job, n, update, numbers, lists), updates)
        # Real threads are woken and enter the kernel, with no task left, so that this counts as serial.
        job.counters.fill(1 << 30)
        on_every_thread(lambda _: _STEP(job, update, given, scratch, lists), self.cores)
        return True


_STEP = fused.step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, nargs="+", default=[8, 16])
    parser.add_argument("--after", type=int, default=1000, help="steps before the timing")
    parser.add_argument("--steps", type=int, default=150, help="that are timed")
    train.add_arguments(parser)
    arguments = parser.parse_args()
    tune_process()
    start, scene = starting_point(resolve(arguments.config, flag_values(arguments) | {"device": "cpu"}), None)
    model, store = start.model, PixelStore(scene.splits["train"], start.settings.data.white_bkgd)
    model.prepare(start.settings.compute, training=True, fused=True)
    trainer, first = Trainer(model, store, {}), arguments.after
    for step in range(first):
        trainer.step(step, 0)

    torch.set_num_threads(1)
    for cores in [1, *arguments.cores]:
        clock = Clock(cores)
        with contextlib.ExitStack() as stack:
            for module in (renderer, rmsprop, schedule, network, threads):
                stack.enter_context(mock.patch.object(module, "thread_count", lambda: clock.cores))  # noqa: B023
            for module in (renderer, network, threads):
                stack.enter_context(mock.patch.object(module, "on_every_thread", clock.on_every_thread))
            stack.enter_context(mock.patch.object(fused, "step", clock.fused_step))
            trainer = Trainer(model, store, trainer.state())
            for step in range(first, first := first + 3):  # these compile, and size the buffers
                trainer.step(step, 0)
            clock.reset()
            began, samples = time.perf_counter(), model.backend.work.samples
            for step in range(first, first := first + arguments.steps):
                trainer.step(step, 0)
        serial, each = time.perf_counter() - began - clock.work.total(), 1e3 / arguments.steps
        rate = (model.backend.work.samples - samples) / (serial + clock.span.total())
        if cores == 1:
            alone = rate
        print(
            f"{cores} cores: at most {rate / alone:.1f} times one core's samples/s. Serial: {serial * each:.2f} ms"
        )
        for phase, work in clock.work.items():
            line = "  {:10} {:7.2f} ms of work, the largest task {:6.2f} ms, on all the cores {:6.2f} ms"
            print(line.format(phase, work * each, clock.largest[phase] * each, clock.span[phase] * each))


if __name__ == "__main__":
    main()
