"""The scaling explorer. Every position of its sliders is worked out here, and the page only looks them up."""

import itertools
import json
from html import escape
from typing import Any

from nerfkit.models.registry import MODELS
from nerfkit.outputs.pages import script, template
from nerfkit.outputs.report import cost
from nerfkit.outputs.report.cost import Costs, Link, Setting

_DEVICES, _BATCHES, _SIZES = (1, 2, 3, 4, 6, 8, 16, 32), (0.25, 0.5, 1, 2, 4, 16, 64), (0.25, 1, 4, 16)
_LINKS = {  # nominal gigabytes a second, each way
    "1 Gb Ethernet": 0.125,
    "10 Gb Ethernet": 1.25,
    "100 Gb InfiniBand": 12.5,
    "PCIe 4 x16": 32,
    "NVLink 3": 300,
}
_NAMES = {name: entry.title for name, entry in MODELS.items()}


def explorer(measured: dict[str, Any], first_model: str = "") -> str:
    link = Link(**measured["link"])
    speeds = sorted([(link.bytes_per_s / 1e9, "measured"), *zip(_LINKS.values(), _LINKS, strict=True)])
    links = [link._replace(bytes_per_s=speed * 1e9) for speed, _ in speeds]
    models = sorted(measured["models"].items(), key=lambda item: item[0] != first_model)
    data = {
        "devices": _DEVICES,
        "sizes": _SIZES,
        "links": [f"{speed:.3g} GB/s ({name})" for speed, name in speeds],
        "start": [1, _BATCHES.index(1), _SIZES.index(1), [name for _, name in speeds].index("measured")],
        "models": {_NAMES.get(name, name): _table(model, links) for name, model in models},
    }
    link_text = f"{link.latency_s * 1e6:,.0f} µs and {link.bytes_per_s / 1e9:.3g} GB/s"
    return template(__package__, "explorer.html").substitute(
        device=escape(measured["device"]),
        date=escape(measured["date"]),
        link=escape(f"{link_text}, over {measured['link_kind']}"),
        checks="".join(_check(name, model["two_ranks"]) for name, model in measured["models"].items()),
        data=escape(json.dumps(data, separators=(",", ":"))),
        script=script(__package__, "explorer.js")[0],
    )


def _check(name: str, two: dict[str, Any]) -> str:
    name, predicted, real = _NAMES.get(name, name), two["predicted_step_s"], two["measured_step_s"]
    outcome = "not run, because there is no second GPU"
    if real:
        outcome = f"<b>measured {real * 1e3:,.1f} ms</b> ({predicted / real - 1:+.0%})"
    return f"<li>The {escape(name)} model's step on two devices: predicted {predicted * 1e3:,.1f} ms, {outcome}.</li>"


def _table(model: dict[str, Any], links: list[Link]) -> dict[str, Any]:
    costs, rows = Costs.of(model["costs"]), []
    batches = [max(1, round(costs.batch * share)) for share in _BATCHES]
    for setting in map(Setting._make, itertools.product(_DEVICES, batches, _SIZES, links)):
        replicas = cost.data_parallel(costs, setting), cost.data_parallel(costs, setting, is_sharded=True)
        splits = cost.tensor_split(costs, setting), cost.pipeline_split(costs, setting)
        rows.append([each and _figures(costs, setting, each) for each in (*replicas, *splits)])
    real = model["two_ranks"]["measured_step_s"]
    return {"unit": costs.unit, "batches": batches, "rows": rows, "measured": real and costs.batch / real}


def _figures(costs: Costs, setting: Setting, forecast: cost.Forecast) -> list[float]:
    """Return the throughput, the efficiency, the link's share of the step, and the megabytes on each device."""
    step_s, link_s, memory = forecast
    efficiency = cost.alone_s(costs, setting) / step_s / setting.n
    figures = setting.batch / step_s, efficiency, link_s / step_s, memory / 1e6
    return [float(f"{figure:.3g}") for figure in figures]
