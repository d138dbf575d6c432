"""Train a field of your own, here a plain voxel grid, with nerfkit's samplers and compositor.

python examples/custom_field.py
"""

import torch
import torch.nn.functional as F

import nerfkit


class VoxelField(torch.nn.Module):
    def __init__(self, side: int = 24, reach: float = 1.5) -> None:
        super().__init__()
        self.grid, self.reach = torch.nn.Parameter(torch.zeros(1, 4, side, side, side)), reach

    def forward(self, points: torch.Tensor, views: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values = F.grid_sample(self.grid, points.view(1, -1, 1, 1, 3) / self.reach, align_corners=True).view(
            4, -1
        )
        return 10 * F.softplus(values[0] - 6), values[1:].T.sigmoid()


torch.manual_seed(0)
scene = nerfkit.load_scene("builtin:tiny")
views = [
    torch.cat([*camera.rays(), scene.image(index)], dim=2) for index, camera in enumerate(scene.cameras())
]
pixels = torch.stack(views).view(-1, 9)

field = VoxelField()
optimiser = torch.optim.Adam(field.parameters(), lr=0.3, eps=1e-12)
for _ in range(150):
    origins, directions, colours = pixels[torch.randint(len(pixels), (1024,))].split(3, dim=1)
    sight = nerfkit.render_field(
        field, origins, directions, scene.near, scene.far, samples=32, importance=16, jitter=True
    )
    optimiser.zero_grad()
    F.mse_loss(sight.colour, colours).backward()
    optimiser.step()

with torch.no_grad():
    sight = nerfkit.render_field(
        field, *scene.cameras("test")[0].rays(), scene.near, scene.far, importance=32
    )
print(f"PSNR on a test view: {-10 * F.mse_loss(sight.colour, scene.image(0, 'test')).log10():.1f} dB")
