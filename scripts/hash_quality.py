"""The hash model's PSNR against training time, with its memory, rendering time and start-up time.

    python scripts/hash_quality.py --lego data/nerf_synthetic/lego --easyship data/nerf_synthetic/Easyship

Each point is a run of its own, by the same commands that a user would type, because the learning rate is
fitted to a run's length. It takes about a quarter of an hour, and needs matplotlib for the plot.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from nerfkit.config.settings import ComputeSettings
from nerfkit.host.process import tune_process
from nerfkit.outputs.renderer import renderer_of
from nerfkit.runs.folder import RunFolder
from nerfkit.runs.history import open_run

NERFKIT = [sys.executable, "-m", "nerfkit"]
# Runs a command, and prints the most memory that it held.
MEASURED = (
    "import sys; from nerfkit.cli import main; from nerfkit.host.process import peak_memory_bytes\n"
    "status = main(sys.argv[1:]); print(peak_memory_bytes()); sys.exit(status)"
)
PREPARING = (
    "from nerfkit.models.registry import new_model, new_settings\n"
    "settings = new_settings({'model': 'hash', 'near': 2, 'far': 6})\n"
    "new_model(settings).prepare(settings.compute, training=True, fused=True)"
)
SCENES = {"lego": ("test", (6, 20, 60, 120, 300)), "easyship": ("val", (6, 20, 120))}


def output(*command: object, **environment: str) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def measure(scene: str, datadir: Path, seconds: int, runs: Path) -> dict[str, Any]:
    run = runs / f"{scene}-{seconds}"
    flags = (
        "--datadir",
        datadir,
        "--max_time",
        seconds,
        "--basedir",
        runs,
        "--expname",
        run.name,
        "--no_reload",
    )
    trained = output(sys.executable, "-c", MEASURED, "train", "--config", f"{scene}-fast", *flags)
    scores = json.loads(output(*NERFKIT, "eval", run, "--split", SCENES[scene][0], "--json"))
    return {
        "scene": scene,
        "seconds": seconds,
        **{key: scores[key] for key in ("psnr", "ssim", "views", "step")},
        "samples_per_s": statistics.median(line["samples_per_s"] for line in RunFolder(run).read_metrics()),
        "peak_gb": int(trained.split()[-1]) / 1e9,
        "render_s": render_seconds(run, SCENES[scene][0]),
    }


def render_seconds(run: Path, split: str) -> float:
    """The mean over the split's views."""
    saved = open_run(run)
    renderer, cameras = renderer_of(saved, ComputeSettings()), saved.cameras[split]
    start = time.perf_counter()
    for camera in cameras:
        renderer.render(camera)
    return (time.perf_counter() - start) / len(cameras)


def start_seconds() -> list[float]:
    """From starting Python to having every kernel ready, with an empty cache and then with a full one."""
    times = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            start = time.perf_counter()
            output(sys.executable, "-c", PREPARING, NERFKIT_CACHE=cache)
            times.append(time.perf_counter() - start)
    return times


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for scene in dict.fromkeys(row["scene"] for row in rows):
        seconds, scores = zip(
            *((row["seconds"], row["psnr"]) for row in rows if row["scene"] == scene), strict=True
        )
        axes.semilogx(seconds, scores, "o-", label=f"{scene}, {SCENES[scene][0]} views")
    ticks = sorted({row["seconds"] for row in rows})
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set(xlabel="Length of the run, s", ylabel="PSNR, dB")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for scene in SCENES:
        parser.add_argument(f"--{scene}", type=Path, metavar="FOLDER")
    parser.add_argument("--seconds", type=int, nargs="+", help="the lengths to try, for every scene")
    parser.add_argument(
        "--out", type=Path, default=Path("logs/hash_quality"), help="for the runs and the plot"
    )
    arguments = parser.parse_args()
    scenes = {scene: folder for scene in SCENES if (folder := getattr(arguments, scene))}
    if not scenes:
        parser.error("give --lego, --easyship or both")
    tune_process()

    print("Start-up: {:.1f} s on first use, {:.1f} s later.".format(*start_seconds()))
    print(
        "| Scene | Seconds | Steps | PSNR | SSIM | Samples/s | A view takes | Peak memory |\n"
        + "|---" * 8
        + "|"
    )
    rows = []
    for scene, folder in scenes.items():
        for seconds in arguments.seconds or SCENES[scene][1]:
            rows.append(measure(scene, folder, seconds, arguments.out))
            line = "| {scene} | {seconds} | {step:,} | {psnr:.2f} | {ssim:.3f} | {samples_per_s:,.0f} | "
            print((line + "{render_s:.2f} s | {peak_gb:.2f} GB |").format(**rows[-1]), flush=True)
    (arguments.out / "results.json").write_text(json.dumps(rows, indent=1))
    plot(rows, arguments.out / "psnr.png")
    print(
        f"Plot: {arguments.out / 'psnr.png'}\nFor the ratios and the machine's ceiling, run `nerfkit bench --full`."
    )


if __name__ == "__main__":
    main()
