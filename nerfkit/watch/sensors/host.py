"""The host's sensors: CPU shares, steal, quota, pressure, heat and memory. Most exist only on Linux."""

import contextlib
import time
from pathlib import Path
from typing import Any

import psutil

from nerfkit.watch.records import Host
from nerfkit.watch.sensors.cgroups import Cgroups

_MIB = 2**20
_BUSY_TIMES = "user", "nice", "system", "irq", "softirq"
_LIST_CHILDREN_EVERY_S = 5  # it walks every process of the machine


class HostSensors:
    """Reads the host's sensors. Rates are since the reading before, so the first reading has none."""

    def __init__(self, root: Path = Path("/"), pid: int | None = None) -> None:
        self._root = root
        self._process = psutil.Process(pid)
        self._name = str(pid or "self")  # under /proc
        self._cgroups = Cgroups(root, self._name)
        self._before: dict[str, float] = {}
        self._children: list[psutil.Process] = []
        self._listed = -float("inf")

    def read(self) -> Host:
        counters = {"time": time.monotonic()}  # running totals, which become rates
        levels: dict[str, float] = {}
        failed = []
        cumulative = self._cpu, self._waiting, self._cgroups.throttling, self._heat, self._pressure
        for sensor in (*cumulative, self._quota, self._memory):
            try:
                (counters if sensor in cumulative else levels).update(sensor())
            except (FileNotFoundError, PermissionError):
                pass  # not supported
            except (OSError, ValueError, LookupError, psutil.Error):
                failed.append(sensor.__name__.lstrip("_"))

        # A total can fall, when a thread or a child process ends.
        change = {key: max(0.0, counters[key] - old) for key, old in self._before.items() if key in counters}
        self._before = counters
        seconds = change.pop("time", 0)
        rates = {key: value / seconds for key, value in change.items()} if seconds else {}
        if "busy" in rates:
            rates["other_cores"] = max(0.0, rates.pop("busy") - rates["own_cores"])
        if "periods" in rates:
            periods, throttled = rates.pop("periods"), rates.pop("throttled")
            rates["quota_share"] = throttled / periods if periods else 0.0
        rounded: dict[str, Any] = {key: round(value, 3) for key, value in (rates | levels).items()}
        return Host(len(self._cores()), **rounded, failed=tuple(failed))

    def _cores(self) -> list[int]:
        pinned = getattr(self._process, "cpu_affinity", None)  # absent on macOS
        return pinned() if pinned else list(range(psutil.cpu_count() or 1))

    def _cpu(self) -> dict[str, float]:
        every = psutil.cpu_times(percpu=True)
        ours = [every[core]._asdict() for core in self._cores() if core < len(every)]
        busy = sum(times.get(kind, 0) for times in ours for kind in _BUSY_TIMES)
        if time.monotonic() > self._listed + _LIST_CHILDREN_EVERY_S:
            self._children = self._process.children(recursive=True)
            self._listed = time.monotonic()
        own = sum(self._process.cpu_times()[:4])
        for child in self._children:  # such as a data loader's workers
            with contextlib.suppress(psutil.Error):
                own += sum(child.cpu_times()[:4])
        steal = {"steal_cores": sum(times["steal"] for times in ours)} if ours and "steal" in ours[0] else {}
        return {"busy": busy, "own_cores": own, **steal}

    def _waiting(self) -> dict[str, float]:
        waits = []
        names = self._name, *(str(child.pid) for child in self._children)
        for task in (task for name in names for task in (self._root / "proc" / name).glob("task/*")):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                waits.append(int((task / "schedstat").read_text().split()[1]))
        return {"waiting_cores": sum(waits) / 1e9} if waits else {}

    def _quota(self) -> dict[str, float]:
        return {"quota_cores": cores} if (cores := self._cgroups.quota_cores()) else {}

    def _heat(self) -> dict[str, float]:
        folder = self._root / f"sys/devices/system/cpu/cpu{self._cores()[0]}/thermal_throttle"
        times = [int((folder / f"{part}_throttle_total_time_ms").read_text()) for part in ("core", "package")]
        return {"thermal_share": max(times) / 1e3}

    def _pressure(self) -> dict[str, float]:
        folder = self._root / "proc/pressure"
        try:
            lines = {kind: (folder / kind).read_text().splitlines()[0] for kind in ("cpu", "memory", "io")}
        except OSError:  # when the kernel has PSI switched off, the files are missing or unreadable
            return {}
        return {f"{kind}_pressure": int(line.rpartition("total=")[2]) / 1e6 for kind, line in lines.items()}

    def _memory(self) -> dict[str, float]:
        machine = psutil.virtual_memory()
        infos = [self._process.memory_info()]
        for child in self._children:  # a trainer that a script has started
            with contextlib.suppress(psutil.Error):
                infos.append(child.memory_info())
        own = max(info.rss - getattr(info, "shared", 0) for info in infos)
        available, total = self._cgroups.memory(float(machine.available), float(machine.total))
        sizes = {"own": own, "available": available, "total": total}
        return {f"memory_{name}_mib": size // _MIB for name, size in sizes.items()}
