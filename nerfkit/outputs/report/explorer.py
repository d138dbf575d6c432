"""The scaling explorer. Every position of its sliders is worked out here, and the page only looks them up."""

import itertools
import json
from html import escape
from typing import Any

from nerfkit.models.registry import MODELS
from nerfkit.outputs.pages import script, template
from nerfkit.outputs.report import cost
from nerfkit.outputs.report.cost import Costs, Interconnect, Setting

_DEVICES = 1, 2, 3, 4, 6, 8, 16, 32
_BATCHES = 0.25, 0.5, 1, 2, 4, 16, 64  # multiples of the measured batch
_SIZES = 0.25, 1, 4, 16  # multiples of the measured model
_LINKS = {  # an assumed latency for one message, and the nominal speed each way
    "1 Gb Ethernet": Interconnect(100e-6, 0.125e9),
    "10 Gb Ethernet": Interconnect(50e-6, 1.25e9),
    "100 Gb InfiniBand": Interconnect(10e-6, 12.5e9),
    "PCIe 4 x16": Interconnect(10e-6, 32e9),
    "NVLink 3": Interconnect(5e-6, 300e9),
}
_NAMES = {name: entry.title for name, entry in MODELS.items()}


def explorer(measured: dict[str, Any], first_model: str = "") -> str:
    models = sorted(measured["models"].items(), key=lambda item: item[0] != first_model)
    tables = {_NAMES.get(name, name): _table(model, measured) for name, model in models}
    data = {"devices": _DEVICES, "sizes": _SIZES, "models": tables}
    return template(__package__, "explorer.html").substitute(
        checks="".join(_check(name, model["two_ranks"]) for name, model in measured["models"].items()),
        data=escape(json.dumps(data, separators=(",", ":"))),
        script=script(__package__, "explorer.js")[0],
    )


def _check(name: str, two: dict[str, Any]) -> str:
    name = _NAMES.get(name, name)
    predicted, real = two["predicted_step_s"], two["measured_step_s"]
    outcome = "not run, because there is no second GPU"
    if real:
        outcome = f"<b>measured {real * 1e3:,.1f} ms</b> ({predicted / real - 1:+.0%})"
    return f"<li>The {escape(name)} model's step on two devices: predicted {predicted * 1e3:,.1f} ms, {outcome}.</li>"


def _table(model: dict[str, Any], measured: dict[str, Any]) -> dict[str, Any]:
    """Return a model's figures for every position of the sliders."""
    context = measured | model.get("measured_on", {})  # where and on what this model was measured
    links = _LINKS | {"measured": Interconnect(**context["link"])}
    links = dict(sorted(links.items(), key=lambda item: item[1].bytes_per_s))
    texts = {
        name: f"{link.bytes_per_s / 1e9:.3g} GB/s, {link.latency_s * 1e6:,.0f} µs"
        for name, link in links.items()
    }
    costs = Costs.of(model["costs"])
    rows = []
    batches = [max(1, round(costs.batch * share)) for share in _BATCHES]
    for setting in map(Setting._make, itertools.product(_DEVICES, batches, _SIZES, links.values())):
        replicas = cost.data_parallel(costs, setting), cost.data_parallel(costs, setting, is_sharded=True)
        splits = cost.tensor_split(costs, setting), cost.pipeline_split(costs, setting)
        rows.append([each and _figures(costs, setting, each) for each in (*replicas, *splits)])
    real = model["two_ranks"]["measured_step_s"]
    scene = str(context.get("scene", "a scene that was not recorded")).replace("\\", "/").rpartition("/")[2]
    return {
        "about": f"on {context['date']}, on {scene} with {costs.batch:,} {costs.unit} a step. "
        f"One device is {context['device']}. The link has {texts['measured']}, over {context['link_kind']}.",
        "links": [f"{text} ({name})" for name, text in texts.items()],
        "start": [1, _BATCHES.index(1), _SIZES.index(1), list(links).index("measured")],
        "unit": costs.unit,
        "batches": batches,
        "rows": rows,
        "measured": real and costs.batch / real,
    }


def _figures(costs: Costs, setting: Setting, forecast: cost.Forecast) -> list[float]:
    """Return the throughput, the efficiency, the link's share of the step, and the megabytes on each device."""
    step_s, link_s, memory = forecast
    efficiency = cost.alone_s(costs, setting) / step_s / setting.n
    figures = setting.batch / step_s, efficiency, link_s / step_s, memory / 1e6
    return [float(f"{figure:.3g}") for figure in figures]
