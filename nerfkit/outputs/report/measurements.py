"""This machine's last `bench --scaling`, kept for the reports."""

import json
import math
from pathlib import Path
from typing import Any

from nerfkit.errors import InputError
from nerfkit.host.files import replacing
from nerfkit.outputs.report.cost import Costs, Link, Setting, data_parallel, pipeline_split
from nerfkit.watch.saved import saved_path

VERSION = 1


def _path() -> Path:
    return saved_path().with_name("scaling.json")


def save_measurements(document: dict[str, Any]) -> Path:
    with replacing(_path()) as partial:
        partial.write_text(json.dumps(document, indent=1) + "\n", "utf-8")
    return _path()


def load_measurements() -> dict[str, Any] | None:
    try:
        document = json.loads(_path().read_bytes())
        if document["version"] > VERSION:
            raise InputError(f"{_path()}: scaling format {document['version']} needs a newer nerfkit")
        setting = Setting(2, 1, 1, Link(*map(float, Link(**document["link"]))))
        for model in document["models"].values():
            costs, two = Costs.of(model["costs"]), model["two_ranks"]
            forecasts = (*data_parallel(costs, setting), *(pipeline_split(costs, setting) or ()))
            given = costs.alone_s.at(1), costs.batch, two["predicted_step_s"], two["measured_step_s"] or 1
            if not all(0 < figure < math.inf for figure in (*forecasts, *given)):
                raise ValueError("a figure is not above 0")
        has_labels = (isinstance(document[key], str) for key in ("device", "date", "link_kind"))
        if not (document["models"] and all(has_labels)):
            raise ValueError("a part is missing")
    except FileNotFoundError:
        return None
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        advice = "Run `nerfkit bench --scaling` again"
        raise InputError(f"{_path()}: cannot be read ({error}). {advice}") from None
    return dict(document)
