"""Pack what `scripts/gpu_check` needs on a machine with no network into `offline/`, in under 60 MiB.

That is the wheels of nerfkit's small dependencies, for Linux on x86-64, and the Easyship and lego scenes as lossless
WebP, with fewer views. Copy the checkout to the machine with that folder in it.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from nerfkit.data.formats.locating import ImageFinder
from nerfkit.data.scene import spaced_indices

ROOT = Path(__file__).resolve().parents[1]
MOST_BYTES = 60 << 20
# Each has tens of megabytes. The machine must have all but the video encoder, which gpu_check does not use.
_TOO_LARGE = {"torch", "numba", "numpy", "opencv-python-headless", "pillow", "imageio-ffmpeg"}
_FOR_PYTEST = "iniconfig", "packaging", "pluggy", "pygments"
# lego's target is a score, so it keeps every training view. Easyship's is a speed, which their number does not change.
_VIEWS = {"Easyship": {"train": 75, "val": 10}, "lego": {"train": 100, "test": 25}}


def small_dependencies() -> list[str]:
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    return [*(each for each in listed if re.split(r"[<>=;]", each)[0] not in _TOO_LARGE), *_FOR_PYTEST]


def download_wheels(folder: Path) -> None:
    """They are pure Python or use its stable ABI, so those for the oldest Python serve every later one."""
    target = "--python-version 3.11 --abi abi3 --platform manylinux2014_x86_64 --only-binary :all:"
    pip = sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *target.split()
    if subprocess.run([*pip, "--dest", folder, *small_dependencies()]).returncode:
        sys.exit("error: pip could not download the wheels")


def pack_split(source: Path, target: Path, split: str, most: int) -> None:
    """Copy `most` evenly spread views of one split of a Blender scene."""
    listing = source / f"transforms_{split}.json"
    document, finder = json.loads(listing.read_bytes()), ImageFinder(source)
    frames = document["frames"] = [
        document["frames"][n] for n in spaced_indices(len(document["frames"]), most)
    ]
    (target / split).mkdir(parents=True)

    def convert(frame: dict) -> None:
        if (path := finder.find(frame["file_path"])) is None:
            sys.exit(f"error: {listing}: the image {frame['file_path']} does not exist")
        frame["file_path"] = f"{split}/{path.stem}.webp"
        with Image.open(path) as image:
            image.save(target / frame["file_path"], lossless=True, exact=True, method=1, quality=30)

    with ThreadPoolExecutor() as pool:
        list(pool.map(convert, frames))
    (target / listing.name).write_text(json.dumps(document), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds Easyship and lego, or one of them")
    data, out = parser.parse_args().data, ROOT / "offline"
    scenes = [name for name in _VIEWS if (data / name).is_dir()]
    if not scenes:
        sys.exit(f"error: {data} holds neither Easyship nor lego. data/README.md says where to get them")
    with tempfile.TemporaryDirectory(prefix="nerfkit-") as name:
        packed = Path(name, "offline")
        download_wheels(packed / "wheels")
        for scene in scenes:
            for split, most in _VIEWS[scene].items():
                pack_split(data / scene, packed / scene, split, most)
        size = sum(path.stat().st_size for path in packed.rglob("*"))
        if size >= MOST_BYTES:
            sys.exit(f"error: it comes to {size / 2**20:.1f} MiB, over {MOST_BYTES >> 20}. Leave out a scene")
        shutil.rmtree(out, ignore_errors=True)
        shutil.move(packed, out)
    print(f"Packed the wheels, {' and '.join(scenes)} into {out}: {size / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
