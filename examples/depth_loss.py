"""Add a loss of your own: here the scene's sparse points hold the depths in place, as in depth-supervised NeRF.

python examples/depth_loss.py [SCENE]
"""

import sys
import tempfile

import torch

import nerfkit


def sparse_depths(points: torch.Tensor, camera: nerfkit.Camera) -> torch.Tensor:
    """Return [height, width] depths of the nearest point in each pixel, or infinity. It ignores lens distortion."""
    x, y, z = ((points - camera.pose[:, 3]) @ camera.pose[:, :3]).T
    columns, rows = camera.cx - camera.fx * x / z, camera.cy + camera.fy * y / z
    seen = (z < 0) & (columns >= 0) & (columns < camera.width) & (rows >= 0) & (rows < camera.height)
    pixels = rows[seen].long() * camera.width + columns[seen].long()
    depths = torch.full((camera.height * camera.width,), torch.inf).scatter_reduce(
        0, pixels, -z[seen], "amin"
    )
    return depths.view(camera.height, camera.width)


def depth_loss(output: nerfkit.RayOutput, batch: nerfkit.RayBatch) -> dict[str, torch.Tensor]:
    column, row = batch.pixel.cpu().T
    target = targets[batch.image.cpu(), row, column].to(output.depth.device)
    # A point may be hidden behind a surface, so only a depth that goes beyond it is certainly wrong.
    return {"depth": 0.1 * (output.depth / target - 1).relu().mean()}


scene = nerfkit.load_scene(sys.argv[1] if len(sys.argv) > 1 else "builtin:tiny")
targets = torch.stack([sparse_depths(scene.points, camera) for camera in scene.cameras()])

for name, loss in (("Without", None), ("With", depth_loss)):
    with tempfile.TemporaryDirectory() as folder:
        run = nerfkit.fit(scene, N_iters=300, extra_loss=loss, basedir=folder)
    camera = scene.cameras("val")[0]
    truth, depth = sparse_depths(scene.points, camera), run.render(camera).depth
    beyond = (depth / truth - 1)[truth.isfinite()].relu().mean()
    print(f"{name} the loss, a held-out view's depths go {100 * beyond:.2f}% beyond the points.")
