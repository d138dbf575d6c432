"""Several runs side by side: the settings that differ, and why one was slower than another."""

from collections.abc import Sequence
from typing import Any

from nerfkit.outputs.report.charts import Chart
from nerfkit.outputs.report.figures import RecordedRun
from nerfkit.watch.findings import rate, warnings_text

VERSION = 1
_ALIKE = 1.1  # figures within this ratio are taken to be the same, as timings drift
_OUTPUT_KEYS = "expname", "basedir"
_COST_KEYS = (  # the settings that change the cost of a step
    "N_rand N_samples N_importance batch_samples accumulate backend precision skip_empty refine_poses "
    "netdepth netwidth netdepth_fine netwidth_fine hash_bits hash_levels hash_features hash_width"
)


def as_json(runs: Sequence[RecordedRun]) -> dict[str, Any]:
    rows = [run.figures | {"why_slower": why_slower(run, runs)} for run in runs]
    return {"version": VERSION, "runs": rows, "settings": differing_settings(runs)}


def differing_settings(runs: Sequence[RecordedRun]) -> dict[str, list[str | None]]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _OUTPUT_KEYS)
    table = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {key: values for key, values in table.items() if len(set(values) - {None}) > 1}


def why_slower(run: RecordedRun, runs: Sequence[RecordedRun]) -> str | None:
    """Say why a run's steps took longer than those of the quickest, or return None if they did not."""
    best = max(runs, key=lambda each: each.figures["iters_per_s"] or 0)
    ours, theirs = run.figures, best.figures
    if not ours["iters_per_s"] or (ratio := theirs["iters_per_s"] / ours["iters_per_s"]) < _ALIKE:
        return None
    reasons = []
    differences = differing_settings([run, best])
    if ours["model"] and theirs["model"] and ours["model"] != theirs["model"]:
        models = f"the {ours['model']} model and not {theirs['model']}"
        reasons.append(f"It trains {models}, so compare their scores over time.")
    else:
        if ours["samples_per_s"] and theirs["samples_per_s"]:
            work = ratio * ours["samples_per_s"] / theirs["samples_per_s"]
            if work > _ALIKE:
                reasons.append(f"Its steps have {work:.2g} times the samples.")
        if keys := [key for key in _COST_KEYS.split() if key in differences]:
            changes = ", ".join("{} = {} (not {})".format(key, *differences[key]) for key in keys)
            reasons.append(f"These change the cost of a step: {changes}.")
    if run.datadir and best.datadir and run.datadir != best.datadir:
        reasons.append("It trains on another scene, which changes what a ray costs.")
    if ours["device"] and theirs["device"] and ours["device"] != theirs["device"]:
        reasons.append(f"It ran on {ours['device']}, and the other on {theirs['device']}.")
    if ours["cores_used"] and (theirs["cores_used"] or 0) > _ALIKE * ours["cores_used"] + 0.1:
        reasons.append(f"It got {ours['cores_used']:.2g} cores, and the other {theirs['cores_used']:.2g}.")
    if found := warnings_text(run.examination.findings):
        reasons.append(found)
    speeds = f"{rate(ours['iters_per_s'])} against {rate(theirs['iters_per_s'])} it/s"
    why = " ".join(reasons) or "Nothing that was recorded explains it."
    return f"A step of {run.name} took {ratio:.2g} times as long as one of {best.name}: {speeds}. {why}"


def shared_charts(runs: Sequence[RecordedRun]) -> list[Chart]:
    """Merge the runs' charts by title. Each run gives its first line."""
    charts: dict[str, Chart] = {}
    for run in runs:
        for chart in run.timeline.charts():
            blank = chart._replace(lines=dict.fromkeys(each.name for each in runs))
            charts.setdefault(chart.title, blank).lines[run.name] = next(iter(chart.lines.values()))
    return list(charts.values())
