"""Examine what people have saved or pasted: nvidia-smi's output, a trainer's log, telemetry, or several of those."""

import itertools
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nerfkit.text import decode_text
from nerfkit.watch.diagnosis.doubts import COLLECT, Doubt, gpu_doubts
from nerfkit.watch.diagnosis.snapshot import snapshot_findings
from nerfkit.watch.doctor.examine import Examination, replay
from nerfkit.watch.findings import INFO, SEVERITIES, Finding, duration, rate, with_cost
from nerfkit.watch.logs.nvidia_smi import read_smi, why_unreadable
from nerfkit.watch.logs.trainer import read_log
from nerfkit.watch.records import Gpu, Sample, Session, WatchError
from nerfkit.watch.telemetry import FILE_NAME, read_telemetry

STANDARD_INPUT = Path("-")
_LARGEST = 256 << 20
_SHORTEST_LOG = 6  # with fewer moments nothing can be seen to persist, so each is judged alone
# These causes count only if they last this long.
_BLIPS, _BLIP_S = ("hw_slowdown", "low_clock", "power_cap", "memory_pressure"), 3.0
_NO_SENSORS = "A trainer's log does not show why."
_FROM_THE_START = Doubt("A log cannot show that the run was not slow from its start.", COLLECT)


def examine_paths(paths: Sequence[Path]) -> Examination:
    """Examine them together. A fall that lasts to a log's end is put down to a fault in a GPU's readings."""
    parts = [part for path in paths for part in _examine(path)]
    if len(parts) == 1:
        return parts[0]
    findings: dict[object, Finding] = {}
    for found in sorted((found for part in parts for found in part.findings), key=_rank):
        findings[(found.cause, found.device, found.since_step, found.since_s or 0)] = found
    in_logs = [found for part in parts if not part.has_sensors for found in part.findings]
    falls = [found for found in findings.values() if found in in_logs and found.until_s is None]
    faults = [found for found in findings.values() if found.device is not None and found.severity != INFO]
    joined = list(findings.values())
    if falls and faults:
        fault = max(faults, key=lambda found: (found.until_s is None, _rank(found)))
        cause = {key: getattr(fault, key) for key in ("cause", "severity", "device", "advice")}
        explained = [replace(fall, **cause, observation=fault.evidence) for fall in falls]
        joined = explained + [found for found in joined if found is not fault and found not in falls]
    # The most telling readings are shown. One set that shows the GPUs under load settles the others' doubts.
    with_gpus = sorted(
        (part for part in parts if part.devices), key=lambda part: (_rank(part), not part.doubts)
    )
    is_settled = any(not part.doubts for part in with_gpus)
    doubts = [
        doubt for part in parts for doubt in part.doubts if not (is_settled and doubt.advice == COLLECT)
    ]
    return Examination(
        ", ".join(dict.fromkeys(part.source for part in parts)),
        with_gpus[-1].devices if with_gpus else (),
        joined,
        next((part.host for part in parts if part.host), None),
        next((part.comparison for part in parts if part.comparison), None),
        [note for part in parts for note in part.notes],
        list(dict.fromkeys(doubts)),
    )


def _rank(judged: Finding | Examination) -> int:
    return SEVERITIES.index(judged.severity or INFO)


def _examine(path: Path) -> list[Examination]:
    name = "standard input" if path == STANDARD_INPUT else str(path)
    try:
        if path != STANDARD_INPUT and path.is_dir():
            if not (path / FILE_NAME).is_file():
                raise WatchError(
                    f"{path}: there is no {FILE_NAME}, so this is not a run that has taken a step"
                )
            return [replay(name, read_telemetry(path / FILE_NAME))]
        if path == STANDARD_INPUT:
            data = sys.stdin.buffer.read(_LARGEST + 1)
        else:
            with path.open("rb") as file:
                data = file.read(_LARGEST + 1)
        if re.match(rb'\s*\{\s*"type"\s*:', data):
            is_file = path != STANDARD_INPUT and path.is_file()
            return [replay(name, read_telemetry(path, None if is_file else data.splitlines()))]
    except OSError as error:
        raise WatchError(f"{name}: {error.strerror}") from None
    if len(data) > _LARGEST:
        raise WatchError(f"{name}: over 256 MB, which is too large for a log")
    # Without its zeros, UTF-16 that PowerShell has appended to UTF-8, or that has lost a byte, can be read too.
    text = re.sub("[\0\ufeff\ufffd]", "", decode_text(data, "replace")).replace("\xa0", " ")
    parts, (steps, is_numbered) = [_examine_readings(name, each) for each in read_smi(text)], read_log(text)
    parts += [_examine_log(name, steps, is_numbered)] if steps else []
    if not parts:
        raise WatchError(f"{name}: {why_unreadable(text)}")
    return parts


def _examine_log(name: str, samples: Sequence[Sample], is_numbered: bool) -> Examination:
    examination, findings = replay(name, [Session(), *samples]), []
    for found in examination.findings:
        found = replace(found, observation=_NO_SENSORS, advice=COLLECT)
        if not is_numbered:  # its steps and times are made up, so only the speeds can be reported
            found = replace(with_cost(found, None), since_step=None, until_step=None, since_s=None)
            found = replace(found, until_s=found.until_s and 0.0)
        findings.append(found)
    speeds = [sample.steps / sample.busy_s for sample in samples if sample.busy_s]
    note = f"The log's speed is from {rate(min(speeds))} to {rate(max(speeds))} it/s"
    note += f", up to step {samples[-1].step:,}." if is_numbered else ". It does not number its steps."
    doubts = [*examination.doubts, _FROM_THE_START]
    return Examination(name, (), findings, notes=[note], doubts=doubts, has_sensors=False)


def _examine_readings(name: str, samples: Sequence[Sample]) -> Examination:
    last, is_log = samples[-1], len(samples) >= _SHORTEST_LOG
    each_second = {int(sample.t): sample for sample in samples}.values()
    findings = replay(name, [Session(), *each_second]).findings if is_log else []
    reported = {(found.cause, found.device) for found in findings}
    findings += [found for found in _moments(samples, is_log) if (found.cause, found.device) not in reported]
    notes = [
        "One snapshot."
        if len(samples) == 1
        else f"{len(samples):,} moments. The readings above are the last."
    ]
    notes += filter(None, (_ranges(samples, index) for index in range(len(last.gpus)) if len(samples) > 1))
    return Examination(
        name, last.gpus, findings, notes=notes, doubts=list(gpu_doubts(samples, range(len(last.gpus))))
    )


def _moments(samples: Sequence[Sample], is_log: bool) -> list[Finding]:
    """Return the most severe finding of any one moment for each cause and device, dated if it is in a log."""
    judged: dict[tuple[Gpu, ...], list[Finding]] = {}
    spans: dict[object, list[tuple[int, Finding]]] = {}
    for place, sample in enumerate(samples):
        if sample.gpus not in judged:
            judged[sample.gpus] = snapshot_findings(sample)
        for found in judged[sample.gpus]:
            spans.setdefault((found.cause, found.device, found.severity), []).append((place, found))
    worst: dict[object, Finding] = {}
    for seen in sorted(spans.values(), key=lambda seen: _rank(seen[0][1])):
        places, found = [place for place, _ in seen], seen[-1][1]
        if is_log and found.severity != INFO:
            if found.cause in _BLIPS and not _lasts(samples, places):
                continue
            until = samples[places[-1] + 1].t if places[-1] + 1 < len(samples) else None
            found = replace(found, since_s=samples[places[0]].t, until_s=until)
        worst[found.cause, found.device] = found
    return list(worst.values())


def _lasts(samples: Sequence[Sample], places: Sequence[int]) -> bool:
    start = places[0]
    for before, place in itertools.pairwise(places):
        start = start if place == before + 1 else place
        if samples[place].t - samples[start].t >= _BLIP_S:
            return True
    return False


def _ranges(samples: Sequence[Sample], index: int) -> str | None:
    parts = []
    for key, unit in (("temperature_c", "°C"), ("sm_clock_mhz", "MHz"), ("power_w", "W")):
        readings = (getattr(sample.gpus[index], key) for sample in samples if index < len(sample.gpus))
        if values := [value for value in readings if value is not None]:
            parts.append(f"{min(values):,.0f} to {max(values):,.0f} {unit}")
    return f"GPU {index} over all {duration(samples[-1].t)}: {', '.join(parts)}." if parts else None
