"""The real pynvml, against a stand-in driver."""

import json
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from nerfkit.host.gpus import warn_of_unused_gpu
from nerfkit.runs.folder import RunFolder
from nerfkit.training import watching
from nerfkit.watch import Watchdog, install
from nerfkit.watch.doctor import examine
from nerfkit.watch.install import TorchBuild
from nerfkit.watch.records import Gpu
from nerfkit.watch.sensors import Sensors
from nerfkit.watch.sensors.nvml import open_driver
from tests.helpers import until

pytestmark = pytest.mark.program("cc")

COMMON = Gpu(
    "NVIDIA GeForce RTX 3090",
    "GPU-00",
    temperature_c=70,
    headroom_c=23,
    sm_clock_mhz=1905,
    max_sm_clock_mhz=2100,
    throttle_reasons=("sw_power_cap",),
    fan_percent=60,
    power_w=340.5,
    power_limit_w=350,
    utilization_percent=98,
    memory_used_mib=6000,
    memory_free_mib=18_176,
    memory_total_mib=24_576,
    processes=1,
)


def read():
    return open_driver().gpus[0].read()


def test_an_old_driver(driver):
    driver.install("old", "455.45.01")
    driver.set(0, violation0=2 * 10**9, violation1=5 * 10**8)
    assert read() == replace(COMMON, memory_free_mib=18_576, power_cap_s=2, thermal_s=0.5)


def test_a_new_driver_with_a_margin_and_an_unknown_bit(driver):
    driver.set(0, margin=-2, threshold3=0, reasons=0x820, field82=88, field74=10**9)
    reasons = ("sw_thermal_slowdown", "unknown_0x800")
    assert read() == replace(
        COMMON, headroom_c=-2, throttle_reasons=reasons, memory_temperature_c=88, power_cap_s=1
    )


@pytest.mark.parametrize(
    ("version", "thermal", "brake"),
    [("580.65.06", 3, 4), ("580.76.05", 100, None), ("580.82.07", 30, 40), ("590.48.01", 30, 40)],
)
def test_the_counters_that_moved_are_read_only_where_their_numbers_are_known(driver, version, thermal, brake):
    driver.install("new", version)
    fields = {251: 1, 252: 2, 253: 4, 269: 10, 270: 20, 271: 40, 75: 100}
    driver.set(0, **{f"field{key}": seconds * 10**9 for key, seconds in fields.items()})
    assert (read().thermal_s, read().power_brake_s) == (thermal, brake)


def test_unsupported_failed_and_zero_are_three_things(driver):
    driver.set(0, fan=None, power_mw="E999", busy=0, reasons=0, temperature=0, processes="E4")
    expected = replace(COMMON, fan_percent=None, power_w=None, utilization_percent=0, throttle_reasons=())
    assert read() == replace(
        expected, temperature_c=None, headroom_c=None, processes=None, failed=("power_w",)
    )


def test_a_sensor_fails_alone_whatever_it_raises(driver, monkeypatch):
    monkeypatch.setattr("pynvml.nvmlDeviceGetFanSpeed", lambda handle: b"\xff".decode())
    assert read() == replace(COMMON, fan_percent=None, failed=("fan_percent",))


def test_desktop_programs_are_no_competing_jobs(driver):
    driver.set(0, processes=9, drawing=8)
    assert read().processes == 1


def test_a_mig_device_has_its_own_memory_and_its_parents_heat(driver):
    driver.set(1, uuid="MIG-11", name="MIG 1g.5gb", used=100 << 20, temperature=None, reasons=None)
    found = open_driver("GPU-11")
    gpu = found.gpus[0].read()
    assert (found.first_index, gpu.uuid, gpu.memory_used_mib, gpu.temperature_c, gpu.failed) == (
        0,
        "MIG-11",
        100,
        70,
        (),
    )


def test_doctor_cannot_vouch_for_idle_gpus(driver, nerfkit, monkeypatch):
    monkeypatch.setattr(examine, "install_findings", lambda *_: [])
    assert nerfkit("doctor").out.startswith("OK")
    for gpu in (0, 1):
        driver.set(gpu, busy=0, reasons=0x1, clock1=210)
    assert (said := nerfkit("doctor").out).startswith("UNKNOWN") and "--load 60" in said


def test_a_gpu_is_found_by_uuid_and_keeps_its_number(driver):
    sensors = Sensors("GPU-11")
    sensors.wait_for_driver()
    assert sensors.read(5).gpus == (Gpu(), replace(COMMON, uuid="GPU-11"))


def test_a_hung_gpu_holds_up_nothing_and_comes_back(driver):
    sensors = Sensors()
    sensors.wait_for_driver()
    driver.set(0, fan="hang")
    threads = threading.active_count()
    until(lambda: sensors.read(0.3).gpus[0].failed == ("all (no answer)",))
    readings = [sensors.read(5) for _ in range(20)]
    assert {(each.gpus[0].temperature_c, each.gpus[1].temperature_c) for each in readings} == {(None, 70)}
    until(lambda: threading.active_count() <= threads + 1)
    driver.set(0, fan=80)
    until(lambda: sensors.read(1).gpus[0].fan_percent == 80)


def test_a_driver_that_hangs_at_its_start_does_not_hold_up_the_host(driver):
    driver.set(0, init="hang")
    readings = Sensors().read(5)
    driver.set(0, init=0)
    assert readings.gpus == ()
    assert readings.host.memory_total_mib > 0


@pytest.mark.parametrize("error", ["E15", "E999"], ids=["off the bus", "taken from a container"])
def test_a_gpu_lost_mid_run(driver, quick_samples, nerfkit, error):
    messages = []
    with Watchdog(gpu_uuid="GPU-11", telemetry="t.jsonl", on_message=messages.append) as dog:
        until(lambda: dog.step() or (dog._monitor.latest and dog._monitor.latest.gpus))
        driver.set(1, all=error)
        until(lambda: dog.step() or dog.findings)
    (found,) = json.loads(nerfkit("doctor", "t.jsonl", "--json", status=1).out)["findings"]
    assert (found["cause"], found["severity"], found["device"]) == ("gpu_lost", "critical", 1)
    assert messages == [f"{found['evidence']} {found['advice']}"]


def test_doctor_sees_every_gpu_without_importing_torch(driver):
    driver.set(1, reasons=0x20, temperature=90, clock1=420)
    script = (
        "import sys, nerfkit.cli; status = nerfkit.cli.main(['doctor', '--json'])\n"
        "assert not {'torch', 'numpy'} & set(sys.modules); sys.exit(status)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    result = json.loads(done.stdout)
    assert [(device["temperature_c"], device["sm_clock_mhz"]) for device in result["devices"]] == [
        (70, 1905),
        (90, 420),
    ]
    assert ("thermal", "warning", 1) in [
        (found["cause"], found["severity"], found["device"]) for found in result["findings"]
    ]


@pytest.mark.parametrize(
    ("build", "values", "words"),
    [
        (TorchBuild("2.13.0+cpu", None), {}, "built without CUDA"),
        (TorchBuild("2.13.0", "13.0"), {"cuda": 12040}, "runs only CUDA 12"),
        (TorchBuild("2.13.0", "13.0"), {"major": 6}, "compute capability 6.0"),
        (TorchBuild("2.13.0+cu130", "13.0"), {"major": 6}, "compute capability 6.0"),
        (TorchBuild("2.11.0+cu128", "12.8"), {"major": 7}, "compute capability 7.0"),
        (TorchBuild("2.13.0+cu126", "12.6"), {"major": 12}, "compute capability 12.0"),
        (TorchBuild("2.13.0+cu126", "12.6"), {"major": 6}, None),
        (TorchBuild("2.13.0+cu130", "13.0"), {"major": 12}, None),
        (TorchBuild("2.13.0", "12.9"), {"major": 6}, None),  # not PyTorch's own build, so it may have them
        (TorchBuild("2.13.0", "13.0"), {"init": "E18"}, "version mismatch"),
        (None, {}, "torch is not installed"),
        (TorchBuild("2.13.0", "13.0"), {}, None),
    ],
)
def test_install_faults(driver, monkeypatch, build, values, words):
    monkeypatch.setattr(examine, "torch_build", lambda: build)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    driver.set(0, **values)
    faults = [
        found.evidence for found in examine.examine_machine(Sensors()).findings if found.cause == "install"
    ]
    assert [words in text for text in faults] == ([True] if words else [])


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, "Install a torch built for CUDA 13 with `{pip}/cu130`"),
        ({"cuda": 12040}, "Install a torch built for CUDA 12 with `{pip}/cu126`"),
        ({"major": 6}, "Install a torch built for CUDA 12 with `{pip}/cu126`"),
        (
            {"cuda": 12080, "major": 12},
            "Update the driver, and install a torch built for CUDA 13 with `{pip}/cu130`",
        ),
        ({"major": 3}, "None of PyTorch's own builds"),
        ({"cuda": 11060}, "Update the driver, and install a torch built for CUDA 13 with `{pip}/cu130`"),
    ],
)
def test_doctor_gives_the_command_for_a_torch_that_fits(driver, monkeypatch, nerfkit, values, words):
    monkeypatch.setattr(examine, "torch_build", lambda: TorchBuild("2.13.0+cpu", None))
    driver.set(0, **values)
    driver.set(1, **values)
    pip = install.pip_command("--force-reinstall torch --index-url https://download.pytorch.org/whl")
    printed = nerfkit("doctor", status=1).out
    assert words.format(pip=pip) in " ".join(printed.split())
    assert (pip in printed) == ("{pip}" in words)  # on one line


@pytest.mark.parametrize(
    ("build", "majors", "expected"),
    [
        (TorchBuild("2.13.0+cu126", "12.6"), (12, 8), (0, "warning", "cu130")),
        (TorchBuild("2.13.0+cu130", "13.0"), (6, 12), (0, "info", "cu126")),
        (TorchBuild("2.13.0+cu126", "12.6"), (6, 12), (1, "warning", "cu130")),
    ],
)
def test_doctor_warns_only_if_the_newest_gpu_has_no_kernels(driver, build, majors, expected):
    for index, major in enumerate(majors):
        driver.set(index, major=major)
    findings = install.install_findings(Sensors().wait_for_driver(), build)
    (found,) = (found for found in findings if found.device is not None)
    assert (found.device, found.severity) == expected[:2] and f"/{expected[2]}`" in found.advice


def test_train_warns_as_doctor_does_when_torch_cannot_use_the_gpu(driver, monkeypatch, train):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    warn_of_unused_gpu.cache_clear()
    for module in (examine, install):
        monkeypatch.setattr(module, "torch_build", lambda: TorchBuild("2.13.0+cpu", None))
    (found,) = (found for found in examine.examine_machine(Sensors()).findings if found.cause == "install")
    assert train("--device", "auto").count(f"warning: {found}") == 1
    assert str(found) in train("--device", "cuda", "--no_reload", status=2)
    assert "without CUDA" not in train("--device", "cpu", "--no_reload")


@pytest.mark.slow
def test_watch_keeps_reporting_until_ctrl_c(driver):
    command = [sys.executable, "-m", "nerfkit", "doctor", "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert "power_brake" not in json.dumps(json.loads(process.stdout.readline())["findings"])
        driver.set(0, reasons=0x88)
        assert any('"cause": "power_brake"' in process.stdout.readline() for _ in range(3))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == 1


@pytest.mark.slow
def test_pause_above_saves_and_waits_for_the_gpu_to_cool(driver, quick_samples, train, monkeypatch, caplog):

    # The run is on the CPU, so it is told that the stand-in GPU is its own.
    session = watching.Session
    monkeypatch.setattr(watching, "Session", lambda *fields: replace(session(*fields), on_gpu=True))
    driver.set(1, temperature=91)
    seen = []

    def cool():
        until(lambda: "is over 85" in caplog.text)
        driver.set(1, temperature=83)  # under the limit, and not yet by enough
        time.sleep(0.5)
        seen.extend([RunFolder(Path("logs/run")).checkpoints(), "pause ends" in caplog.text])
        driver.set(1, temperature=78)

    threading.Thread(target=cool).start()
    assert "temperature is 78" in train("--pause_above", 85, "--N_iters", 150)
    assert seen[0] is not None
    assert seen[1] is False
    assert '"cooling"' in Path("logs/run/telemetry.jsonl").read_text()
