"""Training on several real processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import psutil
import pytest
import safetensors.torch
import torch

from nerfkit.bench.scaling.fake_group import FakeProcessGroup
from nerfkit.compute.work import Work
from nerfkit.host import ranks
from nerfkit.host.process_group import ProcessGroup
from nerfkit.models.hashgrid.kernels.optimizers import SparseRmsprop
from nerfkit.runs.folder import RunFolder
from nerfkit.runs.history import open_run
from nerfkit.training.ranks import RankReports, require_one_run
from tests.helpers import SMALL, checkpoint_of, flat_weights, metrics, relative_error, write_scene
from tests.ranks import finished, on_ranks, rank_of, running, torchrun, wait_until
from tests.watch.test_live import SPIN

HASH = ("--model", "hash", "--lrate", 0.03, "--hash_bits", 12)
CASES = {
    "classic": ("--raw_noise_std", 0.3, "--N_rand", 255, "--accumulate", 2),
    "classic-sharded": ("--shard_optimizer", "--grad_clip", 0.01),
    "pruned": (
        "--datadir",
        "opaque",
        "--calibrate",
        "off",
        "--N_rand",
        8192,
        "--N_samples",
        4,
        "--N_importance",
        0,
    ),
    "one-ray": ("--N_rand", 1),  # one rank has none, and the other's often misses
    "hash": HASH,
    # Under some seeds a rounding changes which sample is kept, and the two runs then part.
    "hash-sharded": (*HASH, "--shard_optimizer", "--grad_clip", 1e-4, "--refine_poses", "--seed", 4),
    "hash-plain": (*HASH, "--backend", "reference", "--batch_samples", 500),
}


def command(name, steps, *more):
    return (
        "train",
        *SMALL,
        *CASES[name.partition("@")[0]],
        "--expname",
        name,
        "--N_iters",
        steps,
        "--i_print",
        6,
        *more,
    )


def assert_same_run(ours, theirs):
    assert [line["loss"] for line in metrics(ours)] == pytest.approx(
        [line["loss"] for line in metrics(theirs)], rel=2e-3
    )
    first, second = (safetensors.torch.load_file(checkpoint_of(run)) for run in (ours, theirs))
    assert first.keys() == second.keys()
    # Adam turns a gradient that is all rounding error into a whole step, so a few weights may stray.
    models = [open_run(Path(run)).model for run in (ours, theirs)]
    assert ((flat_weights(models[0]) - flat_weights(models[1])).abs() > 1e-3).float().mean() < 0.01
    assert (models[0].occupancy.cells != models[1].occupancy.cells).float().mean() < 1e-3
    for name in first:
        if name.endswith(("square", "muon.weights", "rmsprop.table")):
            assert relative_error(first[name], second[name]) < 0.03, name


@pytest.mark.slow
def test_two_ranks_train_as_one_and_a_run_resumes_at_any_count(nerfkit):
    for path in write_scene(Path("opaque")).glob("*/*.png"):
        iio.imwrite(path, iio.imread(path)[..., :3])
    moved = ["classic-sharded", "hash-sharded"]
    for name in moved:  # one rank, then two, then one
        nerfkit(*command(f"{name}@moved", 18, "--i_weights", 6))
        for path in RunFolder(Path(f"logs/{name}@moved")).checkpoints()[1:]:
            path.unlink()
    said = on_ranks(
        [command(f"{name}@two", 18) for name in CASES]
        + [command(f"{name}@moved", 18, "--i_weights", 6) for name in moved]
    )
    for name in CASES:
        nerfkit(*command(name, 18))
        assert_same_run(f"logs/{name}@two", f"logs/{name}")
    for name in moved:
        checkpoint_of(f"logs/{name}@moved").unlink()
        assert "Found step 12" in nerfkit(*command(f"{name}@moved", 18)).out
        assert [line["world_size"] for line in metrics(f"logs/{name}@moved")] == [1, 2, 1]
        assert_same_run(f"logs/{name}@moved", f"logs/{name}")

    line = metrics("logs/classic@two")[-1]
    assert line["total_rays_per_s"] == pytest.approx(510 * line["iters_per_s"]) == 2 * line["rays_per_s"]
    assert said.count("Finished at step") == len(CASES) + 2 and "per device; on all 2:" in said
    assert said.count("One process, without torchrun") == 4  # each run of the hash model


@pytest.mark.slow
@pytest.mark.extra("triton")
def test_two_ranks_on_the_triton_kernels(nerfkit, monkeypatch):
    """Interpreted. Each ends without its pictures, which would take the interpreter minutes."""
    setup = "from nerfkit.compute.self_test import verdict; verdict._examine = lambda *_: (None, False)\n"
    setup += "from nerfkit.compute import devices; devices.runs_triton = lambda _: True\n"
    setup += "from nerfkit.training.images import RunImages; RunImages.final = lambda *_: ('', '')"
    setup += "; RunImages.preview_is_due = lambda _: False"
    sizes = "--N_rand", 32, "--N_samples", 8, "--N_importance", 4, "--batch_samples", 128
    names = "classic-sharded", "hash-sharded"
    said = on_ranks(
        [command(f"{name}@two", 1, *sizes) for name in names],
        setup=setup,
        TRITON_INTERPRET="1",
    )
    assert said.count("Triton kernels") == 2
    for name in names:
        nerfkit(*command(name, 1, *sizes))
        assert_same_run(f"logs/{name}@two", f"logs/{name}")


@pytest.mark.slow
def test_views_and_frames_come_back_in_order_from_uneven_ranks(trained, nerfkit):
    setup = """
import random, time
from nerfkit.outputs.renderer import Renderer
def render(*arguments, usual=Renderer.render, **options):
    time.sleep(random.random() * 0.05 * world.rank)
    Path(f"rank{world.rank}").touch()
    return usual(*arguments, **options)
Renderer.render = render
"""
    commands = [
        ("eval", trained("hash"), "--split", "test", "--out", "{}/eval"),
        ("render", trained("hash"), "--frames", 7, "--layers", "colour,depth", "--out", "{}/film"),
    ]
    commands.append(
        command("hash", 4, "--i_video", 2, "--i_testset", 4, "--render_factor", 4, "--basedir", "{}")
    )
    on_ranks([[str(word).format("three") for word in each] for each in commands], ranks=3, setup=setup)
    for each in commands[:2]:
        nerfkit(*(str(word).format("one") for word in each))
    files = sorted(path.relative_to("one") for path in Path("one").rglob("*.*") if path.suffix != ".json")
    assert (
        Path("three/eval/scores.json").read_text().replace("three", "one")
        == Path("one/eval/scores.json").read_text()
    )
    assert len(files) == 4 + 3 * 7 and all(
        Path("one", name).read_bytes() == Path("three", name).read_bytes() for name in files
    )
    assert Path("rank2").exists() and len(list(Path("three/hash").glob("*_00000?/*"))) == 2 * 41 + 1


@pytest.mark.slow
def test_a_failure_on_any_rank_ends_the_shared_work_on_all():
    setup = """
import numpy as np
from nerfkit.errors import RunError
from nerfkit.host.process_group import shared_map
def job(item):
    if item == bad:
        raise RunError(f"item {item}")
    return [np.full((item, 2), item)]
for bad, leaves_at in [(None, n) for n in range(6)] + [(n, None) for n in range(5)] + [(3, 2)]:
    seen = []
    try:
        with contextlib.closing(shared_map(world, job, range(5))) as results:
            for (array,) in results:
                if len(seen) == leaves_at:
                    break
                seen.append(len(array))
    except RunError as error:
        assert str(error) == f"item {bad}"
    assert seen == (list(range(bad if leaves_at is None else leaves_at)) if world.is_main else [])
    assert world.all_gather_json(world.rank) == [0, 1]
print("in step")
"""
    assert on_ranks([], setup=setup).count("in step") == 2


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_a_signal_saves(nerfkit):
    arguments = (
        *command("classic", 10**6, "--i_weights", 10, "--no_reload", "--keep_checkpoints", 0)[1:],
        "--accumulate",
        1,
    )
    folder = RunFolder(Path("logs/classic"))
    with running(torchrun("--max-restarts", 1, "-m", "nerfkit.train", *arguments)) as process:
        wait_until(lambda: len(folder.checkpoints()) > 1, process)
        rank_of(process, 1).kill()
        wait_until(
            lambda: folder.telemetry.read_text().count('"session"') == 2 and (time.sleep(1) or True), process
        )
        worker, start = rank_of(process, 1), time.monotonic()
        worker.send_signal(signal.SIGTERM)  # only this one
        wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, process)
        assert time.monotonic() < start + 10
        process.send_signal(signal.SIGTERM)
        said = process.communicate(timeout=60)[0]
    assert "Resuming" in said and "Stopped at step" in said and not list(folder.path.glob("earlier*")), said
    steps = [line["step"] for line in metrics(folder.path)]
    assert steps[:-1] == list(range(6, steps[-1], 6)) and open_run(folder.path).step == steps[-1]


@pytest.mark.slow
@pytest.mark.program("ip")
def test_two_hosts_that_share_no_disk(nerfkit):
    names = [f"nk{os.getpid()}{side}" for side in "ab"]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    try:
        ip(f"netns add {names[0]}")
    except subprocess.CalledProcessError:
        pytest.skip("needs the right to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add {names[0]} netns {names[0]} type veth peer name {names[1]} netns {names[1]}")
        for index, name in enumerate(names):
            for words in (
                f"addr add 10.77.0.{index + 1}/24 dev {name}",
                f"link set {name} up",
                "link set lo up",
            ):
                ip(f"-n {name} {words}")
        nerfkit(*command("hash@hosts", 18, "--i_weights", 6, "--basedir", "host0"))
        for path in RunFolder(Path("host0/hash@hosts")).checkpoints()[1:]:
            path.unlink()
        hosts = [
            torchrun(
                *("-m", "nerfkit.train", *command("hash@hosts", 18, "--basedir", f"host{index}")[1:]),
                ranks=1,
                prefix=("ip", "netns", "exec", name),
                meeting=(
                    "--nnodes",
                    2,
                    "--node_rank",
                    index,
                    "--master_addr",
                    "10.77.0.1",
                    "--master_port",
                    29_511,
                ),
                GLOO_SOCKET_IFNAME=name,
            )
            for index, name in enumerate(names)
        ]
        with running(hosts[1]):
            assert "Found step 6" in finished(hosts[0]) and "step" not in finished(hosts[1])
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
    nerfkit(*command("hash", 18))
    assert_same_run("host0/hash@hosts", "logs/hash")
    assert not Path("host1").exists()


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="needs two cores"
)
def test_the_watchdog_names_a_rank_whose_core_is_taken(nerfkit):
    cores, folder = sorted(os.sched_getaffinity(0))[:2], RunFolder(Path("logs/classic"))
    with running(
        torchrun(
            "-m",
            "nerfkit.train",
            *command("classic", 10**6, "--i_print", 0, "--N_rand", 2048, "--max_time", 150)[1:],
        )
    ) as process:
        wait_until(folder.telemetry.exists, process)
        for rank, core in enumerate(cores):
            for thread in rank_of(process, rank).threads():
                with contextlib.suppress(ProcessLookupError):  # it has ended since it was listed
                    os.sched_setaffinity(thread.id, {core})
        with running(subprocess.Popen([sys.executable, "-c", SPIN])) as busy:
            os.sched_setaffinity(busy.pid, {cores[1]})
            warning = next(line for line in process.stdout if "holds the others up" in line)
    assert f"Rank 1 on {socket.gethostname()}" in warning and "wait for a core" in warning
    found = json.loads(nerfkit("doctor", folder.path, "--json", status=1).out)["findings"]
    assert [(each["rank"], each["cause"]) for each in found if each["rank"] is not None] == [
        (1, "cpu_contention")
    ]


@pytest.mark.parametrize(("cores", "given", "threads"), [(16, None, 4), (3, None, 1), (16, "1", None)])
def test_cpu_ranks_divide_the_cores_unless_the_user_has(monkeypatch, cores, given, threads):
    chosen = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: cores)
    monkeypatch.setattr(psutil.Process, "environ", lambda _: {"OMP_NUM_THREADS": given} if given else {})
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none"), monkeypatch.setenv("OMP_NUM_THREADS", "1")
    ranks._divide_the_cores(4)
    assert chosen == [threads] * bool(threads)


def test_ranks_with_other_settings_or_images_are_refused():
    from nerfkit.errors import InputError
    from tests.helpers import small_settings

    class Pair(ProcessGroup):
        def all_gather_json(self, value):
            return [value, value | changes]

        def gather(self, tensors):
            return [tensors, [tensors[0] + brighter]]

    for case in (({"lrate": 1}, 0, "rank 1 has lrate = 1"), ({}, 9, "other training images")):
        changes, brighter, words = case
        with pytest.raises(InputError, match=words):
            require_one_run(Pair(0, 2), small_settings(), torch.from_numpy(np.zeros((3, 4, 4, 3), np.uint8)))


class Twins(ProcessGroup):
    """Two ranks that have the same to say."""

    def all_gather_json(self, value):
        return [value, value]

    def sum_(self, tensor):
        self.sent_bytes = tensor.nbytes
        return tensor.mul_(2)

    def max_(self, tensor):
        return tensor


@pytest.mark.parametrize(("seconds", "warnings"), [(0.019, 0), (0.021, 1)])
def test_ranks_say_once_and_early_if_one_alone_would_be_faster(caplog, seconds, warnings):
    reports = RankReports(Twins(0, 2), None)
    for step in range(40):
        reports.add_step(seconds if step else 9.0, 0.01, Work())  # the first step is slow whatever the ranks
        assert caplog.text.count("one rank alone would be faster") == warnings * (step >= 11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_tables_gradient_is_summed_in_the_type_that_is_sent(dtype):
    optimizer = SparseRmsprop(torch.zeros(50, 8), world := Twins(0, 2), is_sharded=False)
    optimizer.sent_as, gradient = dtype, torch.randn(50, 8) * 1e-12
    optimizer.gradient += gradient
    optimizer.all_reduce()
    assert world.sent_bytes == 400 * dtype.itemsize
    assert torch.equal(optimizer.gradient, 2 * gradient.to(dtype).float())


def test_an_exchange_takes_one_round_unless_its_messages_have_grown():
    world, sums = FakeProcessGroup(rank=1, size=3), torch.arange(6.0).view(3, 2)
    for length, rounds in ((100, 2), (108, 1), (0, 1), (100, 1), (1000, 2), (3, 1)):
        before, message, own = world.gathers, torch.rand(length), sums.clone()
        world.sum_later(own[:2])
        world.sum_later(own[2])
        assert [each.tolist() for each in world.exchange(message)] == [message.tolist()] * 3
        world.finish_sums()
        assert world.gathers - before == rounds and world.reductions == 0 and torch.equal(own, 3 * sums)
