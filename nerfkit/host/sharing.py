"""Dividing a list of jobs, such as views to render, among the ranks."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import numpy as np
import torch

from nerfkit.errors import InputError, RunError
from nerfkit.host.signals import Abandoned
from nerfkit.host.team import Team

T = TypeVar("T")
_KINDS = {kind.__name__: kind for kind in (KeyboardInterrupt, Abandoned, InputError, RunError)}


def shared_map(
    team: Team, job: Callable[[T], Sequence[np.ndarray]], items: Sequence[T]
) -> Generator[Sequence[np.ndarray], None, None]:
    """The results in order on the first rank, and none on the others. Every rank must iterate, and then close it.

    The ranks take one job each in a round. If a job fails they all raise, and if the first rank leaves they all do.
    """
    if team.size == 1:
        yield from map(job, items)
        return
    for start in range(0, len(items), team.size):
        arrays: Sequence[np.ndarray] = ()
        fault = None
        try:
            arrays = job(items[start + team.rank]) if start + team.rank < len(items) else ()
        except (KeyboardInterrupt, InputError, RunError) as error:
            fault = type(error).__name__, str(error)
        reports = team.poll({"fault": fault, "arrays": [(each.dtype.str, each.shape) for each in arrays]})
        if reports[0] is None:
            return
        parcel = bytearray(b"".join(each.tobytes() for each in arrays) or b"\0")
        parcels = team.gather([torch.frombuffer(parcel, dtype=torch.uint8)])
        for report, (theirs,) in list(zip(reports, parcels, strict=True))[: len(items) - start]:
            if report["fault"]:
                raise _KINDS[report["fault"][0]](report["fault"][1])
            try:
                if team.leads:
                    yield _unpacked(theirs.numpy(), report["arrays"])
            except GeneratorExit:
                if start + team.size < len(items) and not any(each["fault"] for each in reports):
                    team.poll(None)  # the others have begun the next round
                raise


def _unpacked(parcel: np.ndarray, layout: Sequence[tuple[str, Sequence[int]]]) -> list[np.ndarray]:
    arrays, start = [], 0
    for dtype, shape in layout:
        arrays.append(np.frombuffer(parcel, dtype, int(np.prod(shape)), start).reshape(shape).copy())
        start += arrays[-1].nbytes
    return arrays
