"""Find where a photo was taken from, by gradient descent through the renderer.

python examples/recover_pose.py
"""

import dataclasses
import math
import tempfile

import torch

import nerfkit


def moved(pose: torch.Tensor, twist: torch.Tensor) -> torch.Tensor:
    """Turned about the world's origin by the first three numbers, and shifted by the rest."""
    turn = torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3), twist[:3].expand(3, 3)))
    return torch.column_stack([turn @ pose[:, :3], turn @ pose[:, 3] + twist[3:]])


def miss(pose: torch.Tensor, truth: torch.Tensor) -> str:
    degrees = math.degrees(2 * math.asin((pose[:, :3] - truth[:, :3]).norm().item() / math.sqrt(8)))
    return f"{degrees:.2f} degrees and {(pose[:, 3] - truth[:, 3]).norm().item():.3f} units off"


scene = nerfkit.load_scene("builtin:tiny")
with tempfile.TemporaryDirectory() as folder:
    run = nerfkit.fit(scene, N_iters=600, basedir=folder)
camera, photo = scene.cameras("test")[0], scene.image(0, "test")

guess = moved(camera.pose, torch.tensor([0.08, -0.06, 0.1, 0.1, -0.05, 0.1]))
print("The guess is", miss(guess, camera.pose))

twist = torch.zeros(6, requires_grad=True)
optimiser = torch.optim.Adam([twist], lr=0.02)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.975)
for _ in range(120):
    sight = run.render(dataclasses.replace(camera, pose=moved(guess, twist)))
    optimiser.zero_grad()
    (sight.colour - photo).square().mean().backward()
    optimiser.step()
    schedule.step()
print("The result is", miss(moved(guess, twist), camera.pose))
