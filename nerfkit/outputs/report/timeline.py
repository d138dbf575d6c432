"""A run's records as series on one clock, which runs on from each session to the next."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nerfkit.watch.records import Sample, Session

_MOST_POINTS = 240


class Panel(NamedTuple):
    title: str
    lines: dict[str, np.ndarray]  # by label, [points, 2] of seconds and values
    from_zero: bool = True


class Timeline:
    def __init__(self, records: Iterable[Session | Sample], metrics: Sequence[Mapping[str, Any]]) -> None:
        self.end_s = 0.0
        self.seconds_by_phase: dict[str, float] = defaultdict(float)
        # Rows of time, amount and weight. A stretch's value is its amounts over its weights.
        self._rows: dict[tuple[str, str], list[tuple[float, float, float]]] = defaultdict(list)
        reached: list[tuple[int, float]] = []  # steps, and when they were last taken
        session, start = Session(), 0.0
        for record in records:
            if isinstance(record, Session):
                session, start = record, self.end_s
                continue
            self.end_s = start + record.t
            self._add(session, record)
            if record.steps and record.step is not None:
                while reached and reached[-1][0] >= record.step:  # taken again after a crash
                    reached.pop()
                reached.append((record.step, self.end_s))
        if reached:
            times = np.interp([line["step"] for line in metrics], *np.transpose(reached))
            self._rows["psnr", "training"] = [
                (t, line["psnr"], 1) for t, line in zip(times, metrics, strict=True)
            ]

    def panels(self) -> list[Panel]:
        titles = {
            "speed": "Speed, it/s",
            "work": "Work, TFLOP/s",
            "temperature": "GPU temperature, °C",
            "clock": "GPU clock, MHz",
            "memory": "Memory, MiB",
            "cores": "CPU, cores in use",
            "psnr": "PSNR, dB",
        }
        return [
            Panel(
                title,
                {
                    label: self._line(rows)
                    for (kind, label), rows in self._rows.items()
                    if kind == key and rows
                },
                from_zero=key not in ("temperature", "psnr"),
            )
            for key, title in titles.items()
        ]

    def _add(self, session: Session, sample: Sample) -> None:
        for name, seconds in (*sample.phases.items(), *sample.pauses.items()):
            self.seconds_by_phase[name] += seconds
        if "suspended" not in sample.pauses:
            self.seconds_by_phase["rest of the step"] += max(0.0, sample.busy_s - sum(sample.phases.values()))
            if sample.busy_s > 0:
                self._rows["speed", "steps"].append((self.end_s, sample.steps, sample.busy_s))
                self._rows["work", "networks"].append((self.end_s, sample.flops / 1e12, sample.busy_s))
        levels = {
            ("memory", "this process"): sample.host.memory_own_mib,
            ("memory", "torch on the GPU"): sample.allocator.allocated_mib if sample.allocator else None,
            ("cores", "this process"): sample.host.own_cores,
            ("cores", "other processes"): sample.host.other_cores,
        }
        for index in session.cards(sample):
            gpu = sample.gpus[index]
            values = {
                "temperature": gpu.temperature_c,
                "clock": gpu.sm_clock_mhz,
                "memory": gpu.memory_used_mib,
            }
            levels |= {(kind, f"GPU {index}"): value for kind, value in values.items()}
        for key, value in levels.items():
            if value is not None:
                self._rows[key].append((self.end_s, value, 1))

    def _line(self, rows: list[tuple[float, float, float]]) -> np.ndarray:
        times, amounts, weights = np.transpose(rows)
        stretch = (times / max(self.end_s, 1e-9) * _MOST_POINTS).astype(int)
        counts = np.bincount(stretch)
        sums = [np.bincount(stretch, column)[counts > 0] for column in (times, amounts, weights)]
        return np.column_stack([sums[0] / counts[counts > 0], sums[1] / sums[2]])
