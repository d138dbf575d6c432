"""The Easyship workload as a load for `nerfkit doctor`, since an idle card hides throttling."""

import contextlib
import time
from collections.abc import Callable

from nerfkit.bench.easyship import Workload
from nerfkit.train.watching import start_monitor
from nerfkit.watch.monitor import Monitor


def run_load(seconds: float, between_steps: Callable[[Monitor], None]) -> Monitor:
    """Train for `seconds`, writing nothing, and return the watchdog that saw it."""
    workload = Workload({"precrop_iters": 0, "N_iters": 10**9, "max_time": seconds})
    stepper, steps = workload.steps({})
    skipping, end = stepper.model.occupancy is not None, time.monotonic() + seconds
    with contextlib.closing(
        start_monitor(workload.settings, stepper.backend, skipping, 0, 0.0, None)
    ) as monitor:
        stepper.phase = monitor.tally.phase
        for _, _, work in steps:
            monitor.tally.step(work.samples, work.flops)
            between_steps(monitor)
            if time.monotonic() >= end:
                break
    return monitor
