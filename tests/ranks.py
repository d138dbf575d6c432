"""Starting real ranks. Run as a script, it is one of them, and takes several commands with one start."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]


def torchrun(
    *arguments, ranks=2, prefix=(), meeting=("--standalone", "--local-addr", "127.0.0.1"), **environment
):
    command = [
        *prefix,
        sys.executable,
        "-m",
        "torch.distributed.run",
        *meeting,
        "--nproc_per_node",
        ranks,
        *arguments,
    ]
    environment = (
        os.environ
        | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        | environment
    )
    return subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@contextlib.contextmanager
def running(process):
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.send_signal(signal.SIGKILL)
        process.kill()
        process.wait()


def finished(process, status=0):
    with running(process):
        said = process.communicate(timeout=240)[0]
    assert process.returncode == status, said
    return said


def on_ranks(commands, ranks=2, setup="", **environment):
    """`setup` is code that each rank runs first."""
    Path("commands.json").write_text(json.dumps([[str(word) for word in command] for command in commands]))
    return finished(torchrun(__file__, "commands.json", setup, ranks=ranks, **environment))


def rank_of(process, number):
    children = psutil.Process(process.pid).children()
    return next(child for child in children if child.environ().get("RANK") == str(number))


def wait_until(test, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not test():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


if __name__ == "__main__":
    from nerfkit.cli import main
    from nerfkit.host import ranks

    with ranks.joined("cpu") as world:
        ranks.joined = lambda device: contextlib.nullcontext(world)
        exec(sys.argv[2])
        for command in json.loads(Path(sys.argv[1]).read_text()):
            assert main(command) == 0, command
