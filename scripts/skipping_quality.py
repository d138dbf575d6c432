"""PSNR on Easyship after equal steps, with empty-space skipping on and off.

    python scripts/skipping_quality.py --datadir data/nerf_synthetic/Easyship

Whole views would take hours without skipping, so both models are scored on the same random pixels of
every validation view.
"""

import argparse
import statistics
import tempfile

import numpy as np
import torch

from nerfkit.data.load import load_scene
from nerfkit.host.process import tune_process
from nerfkit.outputs.renderer import renderer_of
from nerfkit.outputs.scores import psnr
from nerfkit.outputs.views import rendered_pixels
from nerfkit.runs.folder import RunFolder
from nerfkit.runs.history import open_run
from nerfkit.runs.resolve import resolve
from nerfkit.training.run import train

PIXELS_PER_VIEW = 1000


def score(folder: RunFolder) -> float:
    saved = open_run(folder.path)
    renderer, random, scores = renderer_of(saved, saved.settings.compute), np.random.default_rng(0), []
    for frame in load_scene(saved.settings.data)[0].held_out()[1]:
        chosen = random.choice(frame.camera.pixels, PIXELS_PER_VIEW, replace=False)
        truth = frame.pixels(white=True).reshape(-1, 4)[chosen, :3]
        scores.append(psnr(rendered_pixels(renderer, frame.camera, torch.from_numpy(chosen)), truth))
    return statistics.fmean(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--datadir", required=True)
    parser.add_argument("--N_iters", type=int, default=1000)
    parser.add_argument("--N_rand", type=int, default=128)
    parser.add_argument("--basedir", help="keep the two runs here")
    flags = vars(parser.parse_args())
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        flags["basedir"] = flags["basedir"] or scratch
        for name in ("on", "off"):
            folder = train(resolve("easyship", flags | {"expname": name, "skip_empty": name == "on"}))
            seconds = folder.read_metrics()[-1]["elapsed_s"]
            print(f"skipping {name}: {score(folder):.2f} dB after {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
