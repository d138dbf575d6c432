"""The hash model on real captures, and on lego with its cameras made wrong.

    python scripts/capture_quality.py DATA

DATA holds lego and the captures. Only the folder and the size are given to each run.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from nerfkit.cameras.poses import from_quaternion, similarity

CAPTURES = {
    "bonsai": ("--factor", 1),
    "plush": (),
    "fern": ("--factor", 8),
    "fox": (),
    "can": ("--factor", 2),
}
NOISE = np.random.default_rng(0)


def noisy(pose: np.ndarray) -> np.ndarray:
    """Turned by one degree about a random axis, and moved by about as much, seen from the scene."""
    axis = NOISE.normal(size=3)
    turn = from_quaternion(np.array([1, *(axis / np.linalg.norm(axis) * np.tan(np.radians(0.5)))]))
    return np.column_stack([pose[:, :3] @ turn, pose[:, 3] + NOISE.normal(0, 0.04, 3)])


# The change to each [3, 4] pose, the factor on the field of view, and the run's flags.
LEGOS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float, tuple[str, ...]]] = {
    "clean": (lambda pose: pose, 1.0, ()),
    "other-axes": (lambda pose: pose * [1, -1, -1, 1], 1.0, ()),
    "wide": (lambda pose: pose, 1.2, ()),
    "narrow": (lambda pose: pose, 0.8, ()),
    "scaled": (lambda pose: np.column_stack([pose[:, :3], 100 * pose[:, 3] + [900, -2500, 300]]), 1.0, ()),
    "noisy": (noisy, 1.0, ("--refine_poses",)),
}


def nerfkit(*words: object) -> str:
    done = subprocess.run([sys.executable, "-m", "nerfkit", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def score(datadir: Path, run: Path, *flags: object) -> str:
    place = "--basedir", run.parent, "--expname", run.name, "--no_reload"
    nerfkit("train", "--model", "hash", "--datadir", datadir, *place, *flags)
    words = "{psnr:.2f} dB, SSIM {ssim:.3f}, corrected {cc_psnr:.2f} dB, worst view {worst_view[psnr]:.2f} dB"
    return words.format(**json.loads(nerfkit("eval", run, "--json")))


def rewrite(lego: Path, name: str, out: Path) -> Path:
    change, wider, _ = LEGOS[name]
    out.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        document = json.loads((lego / f"transforms_{split}.json").read_text())
        document["camera_angle_x"] *= wider
        for frame in document["frames"]:
            frame["file_path"] = str((lego / frame["file_path"]).resolve())
            if split == "train" or change is not noisy:
                frame["transform_matrix"] = change(np.array(frame["transform_matrix"])[:3]).tolist()
        (out / f"transforms_{split}.json").write_text(json.dumps(document))
    return out


def rotation_error(refined: Path, truth: Path) -> float:
    """The mean in degrees, after the similarity that brings the positions together."""
    ours, true = (
        np.array([frame["transform_matrix"][:3] for frame in json.loads(path.read_text())["frames"]])
        for path in (refined, truth)
    )
    ours = ours[: len(true)]
    rotation = similarity(ours[..., 3], true[..., 3])[1]
    cosines = (np.einsum("nij,nij->n", rotation @ ours[..., :3], true[..., :3]) - 1) / 2
    return float(np.degrees(np.arccos(cosines.clip(-1, 1))).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*CAPTURES, *LEGOS], default=[*CAPTURES, *LEGOS])
    parser.add_argument("--seconds", type=int, default=120, help="for a capture")
    parser.add_argument(
        "--steps", type=int, default=4000, help="for lego, where the clock's noise would hide the effect"
    )
    parser.add_argument("--out", type=Path, default=Path("logs/capture_quality"))
    arguments = parser.parse_args()
    for name in arguments.only:
        run, lego = arguments.out / name, arguments.data / "lego"
        if name in CAPTURES:
            result = score(arguments.data / name, run, "--max_time", arguments.seconds, *CAPTURES[name])
        else:
            scene = rewrite(lego, name, arguments.out / "scenes" / name)
            result = score(scene, run, "--N_iters", arguments.steps, *LEGOS[name][2])
        if (refined := run / "refined" / "transforms.json").exists():
            result += (
                f", rotation error {rotation_error(refined, lego / 'transforms_train.json'):.3f} degrees"
            )
        print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
