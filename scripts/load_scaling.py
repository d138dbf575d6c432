"""Load time, memory and step time for a scene, and for ten times as many images.

    python scripts/load_scaling.py data/nerf_synthetic/Easyship

The larger scene lists each training image ten times, and each listing is decoded and stored on its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nerfkit.data.pixels import PixelStore
from nerfkit.host.process import peak_memory_bytes, tune_process
from nerfkit.runs.resolve import resolve
from nerfkit.training.start import starting_point
from nerfkit.training.trainer import Trainer, timed_step

SETTLING_STEPS, TIMED_STEPS = 500, 1000


def measure(datadir: Path) -> None:
    tune_process()
    began = time.perf_counter()
    state, scene = starting_point(
        resolve(None, {"model": "hash", "datadir": str(datadir), "half_res": True}), None
    )
    store = PixelStore(scene.splits["train"], white=True)
    loading = time.perf_counter() - began
    state.model.prepare(state.settings.compute, training=True, fused=True)
    trainer = Trainer(state.model, store, {})
    seconds = [timed_step(trainer, step, 0)[1] for step in range(SETTLING_STEPS + TIMED_STEPS)][
        SETTLING_STEPS:
    ]
    print(
        f"{len(store.cameras)} images: {loading:.1f} s to calibrate and load, {peak_memory_bytes() / 1e9:.2f} GB "
        f"at the peak, {1000 * sum(seconds) / TIMED_STEPS:.1f} ms a step"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("datadir", type=Path, help="a Blender-format scene")
    parser.add_argument("--alone", action="store_true", help="measure only this scene, in this process")
    arguments = parser.parse_args()
    if arguments.alone:
        measure(arguments.datadir)
        return
    document = json.loads((arguments.datadir / "transforms_train.json").read_text())
    frames = [
        frame | {"file_path": str((arguments.datadir / frame["file_path"]).resolve())}
        for frame in document["frames"]
    ]
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            repeated = [frame for frame in frames for _ in range(copies)]
            Path(scratch, "transforms_train.json").write_text(json.dumps(document | {"frames": repeated}))
            environment = os.environ | {"NERFKIT_CACHE": scratch}  # so that each calibrates afresh
            subprocess.run([sys.executable, __file__, scratch, "--alone"], env=environment, check=True)


if __name__ == "__main__":
    main()
