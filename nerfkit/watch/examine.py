"""What `nerfkit doctor` examines: this machine, a run's telemetry, or saved `nvidia-smi` output."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

from nerfkit.watch import evidence
from nerfkit.watch.causes import faults
from nerfkit.watch.diagnosis import Diagnosis
from nerfkit.watch.fallbacks import fallback_finding, fallback_findings
from nerfkit.watch.findings import CRITICAL, INFO, SEVERITIES, WARNING, Finding, duration, finding
from nerfkit.watch.install import install_findings, torch_build
from nerfkit.watch.monitor import Monitor
from nerfkit.watch.published import Comparison, not_comparable
from nerfkit.watch.records import Gpu, Host, Sample, Session, WatchError
from nerfkit.watch.sensors import Sensors
from nerfkit.watch.smi import read_smi
from nerfkit.watch.telemetry import FILE_NAME, read_telemetry

_RATE_INTERVAL_S, _TIMEOUT_S = 0.2, 5.0
_SHORTEST_LOG = 6  # with fewer moments nothing can be seen to persist, so each is judged alone
_NORMAL = "That is normal unless the speed falls with it."


@dataclass(frozen=True)
class Examination:
    source: str
    devices: tuple[Gpu, ...]
    findings: list[Finding]
    host: Host | None = None
    comparison: Comparison | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def severity(self) -> str | None:
        return max((found.severity for found in self.findings), key=SEVERITIES.index, default=None)


def examine_machine(sensors: Sensors, cache: Path | None = None) -> Examination:
    driver = sensors.wait_for_driver()
    sensors.read(_TIMEOUT_S)
    time.sleep(_RATE_INTERVAL_S)
    sample = Sample(0.0, **sensors.read(_TIMEOUT_S)._asdict())
    build = torch_build()
    findings = [*install_findings(driver, build), *_snapshot_findings(sample)]
    findings += fallback_findings(cache) if cache else []
    problem = driver.problem and f"No GPU can be read: {driver.problem}."
    notes = [problem or f"NVIDIA driver {driver.version}."]
    if build:
        cuda = f"built for CUDA {build.cuda}" if build.cuda else "without CUDA"
        notes.append(f"torch {build.version}, {cuda}.")
    return Examination("this machine", sample.gpus, findings, sample.host, notes=notes)


def with_monitor(machine: Examination, monitor: Monitor) -> Examination:
    """Return an examination of this machine, updated with what a watchdog has seen since."""
    if (latest := monitor.latest) is None:
        return machine
    watched = {index: gpu for index, gpu in enumerate(latest.gpus) if gpu != Gpu()}
    devices = tuple(watched.get(index, gpu) for index, gpu in enumerate(machine.devices))
    findings = [found for found in machine.findings if found.cause in ("install", "kernel_fallback")]
    findings = _with_latest(findings + monitor.diagnosis.findings, replace(latest, gpus=devices))
    comparison = monitor.diagnosis.comparison()
    return replace(machine, devices=devices, host=latest.host, findings=findings, comparison=comparison)


def examine_path(path: Path) -> Examination:
    try:
        if path.is_dir() and not (path / FILE_NAME).is_file():
            raise WatchError(f"{path}: there is no {FILE_NAME}, so this is not a run that has taken a step")
        file = path / FILE_NAME if path.is_dir() else path
        with file.open("rb") as opened:
            recorded = file != path or (file.is_file() and opened.read(9) == b'{"type":"')
        return replay(str(path), read_telemetry(file)) if recorded else _examine_smi(path)
    except OSError as error:
        raise WatchError(f"{path}: {error.strerror}") from None


def replay(source: str, records: Iterable[Session | Sample]) -> Examination:
    """Return the findings that the sessions printed. Their times run on from one session to the next."""
    sessions: list[tuple[float, Diagnosis]] = []
    session, last, count, devices = Session(), Sample(0.0), 0, tuple[Gpu, ...]()
    for record in records:
        if isinstance(record, Session):
            session = record
            sessions.append((sessions[-1][0] + last.t if sessions else 0.0, Diagnosis(record)))
            last = replace(last, t=0.0)
        else:
            sessions[-1][1].add(record)
            last, count, devices = record, count + 1, record.gpus or devices

    findings = []
    for (start, diagnosis), following in zip_longest(sessions, [start for start, _ in sessions[1:]]):
        for found in diagnosis.findings:
            until = following if found.until_s is None else found.until_s + start
            findings.append(replace(found, since_s=(found.since_s or 0) + start, until_s=until))
    findings += [fallback_finding(session.fallback)] if session.fallback else []
    notes = [f"{count:,} samples{'' if last.step is None else f', up to step {last.step:,}'}."]
    if last.step is not None and not any(diagnosis.settled for _, diagnosis in sessions):
        notes.append("That is too few steps to judge the speed.")
    if session.differences:
        notes.append(not_comparable(session.differences))
    return Examination(source, devices, findings, last.host, sessions[-1][1].comparison(), notes)


def _with_snapshots(findings: list[Finding], samples: Iterable[Sample]) -> list[Finding]:
    """Return `findings`, plus the most severe snapshot finding for each cause and device that they lack."""
    reported = {(found.cause, found.device) for found in findings}
    seen = [found for sample in samples for found in _snapshot_findings(sample)]
    seen.sort(key=lambda found: SEVERITIES.index(found.severity))
    worst = {(found.cause, found.device): found for found in seen}
    return findings + [found for key, found in worst.items() if key not in reported]


def _with_latest(lasting: list[Finding], latest: Sample) -> list[Finding]:
    # With a history to go by, one moment of the general slowdown flag is just a change of clock.
    findings = _with_snapshots(lasting, [latest])
    return [found for found in findings if found in lasting or found.cause != "hw_slowdown"]


def _examine_smi(path: Path) -> Examination:
    samples = read_smi(path)
    last = samples[-1]
    if len(samples) < _SHORTEST_LOG:
        findings = _with_snapshots([], samples)
    else:
        findings = _with_latest(replay(str(path), [Session(), *samples]).findings, last)
    count = len(samples)
    notes = ["One snapshot." if count == 1 else f"{count:,} moments; the readings are the last."]
    if any(gpu.throttle_reasons is None for gpu in last.gpus):
        notes.append("It has no throttle reasons for some GPUs, so throttling cannot be ruled out.")
    return Examination(str(path), last.gpus, findings, notes=notes)


def _snapshot_findings(sample: Sample) -> list[Finding]:
    """Return what one sample shows: the most severe finding for each cause and device."""
    found: dict[tuple[str, int | None], Finding] = {}
    for index, gpu in enumerate(sample.gpus):
        for each in (*faults([sample], index, 1.0, None), *_gpu(index, gpu)):
            found.setdefault((each.cause, index), each)
    return [*found.values(), *_host(sample.host)]


def _gpu(index: int, gpu: Gpu) -> Iterator[Finding]:
    reasons, free = gpu.throttle_reasons or (), evidence.free_share(gpu)
    if gpu.lost:
        yield finding("gpu_lost", CRITICAL, index, evidence.lost_text(index))
    if "sw_thermal_slowdown" in reasons:
        text = f"GPU {index} raises its thermal flag while idle, as some laptops always do."
        yield finding("thermal", INFO, index, text, "Look again under load.")
    if "sw_power_cap" in reasons:
        yield finding("power_cap", INFO, index, evidence.cap_text(index, gpu), _NORMAL)
    if evidence.nearly_full(gpu) and evidence.is_busy(gpu):
        yield finding("memory_pressure", WARNING, index, evidence.memory_text(index, gpu))
    elif free is not None and free < 0.1:
        yield finding("memory_pressure", INFO, index, evidence.memory_text(index, gpu), _NORMAL)
    if (gpu.processes or 0) > 1:
        text = f"GPU {index} runs {gpu.processes} compute processes."
        yield finding("gpu_contention", INFO, index, text, "Jobs on one GPU share its time.")
    for cause, seconds, why in (
        ("thermal", gpu.thermal_s, "heat"),
        ("power_brake", gpu.power_brake_s, "a power brake"),
        ("power_cap", gpu.power_cap_s, "its power limit"),
    ):
        if seconds and seconds >= 1:
            text = f"GPU {index} has been held back by {why} for {duration(seconds)} since the driver loaded."
            yield finding(cause, INFO, index, text, "A total does not say when. Look again under load.")


def _host(host: Host) -> Iterator[Finding]:
    cores, available, total = host.cores or 1, host.memory_available_mib, host.memory_total_mib
    if available is not None and total and available < 0.03 * total:
        text = f"The host has {available:,.0f} of {total:,.0f} MiB available."
        yield finding("memory_pressure", WARNING, None, text)
    if host.other_cores is not None and host.other_cores > 0.4 * cores:
        text = f"Other processes use {host.other_cores:.1f} of {cores} cores."
        yield finding("cpu_contention", INFO, None, text)
    if host.quota_cores is not None and host.quota_cores < cores:
        text = f"A CPU quota allows {host.quota_cores:.3g} of the {cores} visible cores."
        yield finding("cpu_quota", INFO, None, text)
