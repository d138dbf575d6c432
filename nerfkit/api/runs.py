"""Training, and rendering what was trained."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nerfkit.api.camera import Camera, wrapped
from nerfkit.api.fields import flat_rays
from nerfkit.api.keywords import checked, split_named
from nerfkit.api.scene import Scene
from nerfkit.cameras.rays import Rays
from nerfkit.config.options import ConfigError
from nerfkit.config.resolve import resolve
from nerfkit.config.settings import FITTED_CHUNKS, ComputeSettings
from nerfkit.errors import InputError
from nerfkit.kernels import Sight
from nerfkit.render.look import Look
from nerfkit.render.reach import Reach, see
from nerfkit.runs.opening import open_run
from nerfkit.train.run import train

_RAYS_AT_ONCE = 1 << 18


class Run:
    """A trained scene, from `fit` or `load_run`.

    Attributes:
        path: The folder or the file that it came from.
        step: How many steps it was trained for.
        field: Its parameters. They require no gradient until you call `field.requires_grad_()`, since one for a whole
            picture takes much memory. Their names and shapes are those of the checkpoint.
        device: Where it renders.
    """

    def __init__(self, path: Path, compute: ComputeSettings) -> None:
        self._checkpoint = checkpoint = open_run(path)
        self._backend = checkpoint.model.prepare(compute)
        self._reach = Reach.of(checkpoint.model, checkpoint.cameras)
        self.path, self.step, self.device = path, checkpoint.step, self._backend.device
        self.field: nn.Module = checkpoint.model.requires_grad_(False)

    def cameras(self, split: str = "train") -> list[Camera]:
        """Of "train", "val" or "test", at the training size, and refined if the run refined them."""
        checkpoint = self._checkpoint
        return list(
            map(
                wrapped,
                checkpoint.training_cameras if split == "train" else checkpoint.cameras[split_named(split)],
            )
        )

    def render_rays(self, origins: Tensor, directions: Tensor) -> Sight:
        """[..., 3], [..., 3] -> what they see, on their own device. It is differentiable in both, and in `field`.

        Near, far and the depth are in lengths of the direction. `Camera.rays` gives the lengths that training used.
        """
        rays, shape = flat_rays(origins, directions)
        backend, model, look = self._backend, self._checkpoint.model, Look(exact=True)
        parts = zip(*(part.float().to(self.device).split(_RAYS_AT_ONCE) for part in rays), strict=True)
        sights = [see(model, Rays(*part), backend, look, self._reach) for part in parts]
        # Rays that all miss have a gradient of 0, and not none.
        tie = sum(
            0 * each.flatten()[:1].sum().to(origins.device)
            for each in (*rays, *model.parameters())
            if each.requires_grad
        )
        joined = (torch.cat(each).to(origins.device) + tie for each in zip(*sights, strict=True))
        return Sight(*(each.reshape(shape + each.shape[1:]) for each in joined))

    def render(self, camera: Camera) -> Sight:
        """A picture of [height, width] pixels. It is differentiable in `camera.pose`, and in `field`."""
        return self.render_rays(*camera.rays())


def load_run(path: str | os.PathLike[str], **settings: Any) -> Run:
    """Open a run folder or one checkpoint. `settings` are any of device, backend, precision, chunk and netchunk."""
    given = {key: value for key, value in checked(settings, ["compute"]).items() if value is not None}
    return Run(Path(path), ComputeSettings(**FITTED_CHUNKS | given))


def fit(
    scene: Scene | str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Run:
    """Train or resume, as `nerfkit train` does, and open the result. `settings` are its keys, such as `model="hash"`.

    Its messages go to the logger "nerfkit".
    """
    given = (
        scene._keywords
        if isinstance(scene, Scene)
        else checked({"datadir": os.fspath(scene)} if scene else {})
    )
    try:
        resolved = resolve(None if config is None else os.fspath(config), given | checked(settings))
    except ConfigError as error:
        raise InputError(str(error)) from None
    with torch.enable_grad():
        return Run(train(resolved).path, resolved.compute)
