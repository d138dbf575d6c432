"""`nerfkit doctor` on what people with another trainer have: the plain table, dmon, a log, or several of those."""

import io
import json
import random
import re
from pathlib import Path

import pytest
from tqdm import tqdm

from nerfkit.watch.doctor.verdict import as_text, verdict
from nerfkit.watch.records import WatchError
from tests.watch.test_smi import CSV, PASTES, examined, summary

LAYOUTS = {
    "new": (
        "|   {i}  NVIDIA GeForce RTX 3090        Off |   00000000:0{i}:00.0  On |                  N/A |\n"
        "|{fan:>4} {temp:>4}C    {state}   {watts:>4}W /  350W |   11234MiB /  24576MiB | {busy:>6}%      Default |\n"
        "|                                         |                        |                  N/A |\n"
    ),
    "old": (
        "|   {i}  NVIDIA GeForce RTX 3090  On   | 0000:0{i}:00.0     Off |                  N/A |\n"
        "|{fan:>4} {temp:>4}C    {state}  {watts:>4}W / 350W |  11234MiB / 24576MiB | {busy:>6}%      Default |\n"
    ),
    "windows": (
        "|   {i}  NVIDIA GeForce RTX 3090  WDDM | 00000000:0{i}:00.0  On |                  N/A |\n"
        "|{fan:>4} {temp:>4}C    {state}     {watts:>4}W / 350W|  11234MiB / 24576MiB | {busy:>6}%      Default |\n"
    ),
}
HOT = {"fan": "100%", "temp": 90, "watts": 190}


def table(*gpus, layout="new", second=0, processes=""):
    usual = {"fan": "60%", "temp": 68, "state": "P2", "watts": 340, "busy": 100}
    rows = (LAYOUTS[layout].format(i=index, **usual | gpu) + "+----+\n" for index, gpu in enumerate(gpus))
    stamp = f"Tue Mar  3 10:{second // 60:02}:{second % 60:02} 2026"
    return f"{stamp}\n+----+\n| NVIDIA-SMI 455.45.01   Driver Version: 455.45.01 |\n|====|\n{''.join(rows)}{processes}"


def bars(speeds, total=200_000, end="\r", prefix=""):
    """Return what tqdm prints, ten times a second at most, for each of these speeds and its seconds."""
    step = 0
    t = printed = 0.0
    lines = []
    for speed, seconds in speeds:
        until = t + seconds
        while t < until:
            step += 1
            t += 1 / speed
            if t >= printed + 0.1:
                printed = t
                lines.append(tqdm.format_meter(step, total, t, ncols=90, prefix=prefix, rate=speed))
    return end.join(lines)


SLOWING_LOG = bars([(10, 60), (2.5, 120)])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("paste", PASTES)
def test_every_table_reads_the_same(layout, paste):
    examination = examined(PASTES[paste](table({"fan": "N/A"}, HOT, layout=layout)))
    cool, hot = examination.devices
    assert (hot.name, hot.temperature_c, hot.fan_percent) == ("NVIDIA GeForce RTX 3090", 90, 100)
    assert (hot.power_w, hot.power_limit_w, hot.memory_used_mib, hot.utilization_percent) == (
        190,
        350,
        11234,
        100,
    )
    assert cool.fan_percent is None and summary(examination) == [("thermal", "warning", 1)]


def test_a_table_counts_compute_processes_and_names_a_broken_sensor():
    listed = "| Processes: |\n" + "".join(
        f"|    {gpu}   N/A  N/A   77   {kind}   python   9MiB |\n"
        for gpu, kind in ((0, "C"), (0, "C+G"), (0, "G"))
    )
    first, second = examined(table({}, {"fan": "ERR!"}, processes=listed)).devices
    assert (first.processes, second.processes, second.failed) == (1, 0, ("fan_percent",))


@pytest.mark.parametrize(
    ("gpu", "start"),
    [
        ({}, "OK"),
        ({"watts": 120}, "UNKNOWN"),
        ({"temp": 82}, "UNKNOWN"),
        ({"busy": 0, "watts": 20, "state": "P8"}, "UNKNOWN"),
        ({"temp": 84, "watts": 200}, "WARNING: thermal"),
        ({"temp": 91, "fan": "N/A"}, "WARNING: thermal"),
        ({"watts": 30, "temp": 40, "state": "P8"}, "WARNING: a low clock"),
    ],
)
def test_a_verdict_is_ok_only_if_the_table_shows_health(gpu, start):
    said = verdict(examined(table(gpu)))
    assert said.startswith(start) and ("nvidia-smi -q" in said) == (start == "UNKNOWN")


@pytest.mark.parametrize("hot_for", [2, 30])
def test_trouble_in_the_middle_of_repeated_tables_is_found_and_dated(hot_for):
    examination = examined(
        "".join(table({}, HOT if 40 <= t < 40 + hot_for else {}, second=t) for t in range(120))
    )
    (found,) = examination.findings
    assert (found.cause, found.device, found.since_s) == ("thermal", 1, pytest.approx(40, abs=2))
    assert found.until_s == pytest.approx(40 + hot_for, abs=6) and "68 to 90 °C" in as_text(examination, 200)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (
            "# gpu pwr gtemp mtemp sm mem enc dec jpg ofa mclk pclk",
            "{i} 190 {temp} - 99 40 0 0 - - 9501 {clock}",
        ),
        ("# gpu pwr temp sm mem mclk pclk pviol tviol", "{i} - {temp} 99 40 9501 {clock} 0 {hot}"),
        ("#Date Time gpu pwr gtemp sm pclk", " 20260303 10:00:{t:02} {i} 190 {temp} 99 {clock}"),
    ],
)
def test_dmon(header, row):
    states = [{"temp": 66, "clock": 1900, "hot": 0}, {"temp": 89, "clock": 700, "hot": 1}]
    rows = [row.format(i=i, t=t, **states[i * (t > 20)]) for t in range(50) for i in range(2)]
    examination = examined("\n".join([header, "# Idx W C", *rows[:60], header, *rows[60:], ""]))
    assert [(gpu.temperature_c, gpu.sm_clock_mhz) for gpu in examination.devices] == [(66, 1900), (89, 700)]
    assert summary(examination) == [("thermal", "warning", 1)]


def csv_log(row, gpus=1, every_ms=1000, moments=60):
    head = "timestamp, temperature.gpu, clocks.sm, clocks.max.sm, clocks_event_reasons.active, power.draw, power.limit"
    times = (moment * every_ms + 2 * gpu for moment in range(moments) for gpu in range(gpus))
    stamps = (f"2026/03/03 10:{ms // 60_000:02}:{ms % 60_000 / 1000:06.3f}" for ms in times)
    return f"{head}, utilization.gpu\n" + "".join(f"{stamp}, {row}\n" for stamp in stamps)


@pytest.mark.parametrize(
    ("mask", "watts", "cause"),
    [
        (0x4, 588, "power_cap"),
        (0x24, 588, "thermal"),
        (0x4, 34, "power_cap"),
        (0, 12, "low_clock"),
        (0x8, 12, "hw_slowdown"),
    ],
)
@pytest.mark.parametrize("moments", [1, 60])
def test_a_busy_gpu_far_below_its_clock_is_a_warning_and_a_cool_one_needs_no_cooling(
    mask, watts, cause, moments
):
    examination = examined(csv_log(f"48, 210, 3105, {mask:#018x}, {watts}, 35, 100", moments=moments))
    (found,) = [found for found in examination.findings if found.severity == "warning"]
    assert (
        found.cause == cause
        and not found.since_s
        and "cooling" not in found.advice.replace("and the cooling allow", "")
    )
    assert ("impossible" in as_text(examination, 200)) == (watts == 588)


def test_a_low_clock_under_a_light_load_is_no_fault():
    assert examined(csv_log(f"40, 405, 2100, {0:#018x}, 20, 350, 39")).severity is None


@pytest.mark.parametrize(("gpus", "every_ms"), [(1, 10), (1, 1000), (2, 20), (4, 100), (8, 1000)])
def test_gpus_are_counted_without_an_index(gpus, every_ms):
    assert len(examined(csv_log(f"60, 1900, 2100, {0:#018x}, 300, 350, 99", gpus, every_ms)).devices) == gpus


@pytest.mark.parametrize(
    "saved",
    [
        CSV + ",,,,,,,,,\n" * 3 + "\n",
        CSV.replace(CSV.partition("\n")[0], CSV.partition("\n")[0].upper()),
        CSV.replace(", ", ";") + ";;;;;;;;;\r\n",
    ],
)
def test_a_csv_from_a_spreadsheet_reads_as_the_clean_one(saved):
    assert examined(saved).devices == examined(CSV).devices


def plain(form):
    speeds = [10] * 6 + [2.5] * 3
    return "\n".join(form.format(n=100 * (i + 1), r=r, s=1 / r, ms=1000 / r) for i, r in enumerate(speeds))


LOGS = {
    "carriage returns": SLOWING_LOG,
    "a line each": SLOWING_LOG.replace("\r", "\n"),
    "run together": SLOWING_LOG.replace("\r", ""),
    "coloured, among messages": SLOWING_LOG.replace("\r", "\x1b[0m\n[TRAIN] Iter: 9 Loss: 0.1\n\x1b[32m"),
    "every hundredth update": "\n".join(SLOWING_LOG.split("\r")[40::50]),
    "with a download and a test bar": "5/9 [00:01<00:01, 4.1MB/s]\n"
    + SLOWING_LOG
    + "\n"
    + bars([(0.2, 30)], total=8),
    "plain lines": plain("[TRAIN] Iter: {n}/200000 Loss: 0.02 {r} it/s"),
    "seconds a step": plain("2026/03/03 step {n:,} / 200000 | {s} s/it"),
    "milliseconds": plain("{n}/200000 - {ms:.0f}ms/step - loss: 0.1"),
    "a label": plain("step={n}/200000 it/s: {r}"),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gives_the_fall_its_onset_and_its_cost(name):
    (found,) = examined(LOGS[name]).findings
    assert found.cause == "unknown" and found.since_step == pytest.approx(601, abs=30)
    assert found.slowest_iters_per_s == pytest.approx(2.5, rel=0.1) and "from 10.0 to" in found.evidence
    assert found.forecast_delay_s / 3600 == pytest.approx(16.6, rel=0.12)


def test_a_slide_is_costed_at_its_latest_speed():
    (found,) = examined(bars([(10, 30), *((10 - n / 2, 8) for n in range(15)), (2.5, 60)])).findings
    assert found.fallen_iters_per_s > 5 and found.latest_iters_per_s == pytest.approx(2.5, rel=0.1)
    assert found.forecast_delay_s / 3600 == pytest.approx(16.6, rel=0.1)
    assert re.search(r"why\. It is now 2\.5 it/s\. The run will take [\d.]+ h longer\.$", found.evidence)


def test_lines_without_steps_give_the_fall_and_claim_no_step_or_time():
    examination = examined(plain("loss 0.02, {r} it/s"))
    (found,) = examination.findings
    assert "from 10.0 to 2.5 it/s." in found.evidence and (found.since_step, found.since_s) == (None, None)


@pytest.mark.parametrize(
    "log",
    [
        bars([(10, 200)]),
        bars([(0.3, 600)]),
        bars([(0.73, 600)]),
        bars([(1.4, 600)]),
        bars([(10, 60), (1 / 90, 1), (10, 60)]),  # a pause to render
        "\n".join([bars([(50, 6)], total=300, prefix=f"Epoch {n}") for n in range(20)]),
    ],
    ids=range(6),
)
def test_a_steady_log_is_no_warning_and_alone_is_no_all_clear(log):
    assert verdict(examined(log)).startswith("UNKNOWN") and verdict(
        examined(f"{log}\n{table({})}")
    ).startswith("OK")


def test_a_log_and_a_table_together_give_the_cause_of_the_fall(nerfkit, monkeypatch):
    Path("train.log").write_text(SLOWING_LOG)
    Path("smi.txt").write_text(table(HOT))
    paste = f"It gets slower:\n{SLOWING_LOG}\nand nvidia-smi says\n{table(HOT)}"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(paste.encode())))
    for arguments in (("train.log", "smi.txt"), ("smi.txt", "train.log"), ("-",)):
        (found,) = json.loads(nerfkit("doctor", *arguments, "--json", status=1).out)["findings"]
        assert (found["cause"], found["device"], found["since_step"]) == (
            "thermal",
            0,
            pytest.approx(601, abs=10),
        )
        assert all(
            words in found["evidence"] for words in ("from 10.0 to 2.5 it/s", "90 °C, fan 100%", "h longer")
        )


def test_damaged_logs_and_tables_raise_nothing_but_watch_errors():
    generator = random.Random(0)
    read = 0
    whole = "\n".join(
        [*SLOWING_LOG.split("\r")[::60], LOGS["plain lines"], table({}, HOT), "# gpu pwr gtemp", "0 9 50\n"]
    )
    for _ in range(150):
        data = bytearray(whole.encode())
        for _ in range(generator.randint(1, 40)):
            data[generator.randrange(len(data))] = generator.choice(b"\n/|[]:,.?09 ")
        try:
            read += bool(as_text(examined(bytes(data)), 80))
        except WatchError:
            continue
    assert read > 100
