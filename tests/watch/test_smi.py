"""`nerfkit doctor` on saved nvidia-smi output."""

import csv
import json
import random
import re
from pathlib import Path

import pytest

from nerfkit.watch.doctor.saved_files import examine_paths
from nerfkit.watch.doctor.verdict import as_text
from nerfkit.watch.records import WatchError

TEXT = """
==============NVSMI LOG==============

Timestamp                                 : Tue Mar  3 10:00:00 2026
Attached GPUs                             : 1
GPU 00000000:01:00.0
    Product Name                          : NVIDIA GeForce RTX 3090
    Fan Speed                             : 100 %
    Clocks Throttle Reasons
        Idle                              : Not Active
        SW Power Cap                      : Not Active
        SW Thermal Slowdown               : Active
    FB Memory Usage
        Total                             : 24576 MiB
        Used                              : 6300 MiB
        Free                              : 17960 MiB
    BAR1 Memory Usage
        Total                             : 256 MiB
        Used                              : 255 MiB
        Free                              : 1 MiB
    Utilization
        Gpu                               : 99 %
    Temperature
        GPU Current Temp                  : 90 C
    Clocks
        SM                                : 420 MHz
    Max Clocks
        SM                                : 2100 MHz
"""
XML = """<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log><gpu id="00000000:01:00.0"><product_name>NVIDIA GeForce RTX 3090</product_name>
<fan_speed>100 %</fan_speed><clocks_event_reasons>
<clocks_event_reason_sw_thermal_slowdown>Active</clocks_event_reason_sw_thermal_slowdown></clocks_event_reasons>
<fb_memory_usage><total>24576 MiB</total><used>6300 MiB</used><free>17960 MiB</free></fb_memory_usage>
<utilization><gpu_util>99 %</gpu_util></utilization><temperature><gpu_temp>90 C</gpu_temp></temperature>
<clocks><sm_clock>420 MHz</sm_clock></clocks><max_clocks><sm_clock>2100 MHz</sm_clock></max_clocks>
</gpu></nvidia_smi_log>
"""
CSV = """name, fan.speed [%], clocks_throttle_reasons.active, memory.total [MiB], memory.used [MiB], \
memory.free [MiB], utilization.gpu [%], temperature.gpu, clocks.current.sm [MHz], clocks.max.sm [MHz]
NVIDIA GeForce RTX 3090, 100 %, 0x0000000000000020, 24576 MiB, 6300 MiB, 17960 MiB, 99 %, 90, 420 MHz, 2100 MHz
"""
FORMATS = {"text": TEXT, "xml": XML, "csv": CSV}
PASTES = {
    "as it is": str.encode,
    "after a prompt": lambda text: f"$ nvidia-smi --query-gpu=fan.speed,name\n{text}$ ".encode(),
    "from PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 that has lost a byte": lambda text: text.encode("utf-16")[1:],
    "UTF-16 without a mark, after a prompt": lambda text: f"船> nvidia-smi\n{text}".encode("utf-16-le"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "with a UTF-8 mark": lambda text: text.encode("utf-8-sig"),
    "from a forum": lambda text: f"It is slow:\n```\n{re.sub('(?m)^ +', '', text)}```\nAny ideas?".encode(),
}


def examined(data):
    Path("paste").write_bytes(data.encode() if isinstance(data, str) else data)
    return examine_paths([Path("paste")])


def summary(examination):
    return [(found.cause, found.severity, found.device) for found in examination.findings]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("paste", PASTES)
def test_every_format_and_paste_reads_the_same(form, paste):
    examination = examined(PASTES[paste](FORMATS[form]))
    (gpu,) = examination.devices
    assert (gpu.temperature_c, gpu.sm_clock_mhz, gpu.memory_used_mib) == (90, 420, 6300)
    assert examination.devices == examined(TEXT).devices
    assert summary(examination) == [("thermal", "warning", 0)]


@pytest.mark.parametrize("form", FORMATS)
def test_a_paste_cut_anywhere_never_gives_a_wrong_number(form):
    text = FORMATS[form]
    (whole,) = examined(text).devices
    read = 0
    for length in range(len(text)):
        try:
            (gpu,) = examined(text[:length]).devices
        except WatchError:
            continue
        read += 1
        for key in ("temperature_c", "sm_clock_mhz", "max_sm_clock_mhz", "memory_free_mib", "fan_percent"):
            assert getattr(gpu, key) in (None, getattr(whole, key)), text[:length]
    assert read > 50


@pytest.mark.parametrize("form", FORMATS)
def test_damaged_pastes_raise_nothing_but_watch_errors(form):
    generator = random.Random(0)
    read = 0
    for _ in range(400):
        data = bytearray(FORMATS[form].encode())
        for _ in range(generator.randint(1, 12)):
            data[generator.randrange(len(data))] = generator.choice(b'\0\n\xff<>&:,"-.09 \x1b')
        try:
            assert "\x1b" not in as_text(examined(bytes(data)), 80)
            read += 1
        except WatchError:
            pass
    assert read > 100


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"Cap                      : Not": "Cap :"}, [("power_cap", "info", 0)]),
        ({"17960": "2000"}, [("memory_pressure", "info", 0)]),
        ({"17960": "200"}, [("memory_pressure", "warning", 0)]),
        ({"17960": "200", "99 %": "0 %"}, [("memory_pressure", "info", 0)]),
        (
            {"    Max Clocks": "Processes\nType : C\nType : C\nType : G\nMax Clocks"},
            [("gpu_contention", "info", 0)],
        ),
        (
            {"    FB": "Clocks Event Reasons Counters\nSW Thermal Slowdown : 9000000 us\nFB"},
            [("thermal", "info", 0)],
        ),
        ({"100 %": "GPU is lost"}, [("gpu_lost", "critical", 0)]),
        (
            {"2100 MHz": "2100 MHz\nUnable to determine the device handle for GPU1: Unknown Error"},
            [("gpu_lost", "critical", 1)],
        ),
    ],
)
def test_what_one_snapshot_can_say(changes, expected):
    text = TEXT.replace(": Active", ": Not Active").replace("420 MHz", "1905 MHz").replace("90 C", "70 C")
    for old, new in changes.items():
        text = text.replace(old, new)
    assert summary(examined(text)) == expected


def log(rows, identified=True):
    """Two GPUs, every two seconds. `rows` are the second GPU's mask and clock."""
    column = "index, " if identified else ""
    lines = [f"timestamp, {column}clocks_event_reasons.active, clocks.sm [MHz], utilization.gpu [%]"]
    for moment, second in enumerate(rows):
        for index, (mask, clock) in enumerate([(0x4, 1900), second]):
            stamp = f"2026/03/03 10:{moment // 30:02}:{moment % 30 * 2:02}.00{index}"
            cell = f"{index}, " if identified else ""
            lines.append(f"{stamp}, {cell}{mask:#018x}, {clock}, 99")
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("identified", [True, False])
@pytest.mark.parametrize(
    ("trouble", "cause"), [((0x20, 420), "thermal"), ((0x4, 900), "power_cap"), ((0x8, 900), "hw_slowdown")]
)
def test_a_log_over_time_dates_trouble_that_has_passed(trouble, cause, identified):
    examination = examined(log([(0x4, 1900)] * 30 + [trouble] * 30 + [(0x0, 1900)] * 30, identified))
    (found,) = [found for found in examination.findings if found.severity != "info"]
    assert (found.cause, found.device) == (cause, 1)
    assert (found.since_s, found.until_s) == (pytest.approx(60, abs=7), pytest.approx(120, abs=7))
    assert "of 1,900 MHz" in found.evidence


def test_blips_in_a_log_are_no_warning():
    assert examined(log(([(0x4, 1900)] * 9 + [(0x8, 1700)]) * 5)).severity == "info"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no GPU readings"),
        ("name,age\nAda,36\n", "no GPU readings"),
        ("<html><gpu/></html>", "no GPU readings"),
        ("0, 87, 58.36 W\n", "with its header"),
        ("| NVIDIA-SMI 510.47   Driver Version: 510.47 |", "no GPU readings"),
        ("Failed to initialize NVML: Driver/library version mismatch", "version mismatch"),
    ],
)
def test_other_text_is_a_clear_error(nerfkit, text, message):
    Path("other.txt").write_text(text)
    printed = nerfkit("doctor", "other.txt", "--json", status=2)
    assert (printed.out, "other.txt" in printed.err, message in printed.err) == ("", True, True)


def test_the_report_gives_verdict_then_evidence_then_advice(nerfkit):
    Path("hot.txt").write_text(TEXT)
    printed = nerfkit("doctor", "hot.txt", status=1).out
    assert printed.startswith("WARNING: thermal throttling on GPU 0.")
    assert printed.index("90 °C, fan 100%") < printed.index("Check the cooling")
    assert max(map(len, printed.splitlines())) <= 100


@pytest.mark.real_data
def test_every_public_recording(nerfkit, real_data):
    folder = real_data / "nvidia_smi"
    warnings = {
        "l4x2_sw_thermal.csv": [("thermal", 0)],
        "535_h100x8_powerbrake.txt": [("power_brake", n) for n in range(8)],
    }
    rows = list(csv.DictReader((folder / "SOURCES.tsv").read_text().splitlines(), delimiter="\t"))
    assert len(rows) == len(list(folder.iterdir())) - 1
    for row in rows:
        name = row["file"]
        result = json.loads(nerfkit("doctor", folder / name, "--json", status=name in warnings).out)
        serious = [
            (found["cause"], found["device"]) for found in result["findings"] if found["severity"] != "info"
        ]
        assert serious == warnings.get(name, []), name
        temperatures = [None if text in ("N/A", "0") else int(text) for text in row["temp"].split(",")]
        assert [device["temperature_c"] for device in result["devices"]] == temperatures, name
        active = [reason for device in result["devices"] for reason in device["throttle_reasons"] or ()]
        listed = re.findall(r"(\w+)\((\d+)\)", re.sub(r"\bidle", "gpu_idle", row["active reasons"]))
        assert sorted(active) == sorted(reason for reason, count in listed for _ in range(int(count))), name
