"""From sensor readings to causes."""

from collections.abc import Iterator, Sequence

from nerfkit.watch import evidence
from nerfkit.watch.evidence import BRAKE, CAP, SLOWDOWN, THERMAL, History, free_share, is_busy, typical
from nerfkit.watch.findings import CRITICAL, WARNING, Finding, finding
from nerfkit.watch.records import Sample

_CLOCK_FELL = 0.9
_CPU_COOLING = "Check the processor's cooling."


def faults(
    samples: Sequence[Sample], index: int, least: float, usual_clock: float | None = None
) -> Iterator[Finding]:
    """What holds a card back for `least` of the time, and is wrong whatever the speed."""
    card = History(samples, index)
    if card.held(BRAKE, "power_brake_s") >= least:
        yield finding(
            "power_brake", CRITICAL, index, evidence.brake_text(index, card.example(BRAKE), usual_clock)
        )
    # Laptops raise the software flag at rest, so that one counts only under load.
    hardware = card.held(THERMAL[1:]) >= least
    if hardware or (card.held(THERMAL, "thermal_s") >= least and any(map(is_busy, card.readings))):
        text = evidence.thermal_text(index, card.example(THERMAL), usual_clock)
        yield finding("thermal", CRITICAL if hardware else WARNING, index, text)
    # The general flag is also raised by the two above, and briefly whenever the clock changes.
    if card.held(SLOWDOWN) - card.held(BRAKE + THERMAL[1:]) >= max(least, 0.5):
        yield finding(
            "hw_slowdown", WARNING, index, evidence.slowdown_text(index, card.example(SLOWDOWN), usual_clock)
        )


def capped(samples: Sequence[Sample], index: int, usual_clock: float | None) -> Iterator[Finding]:
    """A healthy busy card sits at its power limit too, so the limit is blamed only if the clock has fallen."""
    card = History(samples, index)
    clock, top = card.typical("sm_clock_mhz"), card.typical("max_sm_clock_mhz")
    usual = usual_clock or (top and 0.7 * top)  # few cards hold their top clock under load
    if clock is None or not usual or clock > _CLOCK_FELL * usual:
        return
    headroom = card.typical("headroom_c")
    if headroom is not None and headroom <= 1:  # whatever the flags say, or if there are none
        yield finding("thermal", WARNING, index, evidence.thermal_text(index, card.readings[-1], usual_clock))
    elif card.held(CAP, "power_cap_s") >= 0.5:
        yield finding("power_cap", WARNING, index, evidence.cap_text(index, card.example(CAP), usual_clock))


def explain(
    now: Sequence[Sample], before: Sequence[Sample], cards: Sequence[int], added_s: float
) -> Iterator[Finding]:
    """Causes of a slowdown, the likeliest first.

    `before` are samples from when the run was healthy, and may be empty. `added_s` is the time lost in a step.
    """
    for index in cards:
        usual_clock = History(before, index).typical("sm_clock_mhz")
        yield from faults(now, index, 0.15, usual_clock)
        yield from capped(now, index, usual_clock)
    for index in cards:
        yield from _crowded(now, before, index)
    yield from _host(now, before)
    yield from _starved(now, before, cards, added_s)


def _crowded(now: Sequence[Sample], before: Sequence[Sample], index: int) -> Iterator[Finding]:
    card, earlier = History(now, index), History(before, index)
    count, usual = card.typical("processes"), earlier.typical("processes") or 1
    utilization = card.typical("utilization_percent")
    if count is not None and count > usual and (utilization is None or utilization >= 80):
        text = f"GPU {index} now runs {count:.0f} processes{f', not {usual:.0f}' if before else ''}."
        yield finding("gpu_contention", WARNING, index, text)

    retries = [
        sample.allocator.retries
        for sample in now
        if sample.allocator and sample.allocator.retries is not None
    ]
    free = free_share(card.readings[-1])
    was_free = free_share(earlier.readings[-1]) if earlier.readings else None
    if retries and retries[-1] > retries[0]:
        text = f"GPU {index} ran out of memory and flushed torch's cache {retries[-1] - retries[0]} times."
        yield finding("memory_pressure", WARNING, index, text)
    elif free is not None and free < 0.03 and (was_free is None or was_free > free + 0.005):
        text = evidence.memory_text(index, card.readings[-1]) + " A driver may then spill into host memory."
        yield finding("memory_pressure", WARNING, index, text)


def _host(now: Sequence[Sample], before: Sequence[Sample]) -> Iterator[Finding]:
    hosts, earlier = [sample.host for sample in now], [sample.host for sample in before]

    def level(name: str) -> float:
        return typical(hosts, name) or 0.0

    def rise(name: str) -> float:
        return level(name) - (typical(earlier, name) or 0.0)

    cores, own = level("cores") or 1, level("own_cores")
    if rise("thermal_share") > 0.1:
        text = f"The processor is throttled for heat {level('thermal_share'):.0%} of the time."
        yield finding("thermal", WARNING, None, text, _CPU_COOLING)
    if rise("memory_pressure") > 0.1:
        text = f"The host stalls on memory {level('memory_pressure'):.0%} of the time"
        available = typical(hosts, "memory_available_mib")
        yield finding(
            "memory_pressure",
            WARNING,
            None,
            text + ("." if available is None else f", with {available:,.0f} MiB available."),
        )
    if level("quota_share") > 0.25 and (rise("quota_share") > 0.1 or rise("quota_cores") < 0):
        limit = f" of {level('quota_cores'):.3g} cores" if level("quota_cores") else ""
        text = f"The CPU quota{limit} runs out in {level('quota_share'):.0%} of the scheduler's periods."
        yield finding("cpu_quota", WARNING, None, text)
    takers = {}
    if rise("steal_cores") > 0.08 * cores:
        text = (
            f"The hypervisor gives {level('steal_cores') / cores:.0%} of this machine's CPU time to others."
        )
        advice = "Move to dedicated cores, or to another host."
        takers["steal_cores"] = finding("cpu_contention", WARNING, None, text, advice)
    full = own + level("other_cores") + level("steal_cores") > 0.85 * cores
    if rise("other_cores") > 0.15 and (full or rise("waiting_cores") > 0.1):
        was = (
            f", down from {usual:.1f}"
            if (usual := typical(earlier, "own_cores")) and usual > own + 0.1
            else ""
        )
        text = f"Other processes use {level('other_cores'):.1f} of {cores:.0f} cores, and this one gets {own:.1f}{was}."
        takers["other_cores"] = finding("cpu_contention", WARNING, None, text)
    # A crowded machine also loses more to its hypervisor, so whichever takes the most comes first.
    yield from (takers[name] for name in sorted(takers, key=rise, reverse=True))


def _starved(
    now: Sequence[Sample], before: Sequence[Sample], cards: Sequence[int], added_s: float
) -> Iterator[Finding]:
    def input_s(samples: Sequence[Sample]) -> float:
        return sum(sample.phases.get("input", 0) for sample in samples) / max(
            1, sum(sample.steps for sample in samples)
        )

    if input_s(now) - input_s(before) > 0.5 * added_s:
        was = f", up from {input_s(before) * 1e3:,.0f}" if before else ""
        yield finding(
            "input_stall", WARNING, None, f"Each step waits {input_s(now) * 1e3:,.0f} ms for its input{was}."
        )
    for index in cards:
        busy, usual = (History(samples, index).typical("utilization_percent") for samples in (now, before))
        if busy is not None and usual and busy < 0.87 * usual:
            text = (
                f"GPU {index} waits for the host: it is busy {busy:.0f}% of the time, down from {usual:.0f}%."
            )
            yield finding("input_stall", WARNING, None, text)
    stalled, usual = (
        typical([sample.host for sample in samples], "io_pressure") or 0 for samples in (now, before)
    )
    if stalled - usual > 0.15:
        yield finding(
            "input_stall", WARNING, None, f"The host stalls on its disks {stalled:.0%} of the time."
        )
