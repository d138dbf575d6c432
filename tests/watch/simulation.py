"""Seeded, noisy, simulated runs. `python -m tests.watch.simulation` prints the figures in the docs."""

import math
import random
from collections import Counter
from dataclasses import replace

from nerfkit.watch.diagnosis import Diagnosis
from nerfkit.watch.records import Allocator, Gpu, Host, Sample, Session

GPU_CAUSES = (
    "thermal",
    "power_brake",
    "power_cap",
    "hw_slowdown",
    "memory_pressure",
    "gpu_contention",
    "input_stall",
)
CAUSES = (*GPU_CAUSES, "gpu_lost", "memory_leak", "cpu_contention", "cpu_quota", "more_work", "unknown")
FLAGS = {
    "thermal": ("sw_thermal_slowdown",),
    "power_brake": ("hw_slowdown", "hw_power_brake_slowdown"),
    "hw_slowdown": ("hw_slowdown",),
}


def simulate(
    seed, seconds, cause=None, speed=lambda t, step: 1.0, step_s=None, name="NVIDIA GeForce RTX 3090"
):
    """A sample a second. While `speed` is below 1, the sensors show the signs of `cause`.

    A healthy run has 8% noise in each step's time and 20% in its work, a slow 2% drift, a first step that
    compiles, a warm-up that costs 3%, a GPU at its power limit, blips of the slowdown flag, bursts of
    other processes, announced pauses, stalls that nobody announced, and memory that steps up now and then.
    """
    rng = random.Random(seed)
    step_s = step_s or 10 ** rng.uniform(-2, 0.8)
    step = retries = 0
    drift = paused_until = 0.0
    memory = 5000.0
    ends = 0.0  # when the steps under way will end
    pending = None  # their count, seconds and FLOP
    for t in range(1, seconds + 1):
        share = speed(t, step)
        warmth = 1 - math.exp(-t / 120)
        fault = cause if share < 1 else None
        drift = 0.98 * drift + rng.gauss(0, 0.004)
        steps = 0
        busy = flops = 0.0
        while ends <= t:
            if pending:
                steps += pending[0]
                busy += pending[1]
                flops += pending[2]
            count = max(1, int(0.5 / step_s))  # fast steps are drawn in groups
            work = count * max(0.2, rng.gauss(1, 0.2 / math.sqrt(count)))
            time = step_s * (0.2 * count + 0.8 * work) * rng.gauss(1, 0.08 / math.sqrt(count))
            time *= (1 + drift) * (1 + 0.03 * warmth) / share
            compiling = 12 if ends == 0 else 0
            stall = rng.uniform(1, 20)
            time += compiling + (stall if rng.random() < time / 900 else 0)
            pending = count, time, 1e12 * work / (share if fault == "more_work" else 1)
            if share == 1 and rng.random() < time / 600:
                paused_until = ends = ends + rng.uniform(1, 40)
            ends += time
        step += steps

        if rng.random() < 1 / 5000:
            memory += 300
        if cause == "memory_leak":
            memory += 8
        if fault == "memory_pressure" and rng.random() < 0.5:
            retries += 1
        clock = (1950 - 60 * warmth + rng.gauss(0, 15)) * (share if fault in (*FLAGS, "power_cap") else 1)
        if fault in FLAGS and rng.random() < 0.8:
            flags = FLAGS[fault]
        else:
            flags = ("hw_slowdown",) if rng.random() < 0.01 else ()
        heat = 90 if fault == "thermal" else round(57 + 18 * warmth + rng.gauss(0, 1))
        used = 24_100 if fault == "memory_pressure" else memory + 900
        gpu = Gpu(
            name,
            temperature_c=heat,
            headroom_c=90 - heat,
            sm_clock_mhz=round(clock),
            max_sm_clock_mhz=2100,
            throttle_reasons=("sw_power_cap", *flags) if rng.random() < 0.9 else flags,
            fan_percent=100 if fault == "thermal" else 65,
            utilization_percent=0
            if t < paused_until
            else min(100, rng.gauss(96, 2) * (share if fault == "input_stall" else 1)),
            memory_used_mib=used,
            memory_free_mib=24_200 - used,
            memory_total_mib=24_576,
            processes=2 if fault == "gpu_contention" else 1,
        )
        others = abs(rng.gauss(0, 0.1)) + (2 if rng.random() < 0.03 else 0)
        if fault == "cpu_contention":
            others += 3.2
        quota_share = 0.9 if fault == "cpu_quota" else 0.0
        host = Host(4, share, min(others, 4 - share), quota_share=quota_share, memory_own_mib=3000)
        if fault == "gpu_lost":
            gpu = Gpu(name, lost=True)
        pauses = {"checkpoint": 1.0} if t < paused_until else {}
        allocator = Allocator(memory + rng.uniform(0, 500), 8000, retries)
        yield Sample(float(t), step, steps, busy, flops / 3.6e6, flops, {}, pauses, (gpu,), host, allocator)


def events(samples, **session):
    """Each event with the sample that brought it, and the diagnosis."""
    diagnosis = Diagnosis(replace(Session(on_gpu=True), **session))
    return [(sample, event) for sample in samples for event in diagnosis.add(sample)], diagnosis


def trial(seed, cause):
    """Whether a sudden fall of 25% is flagged within 30 s or 10 steps, and whether with only its cause."""
    start = random.Random(seed).randrange(200, 500)
    samples = list(simulate(seed, start + 150, cause, lambda t, step: 0.75 if t >= start else 1.0))
    # A pause that was under way puts the fall off until it ends.
    first = next(sample for sample in samples if sample.t >= start and not sample.pauses)
    reported = [(sample, event.finding) for sample, event in events(samples)[0] if not event.cleared]
    timely = [
        found for sample, found in reported if sample.t <= first.t + 30 or sample.step <= first.step + 10
    ]
    causes = {found.cause for _, found in reported if found.severity != "info" or cause == "more_work"}
    return bool(timely), causes == {cause} and any(found.cause == cause for found in timely)


def healthy_warnings(seed, hours):
    return [found for found in events(simulate(seed, 3600 * hours))[1].findings if found.severity != "info"]


if __name__ == "__main__":
    for cause in CAUSES:
        outcomes = Counter(trial(seed, cause) for seed in range(1000, 1100))
        print(
            f"{cause:16} flagged in time {100 - outcomes[False, False]}%, with the right cause {outcomes[True, True]}%"
        )
    print("warnings in 100 healthy hours:", sum(len(healthy_warnings(seed, 5)) for seed in range(1000, 1020)))
