"""`nerfkit bench --scaling`: two real ranks measure their compute and their link, for the cost model."""

import json
import logging
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.multiprocessing.spawn import ProcessException, spawn

from nerfkit import __version__
from nerfkit.bench.scaling.rank import RANKS, STEPS, measure
from nerfkit.compute.devices import choose_device
from nerfkit.config.files import shipped_configs
from nerfkit.errors import InputError, RunError
from nerfkit.host.gpus import usable_gpus
from nerfkit.host.threads import thread_count
from nerfkit.outputs.report.cost import Costs, Interconnect, Setting, data_parallel
from nerfkit.outputs.report.measurements import VERSION
from nerfkit.runs.resolve import resolve

log = logging.getLogger(__name__)


def benchmark(flags: Mapping[str, Any], models: Sequence[str], turns: int) -> dict[str, Any]:
    """Return the document that `nerfkit bench --scaling --json` prints."""
    settings = resolve(str(shipped_configs()["easyship"]), flags)
    device = choose_device(settings.compute.device)[0]
    # One GPU can still time its own part of a step. The link is then the host's, and no real run is timed.
    has_gpus = device.type == "cuda" and sum(index >= device.index for index in usable_gpus()) >= RANKS
    has_devices = device.type == "cpu" or has_gpus
    threads = max(1, thread_count() // RANKS)
    log.info("Timing %d ranks, of %d %s each.", RANKS, threads, "threads" if threads > 1 else "thread")
    steps = {name: STEPS[name] for name in models}
    flags = {**flags, "datadir": settings.data.datadir}
    with tempfile.TemporaryDirectory(prefix="nerfkit-") as folder:
        job = flags, steps, turns, threads, has_devices, Path(folder)
        ranks = spawn(measure, job, RANKS, join=False)
        try:
            while not ranks.join():
                pass
        except ProcessException as error:
            reason = str(error).strip().splitlines()[-1]
            raise (InputError if "InputError" in reason else RunError)(f"a rank failed: {reason}") from None
        finally:
            for process, messages in zip(ranks.processes, ranks.error_files, strict=True):
                process.kill()
                Path(messages).unlink(missing_ok=True)
        result = json.loads(Path(folder, "result.json").read_text())
    link = Interconnect(**result["link"])
    for model in result["models"].values():
        costs = Costs.of(model["costs"])
        predicted = data_parallel(costs, Setting(RANKS, costs.batch, 1.0, link)).step_s
        measured = model["two_ranks"]["measured_step_s"]
        model["two_ranks"] |= {"predicted_step_s": predicted, "error": measured and predicted / measured - 1}
    header = {"version": VERSION, "nerfkit": __version__, "date": time.strftime("%Y-%m-%d")}
    return header | {"scene": settings.data.datadir} | result
