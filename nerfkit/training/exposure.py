"""Learning each photo's exposure and white balance.

I  training images      R  rays
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.kernels import Backend
from nerfkit.kernels.pixel_types import CLIPPED
from nerfkit.rendering.batch import RayBatch, RayOutput
from nerfkit.training.corrections import Correction, falling_rate

EVERY, AFTER = 8, 64  # steps. Until a rough scene has formed, the gains would follow each photo's content.
_RATES = 5e-3, 2e-4  # the first and the last
_BETAS = 0.8, 0.99
_NEIGHBOURS = 4


class Exposure(Correction):
    """Adam for a gain on each colour channel of each photo. It never waits for a GPU.

    The gains' logarithms have zero mean, so a view that is rendered without one has the photos' average look.
    """

    def __init__(
        self, cameras: Sequence[Camera], distance: float, backend: Backend, state: Mapping[str, Tensor]
    ) -> None:
        """`distance` is from the cameras to their subject. `state` is a checkpoint's training state, or empty."""
        images, self._neighbours = len(cameras), _nearest(cameras, distance).to(backend.device)
        self._world, self.gains = backend.world, torch.ones(images, 3, device=backend.device)
        self._moments = self.gains.new_zeros(2, images, 3)
        super().__init__(self.gains)
        if "exposure.gains" in state:
            self.gains.copy_(state["exposure.gains"])
            self._moments.copy_(state["exposure.moments"])
            self.gradient.copy_(state["exposure.gradient"] * self._world.is_main)

    def state(self) -> dict[str, Tensor]:
        gradient = self._world.sum_(self.gradient.clone())
        return {
            "exposure.gains": self.gains,
            "exposure.moments": self._moments,
            "exposure.gradient": gradient,
        }

    def correct(self, output: RayOutput, batch: RayBatch) -> None:
        """Change the colours of `output` to those that each ray's own photo would show. The background stays."""
        gains = self.leaf.index_select(0, batch.image)
        background = (1 - output.opacity[:, None]) * batch.background

        def exposed(colour: Tensor) -> Tensor:
            colour = gains * (colour - background) + background
            return torch.where(batch.colour > CLIPPED, colour.minimum(batch.colour), colour)

        output.colour = exposed(output.colour)
        if "coarse" in output.extras:
            output.extras["coarse"] = exposed(output.extras["coarse"])

    def step(self, age: int, progress: float) -> None:
        """Use up the gradient of all the ranks, once the model has had `age` steps."""
        if age > AFTER:
            gradient, (mean, square) = self._world.sum_(self.gradient), self._moments
            is_seen = (gradient != 0).float()
            mean.lerp_(gradient, (1 - _BETAS[0]) * is_seen)
            square.lerp_(gradient * gradient, (1 - _BETAS[1]) * is_seen)
            rate = falling_rate(*_RATES, progress)
            logs = self.gains.log()
            logs -= rate * is_seen * mean / (square.sqrt() + 1e-20)
            torch.exp(_unpredictable(logs - logs.mean(dim=0), self._neighbours), out=self.gains)
        self.gradient.zero_()


def _unpredictable(logs: Tensor, neighbours: Tensor) -> Tensor:
    """Take from [I, 3] logarithms of gains enough of their smooth part that neighbours' are no longer correlated.

    A wall could be dark under high gains in all the photos that see it, or bright under low ones. A new view has no
    gain, so it comes out best if whatever its neighbours could have foretold is left to the scene.
    """

    def around(values: Tensor) -> Tensor:
        # Plain indexing would wake torch's threads, which then spin on the cores that the kernels need.
        return values.index_select(0, neighbours.view(-1)).view(*neighbours.shape, 3)

    others, smooth = around(logs)[:, 1:].sum(dim=1), around(around(logs).mean(dim=1)).mean(dim=1)
    share = (logs * others).sum(dim=0) / (2 * (smooth * others).sum(dim=0)).clamp(min=1e-12)
    logs = logs - share.clamp(0, 1) * smooth
    return logs - logs.mean(dim=0)


def _nearest(cameras: Sequence[Camera], distance: float) -> Tensor:
    """Return [I, 1 + _NEIGHBOURS] for each camera: itself, and those most like it in position and direction."""
    views = torch.from_numpy(
        np.array([[*(camera.position / distance), *camera.forward] for camera in cameras])
    )
    count = min(1 + _NEIGHBOURS, len(cameras))
    return torch.cat(
        [torch.cdist(part, views).topk(count, largest=False).indices for part in views.split(1024)]
    )
