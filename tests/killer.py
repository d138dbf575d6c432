"""Trains a run straight, and again under `kill -9`s. The victims are forks, which start in no time.

python killer.py KILLS TRAINING_FLAGS...
"""

import json
import os
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from tqdm import tqdm

from nerfkit.cli import main
from nerfkit.runs.checkpoint import load_checkpoint
from nerfkit.runs.folder import RunFolder

tqdm.set_lock(threading.RLock())  # its own is shared with forks, and a victim could die holding it
tqdm.monitor_interval = 0
kills, command, folder = int(sys.argv[1]), ["train", *sys.argv[2:]], RunFolder(Path("logs/run"))
assert main([*command, "--expname", "straight", "--i_weights", "0"]) == 0
noise, outcome, reached = random.Random(0), {"kills": 0, "mid_save": 0}, [0]


def is_saving():
    return any((folder.path / "checkpoints").glob(".*"))


def step():
    return max([0, *(int(path.stem[5:]) for path in folder.checkpoints())])


for kill in range(kills):
    sys.stdout.flush()
    if not (victim := os.fork()):
        try:
            os._exit(main(command))
        finally:
            traceback.print_exc()
            os._exit(1)
    # A third die while they start. The others first get somewhere, and half of those die in a save.
    deadline = time.monotonic() + 60
    while kill % 3 and (step() == reached[-1] or (kill % 3 == 1 and not is_saving())):
        if time.monotonic() > deadline:
            os.kill(victim, signal.SIGKILL)
            sys.exit("the run does not go on")
        time.sleep(0.0002)
    time.sleep(noise.random() * (0.25, 0.0005, 0.03)[kill % 3])
    os.kill(victim, signal.SIGKILL)
    outcome["kills"] += os.waitpid(victim, 0)[1] == signal.SIGKILL
    outcome["mid_save"] += is_saving()

    assert step() >= reached[-1]
    reached.append(step())
    for path in folder.checkpoints():
        load_checkpoint(path)
    for path in folder.path.glob("[!.]*.jsonl"):
        assert all(isinstance(json.loads(line), dict) for line in path.read_text().splitlines())

assert main(command) == 0
print(json.dumps(outcome | {"distinct_steps": len(set(reached))}))
