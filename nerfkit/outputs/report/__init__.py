"""One HTML page about a run, which needs no network."""

import base64
import logging
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from nerfkit.errors import InputError
from nerfkit.host.files import replacing
from nerfkit.outputs.pages import script, template
from nerfkit.outputs.report.charts import Timeline, time_charts
from nerfkit.outputs.report.explorer import explorer
from nerfkit.outputs.report.measurements import load_measurements
from nerfkit.runs.folder import RunFolder
from nerfkit.watch.examine import Examination, examine_path
from nerfkit.watch.findings import duration
from nerfkit.watch.telemetry import read_telemetry
from nerfkit.watch.verdict import evidence_text, readings, verdict

log = logging.getLogger(__name__)

_MOST_VALIDATION_IMAGES = 4


def write_report(run: Path, out: Path) -> Path:
    folder = RunFolder(run)
    if not folder.is_run():
        raise InputError(f"{run}: not a nerfkit run folder")
    if out.is_dir():
        raise InputError(f"{out}: --out must name a file, and this is a folder")
    examination = examine_path(run)
    timeline = Timeline(read_telemetry(folder.telemetry), folder.read_metrics())
    settings = run / "args.txt"
    settings_text = settings.read_text("utf-8", "replace") if settings.exists() else ""
    body = template(__name__, "run.html").substitute(
        name=escape(run.resolve().name),
        severity=examination.severity or "info",
        verdict=escape(verdict(examination)),
        findings="".join(_findings(examination)),
        readings="".join(f"<li>{escape(line)}</li>" for line in readings(examination)),
        charts=time_charts(timeline.panels(), examination.findings, timeline.end_s),
        phases="".join(_phases(timeline)),
        pictures="".join(_pictures(run)) or "<p>The run has written no image yet.</p>",
        scaling=_scaling(settings_text.partition("\nmodel = ")[2].partition("\n")[0]),
        settings=escape(settings_text),
    )
    return _write(out, run.resolve().name, body)


def write_explorer(measured: dict[str, Any], out: Path) -> Path:
    return _write(out, "Scaling", f"<h1>Is another device worth it?</h1>\n{explorer(measured)}")


def _write(out: Path, name: str, body: str) -> Path:
    page = template(__name__, "page.html").substitute(
        name=escape(name), script=script(__name__, "explorer.js")[1], body=body
    )
    with replacing(out) as partial:
        partial.write_text(page, "utf-8")
    return out


def _scaling(model: str) -> str:
    try:
        measured = load_measurements()
    except InputError as error:
        log.warning("%s.", error)
        return f"<p>{escape(str(error))}.</p>"
    if measured is None:
        return "<p>Run <code>nerfkit bench --scaling</code> on this machine, and then make this report again.</p>"
    return explorer(measured, model)


def _findings(examination: Examination) -> Iterator[str]:
    for found in examination.findings:
        yield f'<li class="{found.severity}">{escape(evidence_text(found))} <b>{escape(found.advice)}</b></li>'


def _phases(timeline: Timeline) -> Iterator[str]:
    total = sum(timeline.seconds_by_phase.values())
    for name, seconds in sorted(timeline.seconds_by_phase.items(), key=lambda item: -item[1]):
        if seconds > 0:
            time = f"{seconds:.2g} s" if seconds < 10 else duration(seconds)
            bar = f'<div class="bar" style="width:{seconds / total:.1%}"></div>'
            yield f"<tr><th>{escape(name)}</th><td>{time}</td><td>{seconds / total:.1%}</td><td>{bar}</td></tr>"


def _pictures(run: Path) -> Iterator[str]:
    # A resumed run's preview is newer than the final image of its earlier end.
    latest = sorted(filter(Path.exists, (run / "final.png", run / "preview.png")), key=_age)
    for path in (*latest[:1], *sorted(run.glob("val_*.png"), key=_age)[:_MOST_VALIDATION_IMAGES]):
        data, name = base64.b64encode(path.read_bytes()).decode(), escape(path.name)
        yield f'<figure><img alt="{name}" src="data:image/png;base64,{data}"><figcaption>{name}</figcaption></figure>'


def _age(path: Path) -> float:
    return -path.stat().st_mtime
