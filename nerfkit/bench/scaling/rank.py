"""What each of the benchmark's ranks does.

Every case takes the same steps from the same model. The cases take turns, so that a machine that drifts treats them
alike. The real run has a batch size at which nothing else is timed.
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
from collections.abc import Callable, Mapping, Sequence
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
from nerfkit.outputs.report.cost import Costs, Line, Link, Shape
from nerfkit.training.trainer import Trainer

RANKS = 2
# The steps before the timing, and those of a turn. A GPU takes ten times as many.
STEPS = {"nerf": (8, 3), "hash": (500, 60)}


class _Batching(NamedTuple):
    """The benchmark sizes each model's batch and layers in its own way."""

    unit: str
    key: str  # the setting that gives a batch's size in that unit
    usual: Callable[[Any], float]  # that size, from its Trainer
    changes: Mapping[str, Any]  # to the Easyship settings
    layers: Callable[[Any], tuple[int, int, int, bool]]  # from the model: depth, width, units, is_dense


def _nerf_layers(model: Any) -> tuple[int, int, int, bool]:
    field = model.fields[-1]
    units = sum(len(layer.bias) for layer in field.network().layers())
    return field.shape.depth, field.shape.width, units, True


_BATCHING = {
    "nerf": _Batching(
        "rays", "N_rand", lambda trainer: trainer.model.settings.train.N_rand, {}, _nerf_layers
    ),
    "hash": _Batching(
        "samples",
        "batch_samples",
        lambda trainer: trainer.schedule.batch_samples,
        {"lrate": HASH_RATE},
        lambda model: (LEVELS, ENCODED, 4 * ENCODED, False),
    ),
}
_SIZES = 0.5, 1.5  # of the usual batch
_LARGE, _REPEATS, _BUSY_S = 4 << 20, 40, 0.004  # for the link


def measure(
    rank: int,
    flags: Mapping[str, Any],
    models: Mapping[str, tuple[int, int]],  # with their STEPS
    turns: int,
    threads: int,
    is_whole: bool,
    folder: Path,
) -> None:
    tune_process()
    logging.getLogger("nerfkit").setLevel(logging.ERROR if rank else logging.WARNING)
    torch.set_num_threads(threads)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    workload, world = Workload(flags), ProcessGroup(rank, RANKS, rank * is_whole, RANKS)
    on_gpus = is_whole and uses_cuda(workload.settings.compute.device)
    transport = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    dist.init_process_group(transport, (folder / "store").as_uri(), None, RANKS, rank)
    cases = {name: _Cases(workload, name, steps, world, is_whole) for name, steps in models.items()}
    backend, links = next(iter(cases.values())).backend, []
    for _ in range(turns):
        links.append(_link(world, backend.device if on_gpus else torch.device("cpu")))
        for each in cases.values():
            each.take_turn()
    result = {
        "device": backend.hardware,
        "link": Link(*map(statistics.median, zip(*links, strict=True)))._asdict(),
        "link_kind": "NCCL" if on_gpus else "gloo on the loopback interface",
        "models": {name: each.result() for name, each in cases.items()},
    }
    if world.is_main:
        (folder / "result.json").write_text(json.dumps(result))
    dist.destroy_process_group()


def _link(world: ProcessGroup, device: torch.device) -> Link:
    """Measure the link. Between two ranks, a ring all-reduce takes two latencies and sends its bytes once."""

    def seconds(size: int) -> float:
        tensor, work, times = torch.zeros(size // 4, device=device), torch.zeros(_LARGE), []
        for _ in range(_REPEATS):
            # As in a step, the link has been idle and the caches hold other things. A tight loop would flatter it.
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
    return Link(small / 2, _LARGE / max(large - small, 1e-6))


class _Cases:
    def __init__(
        self, workload: Workload, name: str, steps: tuple[int, int], world: ProcessGroup, is_whole: bool
    ) -> None:
        self._store, self._world, self._is_whole = workload.store, world, is_whole
        self._batching = _BATCHING[name]
        changes = {"model": name, "N_iters": 10**9, "precrop_iters": 0, **self._batching.changes}
        self._settings = workload.settings.changed(**changes)
        self._model = new_model(self._settings)
        self._model.subject, alone = workload.subject, ProcessGroup(local_rank=world.local_rank)
        self.backend = self._model.prepare(self._settings.compute, True, alone, fused=True)
        factor = 1 if self.backend.device.type == "cpu" else 10
        self._after, self._steps = (count * factor for count in steps)
        self._model.use_backend(replace(self.backend, world=world))
        trainer = Trainer(self._model, self._store, {})
        for step in range(self._after):
            trainer.step(step, 0)
        self._state, self._figures = trainer.state(), defaultdict[tuple[str, float], list[list[float]]](list)
        self._moment_bytes = sum(group.moments.nbytes for group in trainer.optimizer.groups)
        self._batch = round(self._batching.usual(trainer))

    def take_turn(self) -> None:
        world = self._world
        for size in _SIZES:
            self._time("alone", size, ProcessGroup(), runs=world.is_main)
            fake = FakeProcessGroup(world.rank, world.size)
            self._time("fake", size, fake, runs=world.is_main or self._is_whole)
        if self._is_whole:
            self._time("real", 1.0, world, runs=True)

    def result(self) -> dict[str, Any] | None:
        if not self._world.is_main:
            return None

        def line(case: str, figure: Callable[[Sequence[float]], float], ranks: int = 1) -> Line:
            low, high = (statistics.median(map(figure, self._figures[case, size])) for size in _SIZES)
            slope = max(0.0, (high - low) / ((_SIZES[1] - _SIZES[0]) * self._batch / ranks))
            # Noise must not make a part of the step cost less than nothing.
            fixed = max(0.0, (low + high) / 2 - slope * self._batch / ranks)
            return Line(fixed, ((low + high) / 2 - fixed) / (self._batch / ranks))

        _, _, samples, reductions, reduced_bytes, gathers, _ = self._figures["fake", _SIZES[0]][0]
        costs = Costs(
            unit=self._batching.unit,
            batch=self._batch,
            alone_s=line("alone", lambda row: row[0]),
            own_s=line("fake", lambda row: row[1], RANKS),
            shared_s=line("fake", lambda row: row[0] - row[1]),
            reductions=reductions,
            reduced_bytes=reduced_bytes,
            gathers=gathers,
            gathered_bytes=line("fake", lambda row: row[6], RANKS),
            shape=self._shape(samples * RANKS / (_SIZES[0] * self._batch)),
        )
        real = statistics.median(row[0] for row in self._figures["real", 1.0]) if self._is_whole else None
        two_ranks = {"measured_step_s": real}
        return {"backend": self.backend.description, "costs": costs.as_json(), "two_ranks": two_ranks}

    def _shape(self, samples_each: float) -> Shape:
        model, size = self._model, DTYPES[self.backend.precision].itemsize
        parameters = sum(each.numel() for each in model.parameters())
        depth, width, units, is_dense = self._batching.layers(model)
        return Shape(
            parameters,
            depth,
            samples_each,
            width * size,
            units * size,
            is_dense,
            self._moment_bytes / parameters,
        )

    def _time(self, case: str, size: float, world: ProcessGroup, runs: bool) -> None:
        """Record a step's mean seconds, those before the exchange, its samples, and what it would send."""
        if runs:
            batch = {self._batching.key: max(RANKS, round(size * self._batch))}
            model, state = copy.deepcopy((self._model, self._state))
            model.settings = self._settings.changed(**batch)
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
            self._figures[case, size].append([total / self._steps for total in totals])

    def _totals(self, trainer: Trainer, first: int, own_s: torch.Tensor) -> list[float]:
        """Take a turn's steps, fill in `own_s`, and return the totals that `_time` records, with 0 for `own_s`."""
        backend = trainer.backend
        fake = backend.world if isinstance(backend.world, FakeProcessGroup) else FakeProcessGroup()

        def counters() -> list[float]:
            synchronize(backend.device)
            sent = fake.reductions, fake.reduced_bytes, fake.gathers, fake.gathered_bytes
            return [time.perf_counter(), 0.0, backend.work.samples, *sent]

        before = counters()
        for step in range(first, first + self._steps):
            start, fake.first_collective_at = time.perf_counter(), None
            trainer.step(step, 0)
            own_s[step - first] = (fake.first_collective_at or start) - start
        return [now - then for now, then in zip(counters(), before, strict=True)]
