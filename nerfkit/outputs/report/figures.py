"""What a report knows of a run, and its main figures."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from nerfkit.config.files import run_in
from nerfkit.errors import InputError
from nerfkit.files import public_name
from nerfkit.models.registry import short_name
from nerfkit.outputs.report.charts import Timeline
from nerfkit.runs.config_file import written_values
from nerfkit.runs.folder import RunFolder
from nerfkit.runs.result import read_result
from nerfkit.runs.sharing import without_paths
from nerfkit.text import decode_text
from nerfkit.watch.doctor.examine import replay
from nerfkit.watch.doctor.verdict import verdict
from nerfkit.watch.findings import duration, rate
from nerfkit.watch.records import Sample, Session
from nerfkit.watch.telemetry import FILE_NAME, read_telemetry

log = logging.getLogger(__name__)


class RecordedRun:
    """The records of a run folder, or of a telemetry file alone."""

    def __init__(self, path: Path) -> None:
        folder = RunFolder(path)
        if not (path.is_file() or folder.is_run()):
            raise InputError(f"{path}: not a nerfkit run folder, nor a telemetry file")
        if path.is_dir() and not folder.telemetry.is_file():
            raise InputError(f"{path}: there is no {FILE_NAME}, so this is not a run that has taken a step")
        self.path = path
        whole = path.resolve().parent  # `reconstruct` gives every run the same name
        self.name = whole.name if run_in(whole) == path.resolve() else path.resolve().name
        records = list(map(_without_home, read_telemetry(path if path.is_file() else folder.telemetry)))
        self.examination = replay(public_name(path), records)
        self.timeline = Timeline(records, folder.read_metrics())
        settings = path / "args.txt"
        written = written_values(decode_text(settings.read_bytes(), "replace") if settings.exists() else "")
        self.datadir = written.get("datadir", "")
        self.settings = without_paths(written)  # reports get shared
        self.figures = self._figures(records)

    def _figures(self, records: list[Session | Sample]) -> dict[str, Any]:
        """Return a row of `report --json`. A figure that was not recorded is None."""
        samples = [record for record in records if isinstance(record, Sample)]
        stepped = [sample for sample in samples if sample.steps and "suspended" not in sample.pauses]
        busy_s = sum(each.busy_s for each in stepped)
        work = sum(each.samples for each in stepped)
        cores = [s.host.own_cores for s in stepped if s.host.own_cores is not None and not s.pauses]
        try:
            result = read_result(self.path)
        except InputError as error:
            log.warning("%s, so the report has no score.", error)
            result = {}
        host_mib = [each.host.memory_own_mib or 0 for each in samples] + [result.get("peak_memory_mib", 0)]
        gpu_mib = [each.allocator.reserved_mib or 0 for each in samples if each.allocator]
        scene = self.settings.get("datadir")
        parent = Path(self.datadir).parent
        if (parent / "reconstruct.json").exists():  # `reconstruct` gives every scene the same name
            scene = f"{parent.name}/{scene}"
        return {
            "run": public_name(self.path),
            "scene": scene,
            "model": short_name(self.settings.get("model", "")) or None,
            "device": self._device(next(each for each in reversed(records) if isinstance(each, Session))),
            "step": samples[-1].step if samples else None,
            "elapsed_s": self.timeline.end_s,
            "iters_per_s": sum(each.steps for each in stepped) / busy_s if busy_s else None,
            "samples_per_s": work / busy_s if busy_s and work else None,
            "cores_used": sum(cores) / len(cores) if cores else None,
            "psnr": result.get("psnr"),
            **{f"psnr_{key}": result.get(key) for key in ("step", "split", "views")},
            "peak_memory_mib": max(host_mib) or None,
            "peak_gpu_memory_mib": max(gpu_mib, default=None),
            "verdict": verdict(self.examination),
        }

    def _device(self, session: Session) -> str | None:
        gpus = self.examination.devices
        names = [gpus[index].name for index in session.gpu_indices(Sample(0.0, gpus=gpus))]
        name = session.device or ", ".join(filter(None, names))
        return name or ("cpu" if session.on_gpu is False else None)


def _without_home(record: Session | Sample) -> Session | Sample:
    """Hide the user's home folder, which appears where a kernel fallback quotes a compiler's error."""
    if isinstance(record, Session) and record.fallback and Path.home().name:
        return replace(record, fallback=record.fallback.replace(str(Path.home()), "~"))
    return record


def figure_texts(figures: dict[str, Any]) -> dict[str, str | None]:
    """Return each main figure under its title, or None for one that was not recorded."""

    def text(key: str, form: str) -> str | None:
        return None if figures[key] is None else form.format(figures[key])

    scored = " on {psnr_views} {psnr_split} views".format(**figures)
    if figures["psnr_step"] != figures["step"]:
        scored += f", at step {figures['psnr_step']}"
    iters_per_s = figures["iters_per_s"]
    speed = [iters_per_s and f"{rate(iters_per_s)} it/s", text("samples_per_s", "{:,.0f} samples/s")]
    memory = [text("peak_memory_mib", "{:,.0f} MiB"), text("peak_gpu_memory_mib", "{:,.0f} MiB on the GPU")]
    return {
        "Scene": figures["scene"],
        "Model": figures["model"],
        "Device": figures["device"],
        "Time": duration(figures["elapsed_s"]) + (text("step", ", to step {:,}") or ""),
        "Speed": ", ".join(filter(None, speed)) or None,
        "Held-out PSNR": (psnr := text("psnr", "{:.2f} dB")) and psnr + scored,
        "Peak memory": ", and ".join(filter(None, memory)) or None,
    }
