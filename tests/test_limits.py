"""Limits on memory and cores, absurd settings, full disks, damaged caches and signals."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

from nerfkit import files
from nerfkit.cli.commands import make_parser
from nerfkit.compute import jit
from nerfkit.host import limits, threads
from nerfkit.host.signals import Interrupts
from nerfkit.text import quoted
from nerfkit.watch.sensors.cgroups import Cgroups
from tests.helpers import names

posix = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and signals")


@pytest.fixture
def slurm_job(tmp_path, monkeypatch):
    """A job of 2 GiB and one core, whose limits are on the parent of its own group."""
    job = "sys/fs/cgroup/slurm/job_7"
    texts = {"proc/self/cgroup": "0::/slurm/job_7/step_0", f"{job}/step_0/memory.max": "max"}
    texts |= {
        f"{job}/memory.max": 2 << 30,
        f"{job}/memory.stat": f"anon {1 << 29}",
        f"{job}/cpu.max": "90 100",
    }
    for name, text in texts.items():
        files.write_file(tmp_path / name, str(text))
    monkeypatch.setattr(limits, "Cgroups", lambda: Cgroups(tmp_path))
    limits.quota_cores.cache_clear()
    yield
    limits.quota_cores.cache_clear()


def test_memory_and_threads_keep_within_a_job(slurm_job, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert (limits.free_memory_bytes(), threads.thread_count()) == (3 << 29, 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    assert threads.thread_count() == 64


@posix
def test_free_memory_keeps_within_ulimit():
    code = (
        "import resource, psutil; from nerfkit.host.limits import free_memory_bytes as free;"
        "resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 10**8] * 2); print(free())"
    )
    assert 0.9e8 < int(subprocess.check_output([sys.executable, "-c", code])) <= 1e8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ((f"--{key}", "1e300"), f"{key} must be")
            for key in ("far", "near", "lrate", "focal_scale", "target_radius")
        ),
        (("--N_rand", 10**12), "N_rand must be"),
        (("--netdepth", 64, "--netwidth", 4096), "1.61 GB is free. Lower netwidth"),
        (
            ("--model", "hash", "--hash_bits", 24, "--hash_levels", 32, "--hash_features", 32, "--fov_x", 1),
            "hash_bits",
        ),
    ],
)
def test_absurd_settings_are_refused(train, slurm_job, monkeypatch, arguments, message):
    if "hash" in arguments:  # whose table is only as large as the scene needs
        monkeypatch.setattr(limits, "free_address_space", lambda: 10**6)
    assert message in train(*arguments, status=2)


def test_memory_that_runs_out_anywhere_is_a_message(train, monkeypatch):
    monkeypatch.setattr("nerfkit.training.run.PixelStore", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert "error: memory ran out" in train(status=1)


def test_a_path_of_too_many_frames_is_refused(trained, nerfkit, capsys):
    Path("path.json").write_text(json.dumps({"camera_path": [{}] * 200_001}))
    said = nerfkit("render", trained("nerf"), "--path", "path.json", "--out", "a.mp4", status=2).err
    assert "200,001 frames are over the limit" in said
    with pytest.raises(SystemExit):
        make_parser().parse_args(["render", "run", "--out", "a.mp4", "--frames", "200001"])
    assert "from 1 to 200000" in capsys.readouterr().err


@posix
@pytest.mark.parametrize(
    "command", [("report", "--out", "a.html"), ("export", "--out", "a.safetensors"), ("eval", "--out", "a")]
)
def test_a_failed_write_names_its_file_and_leaves_no_part(trained, nerfkit, full_disk, command):
    run = trained("nerf")
    with full_disk(100):
        said = nerfkit(command[0], run, *command[1:], status=1).err
    assert f"error: {command[-1]}" in said and "cannot be written" in said
    assert not [path for path in Path().rglob("*") if path.is_file()]


def test_the_probe_of_a_folder_tries_once(monkeypatch):
    def refuse(*arguments, **keywords):
        calls.append(arguments)
        raise PermissionError(13, "Access is denied")

    calls = []
    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    with pytest.raises(ValueError, match=r"a\.png: cannot be written \(Access is denied\)"):
        files.require_writable(Path("a.png"))
    assert len(calls) == 1


def test_benchmarks_are_found_where_the_first_release_kept_them(monkeypatch, tmp_path):
    monkeypatch.delenv("NERFKIT_STATE")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("APPDATA", str(tmp_path))
    (tmp_path / "nerfkit").mkdir()
    assert files.state_dir() == tmp_path / "nerfkit"


@pytest.mark.parametrize(
    ("word", "wanted"),
    [
        (r"logs\a-1", r"logs\a-1"),
        (r"C:\My scenes\a", r'"C:\My scenes\a"'),
        ("a&b", '"a&b"'),
        ("a b\\", r'"a b\\"'),
    ],
)
def test_commands_for_windows_have_double_quotes(monkeypatch, word, wanted):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert quoted(word) == wanted


def twice(value):
    return 2 * value


@pytest.fixture
def fresh_kernel(monkeypatch, tmp_path, caplog):
    """Calls a kernel as a new process would, and returns the result and whether it was compiled."""
    monkeypatch.setattr(jit, "_folder", lambda function: tmp_path / "cache")

    def call():
        before = sorted(path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc"))
        return jit.stage(twice)(21), before != sorted(
            path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")
        )

    return call


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-99], lambda data: data[:-99] + bytes(60) + data[-39:]]
)
def test_a_damaged_kernel_is_compiled_again_and_mended(fresh_kernel, suffix, damage):
    assert fresh_kernel() == (42, True)
    (path,) = Path("cache").rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [fresh_kernel(), fresh_kernel()] == [(42, True), (42, False)]


@posix
def test_a_full_cache_costs_only_time(fresh_kernel, full_disk, caplog):
    with full_disk(10):
        assert fresh_kernel() == (42, False)
    assert "the next start compiles again" in caplog.text


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_outside_training_leaves_no_partial_file(trained, nerfkit, monkeypatch, name):
    run = trained("nerf")
    usual = signal.signal(number := getattr(signal, name), signal.SIG_DFL)
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(number))
    try:
        nerfkit("export", run, "--out", "a.safetensors", status=130)
    finally:
        assert signal.signal(number, usual) == signal.SIG_DFL
    assert names(".") == []


def test_an_interrupt_that_python_drops_is_raised_again():
    class Dying:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), Interrupts():
        Dying()
        for _ in range(500):
            time.sleep(0.01)


@posix
@pytest.mark.parametrize("module", ["argparse", "torch._C"])
def test_ctrl_c_during_the_imports_is_quiet(module):
    code = (
        "import signal, sys; from nerfkit.cli import main\n"
        f"sys.addaudithook(lambda event, on: event == 'import' and on[0] == {module!r} and signal.raise_signal(2))\n"
        "sys.exit(main(['train', '--datadir', 'builtin:tiny']))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
