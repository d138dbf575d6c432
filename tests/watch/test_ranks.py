"""Naming the slow rank, from recorded samples."""

import random

import pytest

from nerfkit.watch.diagnosis.stragglers import suspected_cause
from nerfkit.watch.doctor.examine import replay
from nerfkit.watch.records import Gpu, Host, Rank, Sample, Session
from nerfkit.watch.telemetry import encode, read_telemetry


def findings(tmp_path, slow, until=60):
    """Of four ranks that report every 2 s. `slow` stands in for rank 2 from 20 s on."""
    noise = random.Random(0)
    records = [Session()]
    for t in range(1, 121):
        ranks = [
            Rank(f"host{n // 2}", 0.1 * noise.uniform(0.9, 1.1) * (4 if noise.random() < 0.02 else 1), 1000)
            for n in range(4)
        ]
        ranks[2] = slow if slow and 20 < t < until else ranks[2]
        records.append(Sample(t, 10 * t, 10, 1.0, ranks=tuple(ranks) if t % 2 else ()))
    (path := tmp_path / "telemetry.jsonl").write_text("".join(map(encode, records)))
    return replay("", read_telemetry(path)).findings


def test_even_ranks_raise_nothing(tmp_path):
    assert findings(tmp_path, None) == []


@pytest.mark.parametrize(
    ("slow", "cause"),
    [
        (Rank("host1", 0.15, 1000, "thermal", "GPU 0 is at 90 °C.", "Cool it."), "thermal"),
        (Rank("host1", 0.15, 1500), "more_work"),
        (Rank("host1", 0.15, 1000), "unknown"),
    ],
)
def test_the_slow_rank_and_its_cause(tmp_path, slow, cause):
    (found,) = findings(tmp_path, slow)
    assert (
        (found.rank, found.cause) == (2, cause)
        and "Rank 2 on host1" in found.evidence
        and "150 ms" in found.evidence
    )
    assert 20 < found.since_s < 32 and 58 < found.until_s < 70


def test_a_rank_blames_its_own_gpu_and_never_the_other_ranks_load():
    def blamed(gpu=None, **host):
        sample = Sample(
            1, 10, 10, 1.0, gpus=(gpu or Gpu(),), host=Host(cores=2, own_cores=1.0, other_cores=1.0, **host)
        )
        found = suspected_cause([sample] * 3, Session(on_gpu=True))
        return found and found.cause

    assert blamed() is None and blamed(waiting_cores=0.5) == "cpu_contention"
    assert blamed(Gpu(temperature_c=90, throttle_reasons=("hw_thermal_slowdown",))) == "thermal"


@pytest.mark.parametrize(("stolen", "words"), [(0.25, "wait for a core"), (0.8, "hypervisor")])
def test_a_rank_names_whichever_takes_more_of_its_time(stolen, words):
    sample = Sample(1, 10, 10, 1.0, host=Host(cores=2, own_cores=0.5, waiting_cores=0.5, steal_cores=stolen))
    assert words in suspected_cause([sample] * 3, Session(on_gpu=False)).evidence
