import itertools

import pytest

from nerfkit.watch.sensors import host
from nerfkit.watch.sensors.host import HostSensors


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Files of a made-up /proc and /sys, on a clock that makes each reading two seconds after the last."""
    readings = itertools.count()
    clock = [0.0]
    monkeypatch.setattr(host, "time", type("Clock", (), {"monotonic": staticmethod(lambda: clock[0])}))

    def files(contents):
        clock[0] = 2.0 * next(readings)
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return files


@pytest.mark.parametrize(
    ("membership", "limits", "statistics"),
    [
        (
            "0::/pod/box\n",
            {
                "pod/cpu.max": "150000 100000",
                "pod/box/cpu.max": "max 100000",
                "pod/memory.max": str(1 << 30),
                "pod/memory.stat": f"anon {1 << 28}",
            },
            "pod/cpu.stat",
        ),
        (
            "3:cpu,cpuacct:/box\n2:memory:/box\n",
            {
                "cpu,cpuacct/box/cpu.cfs_quota_us": "150000",
                "cpu,cpuacct/box/cpu.cfs_period_us": "100000",
                "memory/box/memory.limit_in_bytes": str(1 << 30),
                "memory/box/memory.stat": f"total_rss {1 << 28}",
            },
            "cpu,cpuacct/box/cpu.stat",
        ),
    ],
    ids=["v2, limited by an ancestor", "v1"],
)
def test_cgroups_and_pressure(tmp_path, write, membership, limits, statistics):
    def counters(n):
        pressure = {
            f"proc/pressure/{kind}": f"some avg10=0.00 total={n * 500_000}\n"
            for kind in ("cpu", "memory", "io")
        }
        waiting = {"proc/self/task/7/schedstat": f"5 {n * 10**9} 1"}
        return (
            pressure
            | waiting
            | {f"sys/fs/cgroup/{statistics}": f"nr_periods {20 * n}\nnr_throttled {15 * n}\n"}
        )

    write(
        {"proc/self/cgroup": membership}
        | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
        | counters(4)
    )
    sensors = HostSensors(tmp_path)
    assert sensors.read().quota_share is None
    write(counters(5))
    reading = sensors.read()
    assert (reading.quota_cores, reading.quota_share, reading.waiting_cores) == (1.5, 0.75, 0.5)
    assert (reading.memory_total_mib, reading.memory_available_mib, reading.io_pressure) == (1024, 768, 0.25)
    assert reading.failed == ()


def test_absent_files_are_unsupported_and_garbled_ones_have_failed(tmp_path, write):
    write({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "lots 1"})
    sensors = HostSensors(tmp_path)
    sensors.read()
    write({})
    reading = sensors.read()
    assert (reading.cpu_pressure, reading.thermal_share, reading.quota_cores) == (None, None, None)
    assert reading.failed == ("quota",)
    assert reading.own_cores is not None
