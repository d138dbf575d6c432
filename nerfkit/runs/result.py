"""`result.json`: the figures that a run prints as it ends, kept for its report."""

import json
from pathlib import Path
from typing import Any

from nerfkit.data.limits import read_json
from nerfkit.errors import InputError
from nerfkit.files import write_file

VERSION = 1
FILE_NAME = "result.json"


def write_result(run: Path, step: int, psnr: float, split: str, views: int, peak_memory_mib: int) -> None:
    fields = {"step": step, "psnr": psnr, "split": split, "views": views, "peak_memory_mib": peak_memory_mib}
    write_file(run / FILE_NAME, json.dumps({"version": VERSION} | fields) + "\n")


def read_result(run: Path) -> dict[str, Any]:
    """Return the newest figures, if any. At one step, `nerfkit eval`'s score overrides the run's own."""
    paths = [*run.glob(FILE_NAME), *sorted(run.glob("eval_*/scores.json"))]
    documents = [(path, read_json(path)) for path in paths]
    for path, document in documents:
        if not isinstance(document, dict) or not {"step", "psnr", "split", "views"} <= document.keys():
            raise InputError(f"{path}: it lacks the step or the score")
    result: dict[str, Any] = {}
    for _, document in sorted(documents, key=lambda pair: pair[1]["step"]):
        is_held_out = document["split"] != "train" and document["psnr"] is not None
        result |= {key: document[key] for key in ("step", "psnr", "split", "views") if is_held_out}
        result |= {key: document[key] for key in document.keys() & {"peak_memory_mib"}}
    return result
