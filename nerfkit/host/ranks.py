"""Joining the other processes that torchrun has started."""

import contextlib
import datetime
import logging
import os
import time
import uuid
from collections.abc import Iterator
from typing import Any

import psutil
import torch
import torch.distributed as dist

from nerfkit.errors import InputError, RunError
from nerfkit.host.gpus import uses_cuda
from nerfkit.host.limits import quota_cores
from nerfkit.host.process_group import ProcessGroup

log = logging.getLogger(__name__)

_JOIN_TIMEOUT = datetime.timedelta(minutes=10)
# A rank that dies is noticed at once. This is for a rank that is only slow, as it is when it loads or renders.
_TIMEOUT = datetime.timedelta(hours=6)
_POLL_S = 0.02


@contextlib.contextmanager
def joined(device: str) -> Iterator[ProcessGroup]:
    """Join the process group that the environment describes, or a group of one. `device` is `--device`."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
        yield ProcessGroup()
        return
    try:
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        rank, size, local_rank, local_size = (int(os.environ[name]) for name in names)
        world = ProcessGroup(rank, size, local_rank, local_size)
        store = next(dist.rendezvous("env://", rank, size, timeout=_JOIN_TIMEOUT))[0]
    except (KeyError, ValueError) as error:
        raise InputError(f"RANK and WORLD_SIZE are set, but not as torchrun sets them ({error})") from None
    except RuntimeError as error:
        raise RunError(f"the other ranks cannot be reached ({str(error).splitlines()[0]})") from None
    on_gpus = uses_cuda(device) and dist.is_nccl_available()
    _divide_the_cores(local_size)
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    world.call(
        lambda: dist.init_process_group(backend, None, _TIMEOUT, size, rank, _fresh_store(store, world))
    )
    log.info("%d ranks have joined, over %s.", size, "NCCL" if on_gpus else "gloo")
    yield world
    # Not after a failure: the others may be waiting for this rank, and its exit is what tells them.
    world.sum_(torch.zeros(1))
    dist.destroy_process_group()


def launch_name() -> str:
    """Return a name that is the same for every attempt of one torchrun command, and empty without torchrun."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or (agent := psutil.Process().parent()) is None:
        return ""
    return f"{agent.pid} {agent.create_time():.0f}"


def _divide_the_cores(ranks: int) -> None:
    """Give each local rank its share of the cores, unless the user set OMP_NUM_THREADS. torchrun's default is 1."""
    agent = psutil.Process().parent()
    with contextlib.suppress(psutil.Error):
        if "OMP_NUM_THREADS" in (agent.environ() if launch_name() and agent else os.environ):
            return
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed, quota_cores() or allowed)
    torch.set_num_threads(max(1, cores // ranks))


def _fresh_store(store: Any, world: ProcessGroup) -> Any:
    """Return a part of the rendezvous store that no earlier attempt has written to.

    The store outlives a restart, with the addresses of the dead ranks in it, and hosts count restarts differently. So
    each rank posts a random name, and rank 0 replies under it with its own random name, which becomes the prefix.
    """
    name = uuid.uuid4().hex
    if not world.is_main:
        store.set(f"nerfkit/call/{world.rank}", name)
        name = store.get(f"nerfkit/answer/{name}").decode()
        store.set(f"nerfkit/{name}/{world.rank}", "")
    deadline = time.monotonic() + _JOIN_TIMEOUT.total_seconds()
    others = range(1, world.size)
    while world.is_main and not store.check([f"nerfkit/{name}/{rank}" for rank in others]):
        if time.monotonic() > deadline:
            raise RuntimeError("some have not started")
        for rank in others:
            if store.check([f"nerfkit/call/{rank}"]):
                store.set(f"nerfkit/answer/{store.get(f'nerfkit/call/{rank}').decode()}", name)
        time.sleep(_POLL_S)
    return dist.PrefixStore(f"nerfkit/{name}", store)
