"""The diagnosis, on simulated samples."""

import tracemalloc
from dataclasses import replace

import pytest

from nerfkit.watch.diagnosis import Diagnosis
from nerfkit.watch.diagnosis.published import matches_titan_rtx
from nerfkit.watch.records import Gpu, Host, Pace, Rank, Sample, Session
from tests.watch.simulation import CAUSES, events, healthy_warnings, simulate, trial


def steady(seconds, start=0, per_second=10, flops=1e12, **fields):
    """Samples without noise. Their step counts assume 10 a second before `start`."""
    return [
        Sample(start + t, 10 * start + per_second * t, per_second, 1.0, 0, per_second * flops, **fields)
        for t in range(1, seconds + 1)
    ]


def causes(samples, **session):
    return [(found.cause, found.device) for found in events(samples, **session)[1].findings]


@pytest.mark.slow
def test_a_fall_of_a_quarter_is_flagged_in_time_with_its_cause():
    outcomes = {cause: [trial(seed, cause)[1] for seed in range(20)] for cause in CAUSES}
    assert sum(map(sum, outcomes.values())) >= 0.95 * 20 * len(CAUSES)
    assert min(map(sum, outcomes.values())) >= 17, outcomes


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.slow)], ids=str)
def test_healthy_hours_raise_no_warning(seeds):
    assert [found for seed in seeds for found in healthy_warnings(seed, hours=5)] == []


def test_three_stalls_among_a_few_slow_steps_are_no_slowdown():
    samples = []
    t = 0.0
    for step in range(1, 100):
        seconds = {60: 10.0, 62: 6.0, 63: 9.0}.get(step, 3.0)
        samples.append(Sample(t := t + seconds, step, 1, seconds, 1e6, 1e12))
    assert events(samples)[0] == []


def test_thermal_throttling_is_dated_explained_and_cleared():
    """Over 10 it/s for 300 steps, then down to 2.6 by step 1,000, at 90 degrees with the fan at 100%."""

    def speed(t, step):
        return 1.0 if step < 300 or t > 900 else max(0.25, 1 - 0.75 * (step - 299) / 700)

    samples = list(simulate(3, 1000, "thermal", speed, step_s=1 / 10.4))
    (began, start), (_, end) = events(samples, total_steps=51_000)[0]
    assert began.t - next(sample.t for sample in samples if sample.step >= 300) < 60
    assert (start.finding.cause, start.finding.device, start.finding.severity) == ("thermal", 0, "warning")
    assert 300 <= start.finding.since_step < 450
    assert "GPU 0 is thermally throttled: 90 °C, fan 100%" in start.text
    assert end.text.startswith("Cleared: thermal throttling on GPU 0.")
    assert end.finding.slowest_iters_per_s == pytest.approx(2.5, abs=0.3)


def test_the_wording_and_the_arithmetic_of_a_finding():
    cool = Gpu(temperature_c=70, sm_clock_mhz=1905, max_sm_clock_mhz=2100, throttle_reasons=())
    hot = replace(
        cool, temperature_c=90, fan_percent=100, sm_clock_mhz=420, throttle_reasons=("sw_thermal_slowdown",)
    )
    samples = steady(100, gpus=(cool,)) + steady(60, 100, per_second=2, gpus=(hot,))
    ((_, event),) = events(samples, total_steps=37_000)[0]
    assert event.text == (
        "Speed fell from 10.0 to 2.0 it/s from step 1,001. GPU 0 is thermally throttled: 90 °C, fan 100%, "
        "clock 420 of 1,905 MHz. The run will take 4 h longer. Check the cooling or lower the power limit."
    )
    found = event.finding
    assert (found.healthy_iters_per_s, found.fallen_iters_per_s) == pytest.approx((10, 2))
    assert found.forecast_delay_s == pytest.approx(36_000 * (0.5 - 0.1), rel=0.01)
    assert (found.forecast_lost_share, found.cost_s) == (None, None)
    ((_, limited),) = events(samples, total_steps=37_000, seconds_allowed=300)[0]
    assert "80% fewer steps" in limited.text
    assert (limited.finding.forecast_lost_share, limited.finding.forecast_delay_s) == (
        pytest.approx(0.8),
        None,
    )
    assert causes(samples, on_gpu=False) == [("unknown", None)]


def test_a_slow_slide_does_not_drag_the_baseline_down():
    ((sample, event),) = events(simulate(0, 7200, speed=lambda t, step: 1 - t / 24_000, step_s=0.1))[0]
    assert sample.t < 4500
    assert event.finding.healthy_iters_per_s > 9.5


def test_a_fluctuating_speed_is_reported_once_unless_it_gets_worse_or_has_a_cause():
    def run(last_dip, **fields):
        rates = [20, 15, 20, 15, 20]
        samples = [sample for n, rate in enumerate(rates) for sample in steady(100, 100 * n, rate)]
        return [cause for cause, _ in causes(samples + steady(100, 500, last_dip, **fields))]

    assert run(15) == ["unknown"]
    assert run(12) == ["unknown", "unknown"]
    assert run(15, host=Host(2, 1, 1)) == ["unknown", "cpu_contention"]


def test_what_is_not_a_slowdown():
    compiling = [Sample(40.0, 1, 1, 40.0, 0, 1e12)]
    suspended = [
        Sample(100 + n * 100.0, 1000 + n, 1, 100.0, 0, 1e12, pauses={"suspended": 99.0}) for n in range(1, 9)
    ]
    rendering = [Sample(900.0 + t, 1008, pauses={"render": 1.0}) for t in range(1, 101)]
    # Less work in a step lowers the work done in a second, because the overhead stays.
    lighter = steady(100, 1000, per_second=15, flops=1e11)
    assert causes(compiling + steady(60, 40) + suspended + rendering + lighter) == []


def test_more_work_and_slower_hardware_are_told_apart_when_both_come():
    samples = steady(100) + steady(100, 100, 5, flops=2e12) + steady(100, 200, 3, flops=2e12)
    heavier, slower = events(samples)[1].findings
    assert (heavier.cause, heavier.severity, slower.cause) == ("more_work", "info", "unknown")
    assert "from 10.0 to 5.0 it/s" in heavier.evidence
    assert "from 5.0 to 3.0 it/s" in slower.evidence


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"phases": {"input": 0.01}}, {"phases": {"input": 0.5}}, ("input_stall", None)),
        ({}, {"host": Host(2, io_pressure=0.5)}, ("input_stall", None)),
        ({}, {"host": Host(2, steal_cores=0.9)}, ("cpu_contention", None)),
        ({}, {"host": Host(2, thermal_share=0.6)}, ("thermal", None)),
        ({}, {"host": Host(2, memory_pressure=0.4)}, ("memory_pressure", None)),
        # What was there all along explains nothing.
        ({"host": Host(2, 1, 1)}, {"host": Host(2, 1, 1)}, ("unknown", None)),
        *[({"gpus": (gpu,)}, {"gpus": (gpu,)}, ("unknown", None)) for gpu in (
            Gpu(sm_clock_mhz=1800, throttle_reasons=("sw_power_cap",)),
            Gpu(processes=3, memory_free_mib=10, memory_total_mib=9000),
        )],
        ({"gpus": (Gpu(sm_clock_mhz=1800),)}, {"gpus": (Gpu(sm_clock_mhz=900, headroom_c=0),)}, ("thermal", 0)),
    ],
)  # fmt: skip
def test_evidence_beyond_the_simulation(before, after, expected):
    assert causes(steady(60, **before) + steady(60, 60, 5, **after)) == [expected]


@pytest.mark.parametrize(
    ("others", "stolen", "blamed"), [(1.15, 0.35, "Other processes"), (0.35, 1.15, "The hypervisor")]
)
def test_whichever_takes_more_of_the_cores_is_blamed(others, stolen, blamed):
    crowded = steady(60, 60, 3, host=Host(2, 0.5, others, steal_cores=stolen))
    (found,) = events(steady(60, host=Host(2, 1.9, 0.0)) + crowded)[1].findings
    assert blamed in found.evidence


def test_a_small_loss_on_a_crowded_host_is_blamed_on_the_other_processes():
    before, after = (Host(2, own, 2 - own, waiting_cores=1.75) for own in (0.36, 0.27))
    starved, fall = events(steady(30, 0, 24, host=before) + steady(50, 30, 18, host=after))[1].findings
    assert starved.cause == fall.cause == "cpu_contention" and "0.27, down from 0.36" in fall.evidence


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        (Host(2, 0.5, 1.5, waiting_cores=1.4), "cpu_contention"),
        (Host(2, 0.5, 1.5), "cpu_contention"),
        (Host(2, 0.5, 0, steal_cores=1.4), "cpu_contention"),
        (Host(2, 0.5, 0, quota_share=1), "cpu_quota"),
        (Host(2, 0.5, 1.5, waiting_cores=0.01), None),  # it asks for no more
        (Host(16, 1, 12, waiting_cores=0.05), None),
    ],
)
def test_a_run_that_is_starved_from_its_first_step_is_told_what_it_gets(host, cause):
    findings = events(steady(40, host=host))[1].findings
    expected = [(cause, True)] if cause else []
    assert [(found.cause, "0.5 of 2 cores (25%" in found.evidence) for found in findings] == expected


@pytest.mark.parametrize("slow_for", [10, 60])
def test_a_slowdown_that_has_cleared_gives_figures_that_agree_and_what_it_cost(slow_for):
    samples = steady(60, 0, 30) + steady(slow_for, 60, 6) + steady(80, 60 + slow_for, 30)
    (_, (_, cleared)), diagnosis = events(samples, total_steps=10**6)
    (found,) = diagnosis.findings
    assert found.slowest_iters_per_s <= found.fallen_iters_per_s
    assert (found.cost_s, found.forecast_delay_s) == (pytest.approx(0.8 * slow_for, abs=1), None)
    assert found.evidence.endswith(f"No sensor shows why. It cost {found.cost_s:.0f} s.")
    assert cleared.text.endswith(f" It cost {found.cost_s:.0f} s.")


def test_a_finding_keeps_quoted_text_that_looks_like_a_forecast_or_a_cost():
    quoted = "The run will take a little longer. It cost nothing."
    ranks = Rank("a", 0.1, 1000), Rank("b", 0.2, 1000, "thermal", quoted, "Cool it.")
    (_, (_, cleared)), _ = events(steady(30, ranks=ranks) + steady(40, 30, ranks=(ranks[0], ranks[0])))
    assert cleared.finding.evidence.endswith(quoted)
    assert cleared.text.endswith("Speed is 10.0 it/s at step 470.")


def test_a_mild_dip_before_a_fall_does_not_hide_its_cause():
    idle, crowded = Host(2, 2.0, 0.0), Host(2, 0.9, 1.1)
    samples = steady(30, 0, 80, host=idle) + steady(20, 30, 70, host=idle) + steady(40, 50, 36, host=crowded)
    assert causes(samples) == [("cpu_contention", None)]


def test_a_counter_shows_throttling_that_falls_between_samples():
    def with_counter(samples, rate):
        return [
            replace(s, gpus=(Gpu(throttle_reasons=(), thermal_s=9000 + rate * (s.t - 60)),)) for s in samples
        ]

    assert causes(with_counter(steady(60), 0) + with_counter(steady(60, 60, 7), 0.3)) == [("thermal", 0)]


def test_a_gpu_throttled_from_the_first_step_needs_no_fall():
    hot = Gpu(throttle_reasons=("hw_slowdown", "hw_thermal_slowdown"))
    (found,) = events(steady(40, gpus=(Gpu(), hot)))[1].findings
    assert (found.cause, found.severity, found.device) == ("thermal", "critical", 1)


def test_the_saved_benchmark_catches_a_run_that_was_slow_from_its_first_step():
    saved = Pace(0.1, 1e12)
    assert causes(steady(60, per_second=9), saved=saved) == []
    assert causes(steady(60, per_second=3, flops=3e12), saved=saved) == []
    assert causes(steady(60, per_second=5), saved=saved) == [("below_reference", None)]
    assert causes(steady(60, per_second=5, host=Host(2, 1, 1)), saved=saved) == [("cpu_contention", None)]


@pytest.mark.parametrize(
    ("name", "per_second", "flops", "busy", "differences", "warns"),
    [
        ("NVIDIA GeForce RTX 3090", 3, 9.3e11, 99, (), True),
        ("NVIDIA GeForce RTX 3090", 20, 1e11, 99, (), True),  # beats 7.4 it/s, and does little work
        ("NVIDIA GeForce RTX 3090", 40, 1e11, 40, (), False),  # waits for the host
        ("NVIDIA GeForce RTX 3090", 10, 9.3e11, 99, (), False),
        ("NVIDIA GeForce RTX 3090", 3, 9.3e11, 99, ("N_rand = 4096 (not 1024)",), False),
        ("NVIDIA GeForce GTX 1060", 3, 9.3e11, 99, (), False),
    ],
)
def test_the_published_reference(name, per_second, flops, busy, differences, warns):
    samples = steady(60, 0, per_second, flops, gpus=(Gpu(name, utilization_percent=busy),))
    diagnosis = events(samples, differences=differences)[1]
    assert [found.cause for found in diagnosis.findings] == (["below_reference"] if warns else [])
    if not differences:
        assert diagnosis.comparison().iters_ratio == pytest.approx(per_second / 7.4)
        assert diagnosis.comparison().work_ratio == pytest.approx(per_second * flops / 6.9e12)


def test_which_gpus_are_compared_with_the_published_speed():
    held = ["TITAN RTX", "GeForce RTX 4080 SUPER", "A100-SXM4-80GB", "H100 80GB HBM3", "RTX A6000", "L40S"]
    free = [
        "GeForce RTX 3080 Laptop GPU",
        "Tesla T4",
        "L4",
        "RTX A4000",
        "RTX A1000",
        "A100 MIG 1g.5gb",
        "A40-4Q",
    ]
    assert [name for name in held + free if matches_titan_rtx(f"NVIDIA {name}")] == held


@pytest.mark.parametrize(
    ("memory", "leaks"),
    [
        (lambda t: 2000 + t, True),
        (lambda t: 2000 + t / 20, True),
        (lambda t: 4000 - 2000 * 0.97**t, False),
        (lambda t: 2000 + 900 * (t > 500), False),
    ],
)
def test_a_leak_is_steady_growth_and_not_a_cache_filling(memory, leaks):
    samples = [replace(sample, host=Host(memory_own_mib=memory(sample.t))) for sample in steady(5000)]
    assert causes(samples) == ([("memory_leak", None)] if leaks else [])


@pytest.mark.slow
def test_memory_stays_bounded():
    diagnosis = Diagnosis(Session())
    sizes = []
    tracemalloc.start()
    for sample in simulate(0, 6000, step_s=0.3):
        diagnosis.add(sample)
        if sample.t % 3000 == 0:
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 100_000
