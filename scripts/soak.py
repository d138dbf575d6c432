"""Train for a long time, and print the speed and the memory of each fifth of the run, from its telemetry.

python scripts/soak.py --model hash --datadir SCENE --max_time 1200
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from nerfkit.watch.records import Sample
from nerfkit.watch.telemetry import FILE_NAME, read_telemetry

_PARTS = 5


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="nerfkit-") as folder:
        command = [
            sys.executable,
            "-m",
            "nerfkit.train",
            *sys.argv[1:],
            "--basedir",
            folder,
            "--expname",
            "soak",
        ]
        subprocess.run(command, stdout=sys.stderr, check=True)
        records = read_telemetry(Path(folder, "soak", FILE_NAME))
        samples = [each for each in records if isinstance(each, Sample) and each.steps]
    for index in range(_PARTS):
        part = samples[len(samples) * index // _PARTS : len(samples) * (index + 1) // _PARTS]
        seconds, memory = sum(each.busy_s for each in part), [each.host.memory_own_mib or 0 for each in part]
        print(
            f"to {part[-1].t:5.0f} s: {sum(each.steps for each in part) / seconds:7.2f} it/s, "
            f"{sum(each.samples for each in part) / seconds:10,.0f} samples/s, "
            f"{statistics.median(memory):6,.0f} MiB, at most {max(memory):,.0f}"
        )


if __name__ == "__main__":
    main()
