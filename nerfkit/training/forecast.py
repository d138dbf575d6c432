"""A rough time for a run of the classic model, which is known before its scene is read."""

import torch

from nerfkit.config.settings import Settings
from nerfkit.host.threads import thread_count
from nerfkit.watch.findings import duration
from nerfkit.watch.published import ITERS_PER_S

# Seconds for a step of the Easyship workload on two cores, with and without skipping (docs/performance.md).
_CPU_STEP_S = 0.26, 2.6
_EASYSHIP_WORK = 1024 * (64 + 192) * 8 * 256**2
_THREAD_POWER = 0.7  # of the speed-up, since part of the step is serial


def expected_time(settings: Settings) -> str:
    """Return a sentence on how long the run should take, from other machines' speeds."""
    model, sampling, train = settings.model, settings.sampling, settings.train
    fine = sampling.N_importance and sampling.N_samples + sampling.N_importance
    work = (
        sampling.N_samples * model.netdepth * model.netwidth**2
        + fine * model.netdepth_fine * model.netwidth_fine**2
    )
    steps = train.N_iters * train.accumulate * train.N_rand * work / _EASYSHIP_WORK
    if settings.compute.device != "cpu" and torch.cuda.is_available():
        times, basis = [steps / ITERS_PER_S], "at the speed of jrender on a TITAN RTX"
    else:
        times = [steps * each / (thread_count() / 2) ** _THREAD_POWER for each in _CPU_STEP_S]
        basis = f"on {thread_count()} CPU thread{'s' * (thread_count() > 1)}, going by other machines"
    if train.max_time and train.max_time <= times[0]:
        return f"It stops after {duration(train.max_time)}, and is likely to be blurred."
    spans = dict.fromkeys(duration(max(1.0, min(each, train.max_time or each))) for each in times)
    return f"Expect its {train.N_iters:,} steps to take about {' to '.join(spans)} {basis}."
