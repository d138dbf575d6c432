"""The limits that Linux's control groups put on a process, as in a container or a Slurm job."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class Cgroups:
    """Reads cgroups v1 or v2. The limits of a process's own groups and of all their ancestors apply."""

    def __init__(self, root: Path = Path("/"), process: str = "self") -> None:
        self._cpu, self._memory = (list(_folders(root, process, name)) for name in ("cpu", "memory"))

    def quota_cores(self) -> float | None:
        """Return the cores' worth of CPU time that the tightest quota allows, or None if there is none."""
        limits = []
        for folder in self._cpu:
            version_1 = folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
            words = _words(folder / "cpu.max") or [word for path in version_1 for word in _words(path)]
            if words and words[0] not in ("max", "-1"):
                limits.append(int(words[0]) / int(words[1]))
        return min(limits, default=None)

    def throttling(self) -> dict[str, float]:
        """Return the counts of the quota's `periods`, and of those that were `throttled`, or neither."""
        tables = [_table(folder / "cpu.stat") for folder in self._cpu]
        if not (tables := [table for table in tables if "nr_periods" in table]):
            return {}
        tightest = max(tables, key=lambda table: table["nr_throttled"])
        return {"periods": tightest["nr_periods"], "throttled": tightest["nr_throttled"]}

    def memory(self, available: float, total: float) -> tuple[float, float]:
        """Return the machine's available and total bytes, lowered to what the groups allow."""
        for folder in self._memory:
            words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
            if words and words[0] != "max":
                # The page cache can be given back, so it is not counted.
                used = _table(folder / "memory.stat")
                available = min(available, int(words[0]) - used.get("anon", used.get("total_rss", 0)))
                total = min(total, int(words[0]))
        return available, total


def _folders(root: Path, process: str, controller: str) -> Iterator[Path]:
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc" / process / "cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / controllers
                path = Path(group.lstrip("/"))
                yield from (mount / part for part in (path, *path.parents) if (mount / part).is_dir())


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except FileNotFoundError:
        return []


def _table(path: Path) -> dict[str, float]:
    words = _words(path)
    return dict(zip(words[::2], map(float, words[1::2]), strict=True))
