"""How far a mesh of a built-in scene is from the true surface that its training views see, and the other way round."""

import argparse
from pathlib import Path

import numpy as np
import trimesh
from scipy.spatial import KDTree

from nerfkit.data.builtin import builtin_scene, true_surface

_SAMPLES = 1_000_000


def distances(mesh: Path, name: str, side: int = 300) -> dict[str, np.ndarray]:
    """As shares of the longest side of the true surface's box. Both are between samples, and so a little high."""
    cameras = builtin_scene(name).cameras("train")
    truth = np.concatenate([true_surface(name, camera.resized(side, side)) for camera in cameras])
    truth = truth[~np.isnan(truth[:, 0])]
    ours = trimesh.sample.sample_surface(trimesh.load_mesh(mesh), min(_SAMPLES, len(truth)), seed=0)[0]
    size = np.ptp(truth, axis=0).max()
    return {
        "mesh to truth": KDTree(truth).query(ours[::10])[0] / size,
        "truth to mesh": KDTree(ours).query(truth[::10])[0] / size,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", type=Path, help="from `nerfkit export`")
    parser.add_argument("--scene", default="ship")
    arguments = parser.parse_args()
    for way, shares in distances(arguments.mesh, arguments.scene).items():
        print(
            f"{way}: mean {shares.mean():.2%}, 95th percentile {np.quantile(shares, 0.95):.2%}, "
            f"within 1%: {(shares < 0.01).mean():.1%}"
        )


if __name__ == "__main__":
    main()
