"""What each of the benchmark's ranks does.

Every case takes the same steps from the same model. The cases alternate, so that drift in the machine's speed affects
them alike. The real run uses a batch size that the cost model was not fitted to.
"""

import copy
import itertools
import json
import logging
import os
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nerfkit.bench.easyship import Workload
from nerfkit.bench.scaling.fake_group import FakeProcessGroup
from nerfkit.compute.devices import DTYPES, synchronize
from nerfkit.host.gpus import uses_cuda
from nerfkit.host.process import tune_process
from nerfkit.host.process_group import ProcessGroup
from nerfkit.models.hashgrid.kernels.types import ENCODED, LEVELS
from nerfkit.models.hashgrid.settings import HASH_RATE
from nerfkit.models.registry import new_model
from nerfkit.outputs.report.cost import Costs, Interconnect, Line, ModelShape
from nerfkit.training.trainer import Trainer

RANKS = 2
# The steps before the timing, and those of a turn. A GPU takes ten times as many.
STEPS = {"nerf": (8, 3), "hash": (500, 60)}


class _Turn(NamedTuple):
    """The means over one turn's steps."""

    step_s: float
    own_s: float  # before the exchange
    samples: float
    reductions: float
    reduced_bytes: float
    gathers: float
    gathered_bytes: float
    exchanges: float


_SIZES = 0.5, 1.5  # as multiples of the default batch
_LARGE = 4 << 20  # bytes of the message that measures the link's bandwidth
_REPEATS = 40
_BUSY_S = 0.004


def measure(
    rank: int,
    flags: Mapping[str, Any],
    models: Mapping[str, tuple[int, int]],  # with their STEPS
    turns: int,
    threads: int,
    has_devices: bool,  # whether each rank has one of its own
    folder: Path,
) -> None:
    tune_process()
    logging.getLogger("nerfkit").setLevel(logging.ERROR if rank else logging.WARNING)
    torch.set_num_threads(threads)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    workload = Workload(flags)
    world = ProcessGroup(rank, RANKS, rank if has_devices else 0, RANKS)
    on_gpus = has_devices and uses_cuda(workload.settings.compute.device)
    transport = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    dist.init_process_group(transport, (folder / "store").as_uri(), None, RANKS, rank)
    cases = {name: _Benchmark(workload, name, steps, world, has_devices) for name, steps in models.items()}
    backend = next(iter(cases.values())).backend
    links = []
    for _ in range(turns):
        links.append(_link(world, backend.device if on_gpus else torch.device("cpu")))
        for each in cases.values():
            each.take_turn()
    result = {
        "device": backend.hardware,
        "link": Interconnect(*map(statistics.median, zip(*links, strict=True)))._asdict(),
        "link_kind": "NCCL" if on_gpus else "gloo on the loopback interface",
        "models": {name: each.result() for name, each in cases.items()},
    }
    if world.is_main:
        (folder / "result.json").write_text(json.dumps(result))
    dist.destroy_process_group()


def _link(world: ProcessGroup, device: torch.device) -> Interconnect:
    """Measure the link. Between two ranks, a ring all-reduce takes two latencies and sends its bytes once."""

    def seconds(size: int) -> float:
        tensor, work = torch.zeros(size // 4, device=device), torch.zeros(_LARGE)
        times = []
        for _ in range(_REPEATS):
            # As in a step, the link has been idle and the caches hold other things. A tight loop would be faster.
            busy_until = time.perf_counter() + _BUSY_S
            for part in itertools.cycle(work.chunk(256)):
                part.add_(1)
                if (start := time.perf_counter()) > busy_until:
                    break
            world.sum_(tensor)
            synchronize(device)
            times.append(time.perf_counter() - start)
        return statistics.fmean(times[1:])  # the first waits for the other rank

    small, large = seconds(4), seconds(_LARGE)
    return Interconnect(small / 2, _LARGE / max(large - small, 1e-6))


class _Benchmark:
    """Times one model in three cases: alone, with a fake process group, and with the real one."""

    def __init__(
        self, workload: Workload, name: str, steps: tuple[int, int], world: ProcessGroup, has_devices: bool
    ) -> None:
        self._store = workload.store
        self._world = world
        self._has_devices = has_devices
        self._is_hash = name == "hash"  # whose batch is counted in samples, and not in rays
        changes = {"lrate": HASH_RATE} if self._is_hash else {}
        self._settings = workload.settings.changed(model=name, N_iters=10**9, precrop_iters=0, **changes)
        self._model: Any = new_model(self._settings)
        self._model.subject = workload.subject
        alone = ProcessGroup(local_rank=world.local_rank)
        self.backend = self._model.prepare(self._settings.compute, True, alone, fused=True)
        factor = 1 if self.backend.device.type == "cpu" else 10
        self._after, self._steps = (count * factor for count in steps)
        self._model.use_backend(replace(self.backend, world=world))
        trainer: Any = Trainer(self._model, self._store, {})
        for step in range(self._after):
            trainer.step(step, 0)
        self._state = trainer.state()
        self._turns = defaultdict[tuple[str, float], list[_Turn]](list)  # by case and batch size
        self._moment_bytes = sum(group.moments.nbytes for group in trainer.optimizer.groups)
        self._batch = round(trainer.schedule.batch_samples if self._is_hash else self._settings.train.N_rand)

    def take_turn(self) -> None:
        world = self._world
        for size in _SIZES:
            self._time("alone", size, ProcessGroup(), runs=world.is_main)
            fake = FakeProcessGroup(world.rank, world.size)
            self._time("fake", size, fake, runs=world.is_main or self._has_devices)
        if self._has_devices:
            self._time("real", 1.0, world, runs=True)

    def result(self) -> dict[str, Any] | None:
        if not self._world.is_main:
            return None

        def line(case: str, figure: Callable[[_Turn], float], ranks: int = 1) -> Line:
            low, high = (statistics.median(map(figure, self._turns[case, size])) for size in _SIZES)
            slope = max(0.0, (high - low) / ((_SIZES[1] - _SIZES[0]) * self._batch / ranks))
            # Noise must not make a part of the step cost less than nothing.
            fixed = max(0.0, (low + high) / 2 - slope * self._batch / ranks)
            return Line(fixed, ((low + high) / 2 - fixed) / (self._batch / ranks))

        first = self._turns["fake", _SIZES[0]][0]
        costs = Costs(
            unit="samples" if self._is_hash else "rays",
            batch=self._batch,
            alone_s=line("alone", lambda turn: turn.step_s),
            own_s=line("fake", lambda turn: turn.own_s, RANKS),
            shared_s=line("fake", lambda turn: turn.step_s - turn.own_s),
            reductions=first.reductions,
            reduced_bytes=first.reduced_bytes,
            gathers=first.gathers,
            gathered_bytes=line("fake", lambda turn: turn.gathered_bytes, RANKS),
            shape=self._shape(first.samples * RANKS / (_SIZES[0] * self._batch)),
            exchanges=first.exchanges,
        )
        real = [turn.step_s for turn in self._turns["real", 1.0]]
        two_ranks = {"measured_step_s": statistics.median(real) if real else None}
        return {"backend": self.backend.description, "costs": costs.as_json(), "two_ranks": two_ranks}

    def _shape(self, samples_each: float) -> ModelShape:
        if self._is_hash:
            depth, width, units = LEVELS, ENCODED, 4 * ENCODED
        else:
            field = self._model.fields[-1]
            depth, width = field.shape.depth, field.shape.width
            units = sum(len(layer.bias) for layer in field.network().layers())
        size = DTYPES.get(self.backend.precision, torch.float32).itemsize  # int16 is only within the products
        count = sum(each.numel() for each in self._model.parameters())
        moment_bytes = self._moment_bytes / count
        is_dense = not self._is_hash
        return ModelShape(count, depth, samples_each, width * size, units * size, is_dense, moment_bytes)

    def _time(self, case: str, size: float, world: ProcessGroup, runs: bool) -> None:
        """Time one turn of a case. A rank for which `runs` is False only joins the collectives."""
        if runs:
            key = "batch_samples" if self._is_hash else "N_rand"
            model, state = copy.deepcopy((self._model, self._state))
            model.settings = self._settings.changed(**{key: max(RANKS, round(size * self._batch))})
            model.use_backend(replace(self.backend, world=world))
            trainer = Trainer(model, self._store, state)
            first = self._after + max(1, self._steps // 6)
            for step in range(self._after, first):  # fills the caches, and settles the count of rays
                trainer.step(step, 0)
        self._world.sum_(torch.zeros(1))
        own_s = torch.zeros(self._steps, dtype=torch.float64)
        totals = self._totals(trainer, first, own_s) if runs else []
        # In a real step each rank waits for whichever took longest over its own share.
        waited_s = float((self._world.max_(own_s.clone()) - own_s).sum())
        if runs:
            totals[:2] = totals[0] + waited_s, float(own_s.sum()) + waited_s
            self._turns[case, size].append(_Turn(*(total / self._steps for total in totals)))

    def _totals(self, trainer: Trainer, first: int, own_s: torch.Tensor) -> list[float]:
        """Take a turn's steps, fill in `own_s`, and return the totals of `_Turn`'s fields, with 0 for `own_s`."""
        backend = trainer.backend
        fake = backend.world if isinstance(backend.world, FakeProcessGroup) else FakeProcessGroup()

        def counters() -> list[float]:
            synchronize(backend.device)
            sent = fake.reductions, fake.reduced_bytes, fake.gathers, fake.gathered_bytes, fake.exchanges
            return [time.perf_counter(), 0.0, backend.work.samples, *sent]

        before = counters()
        for step in range(first, first + self._steps):
            fake.first_collective_at = None
            start = time.perf_counter()
            trainer.step(step, 0)
            own_s[step - first] = (fake.first_collective_at or start) - start
        return [now - then for now, then in zip(counters(), before, strict=True)]
