"""Find which of a run's ranks holds the others up, and why."""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nerfkit.watch.diagnosis.causes import explain
from nerfkit.watch.diagnosis.readings import median_of
from nerfkit.watch.findings import WARNING, Finding, finding
from nerfkit.watch.records import Rank, Sample, Session

_ROUNDS = 4  # of reports, over which the ranks are compared
_SLOWER, _RECOVERED = 1.3, 1.15  # ratios of the slowest rank's time to the others'
_KEPT_WAITING = 0.2  # a share of its threads' time. Healthy ranks on one host do not wait for cores.


def suspected_cause(samples: Sequence[Sample], session: Session) -> Finding | None:
    """Return the cause that a rank's own sensors suggest, in case it turns out to be the slow one."""
    if not samples:
        return None
    hosts = [sample.host for sample in samples]
    names = "own_cores", "waiting_cores", "steal_cores"
    own, waiting, stolen = (median_of(hosts, name) or 0.0 for name in names)
    is_kept_waiting = waiting > _KEPT_WAITING * (own + waiting) > 0
    # Other processes' load is left out, since that includes the other ranks. So is the hypervisor's, if
    # the rank loses more by waiting for a core.
    ignored: dict[str, Any] = {"other_cores": None}
    if is_kept_waiting and waiting > stolen:
        ignored["steal_cores"] = None
    alone = [replace(sample, host=replace(sample.host, **ignored)) for sample in samples]
    step_s = sum(sample.busy_s for sample in samples) / max(1, sum(sample.steps for sample in samples))
    if found := next(explain(alone, (), session.gpu_indices(samples[-1]), max(step_s / 2, 1e-9)), None):
        return found
    if is_kept_waiting:
        text = f"Its threads wait for a core {waiting / (own + waiting):.0%} of the time that they could run."
        return finding("cpu_contention", WARNING, None, text)
    return None


class Stragglers:
    """Finds the slow rank. All ranks step together, so only their own work's time tells them apart."""

    def __init__(self) -> None:
        self._rounds: deque[tuple[Rank, ...]] = deque(maxlen=_ROUNDS)
        self.finding: Finding | None = None

    def add(self, sample: Sample) -> None:
        if sample.ranks:
            self._rounds.append(sample.ranks)
            self.finding = self._judge() if len(self._rounds) == _ROUNDS else None

    def _judge(self) -> Finding | None:
        histories = list(zip(*self._rounds, strict=False))
        times = [statistics.median(report.own_s for report in reports) for reports in histories]
        rank = times.index(max(times))
        usual = statistics.median(times[:rank] + times[rank + 1 :] or times)
        if not times[rank] > usual * (_RECOVERED if self.finding else _SLOWER) > 0:
            return None
        text = (
            f"Rank {rank} on {histories[rank][-1].host} holds the others up: its share of a step takes "
            f"{times[rank] * 1e3:,.3g} ms, and theirs {usual * 1e3:,.3g} ms."
        )
        work = [sum(report.samples for report in each) for each in histories]
        blamed = [report for report in histories[rank] if report.cause]
        if 2 * len(blamed) >= _ROUNDS:
            text += f" {blamed[-1].evidence}"
            return Finding(blamed[-1].cause or "", WARNING, None, text, blamed[-1].advice or "", rank=rank)
        if work[rank] > _RECOVERED * statistics.median(work[:rank] + work[rank + 1 :]):
            text += " Its rays meet more of the scene."
            return Finding("more_work", WARNING, None, text, "A larger batch evens that out.", rank=rank)
        text += " No sensor shows why."
        return Finding("unknown", WARNING, None, text, "Check whether its device is a slower one.", rank=rank)
