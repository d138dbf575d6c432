"""Training, and rendering what was trained."""

import copy
import functools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nerfkit.api.camera import Camera, wrapped
from nerfkit.api.fields import flat_rays
from nerfkit.api.scene import Scene, checked, split_named
from nerfkit.cameras.rays import Rays
from nerfkit.config.options import ConfigError
from nerfkit.config.settings import FITTED_CHUNKS, ComputeSettings
from nerfkit.errors import InputError
from nerfkit.kernels import Sight
from nerfkit.models.custom import custom_model
from nerfkit.models.registry import MODELS
from nerfkit.rendering.batch import RenderOptions
from nerfkit.rendering.images import CameraRange, render_rays
from nerfkit.runs.checkpoint import save_checkpoint
from nerfkit.runs.folder import RunFolder, RunLock
from nerfkit.runs.history import open_checkpoint, open_run
from nerfkit.runs.resolve import resolve
from nerfkit.training.losses import ExtraLoss
from nerfkit.training.run import train

_RAYS_AT_ONCE = 1 << 18

OwnModel = nn.Module | Callable[[], nn.Module] | str


class Run:
    """A trained scene, from `fit` or `load_run`.

    Attributes:
        path: The folder or the file that it came from.
        step: How many steps it was trained for.
        field: The model. `field(points, directions)` gives the densities and colours at [..., 3] points of the scene.
            Its parameters require no gradient until you call `field.requires_grad_()`, since one for a whole picture
            takes much memory. Their names and shapes are those of the checkpoint.
        device: Where it renders.
        origin: As in `Scene`.
    """

    def __init__(self, path: Path, compute: ComputeSettings, model: OwnModel | None = None) -> None:
        self._model = copy.deepcopy(model) if isinstance(model, nn.Module) else model
        self._checkpoint = checkpoint = open_run(path, self._model)
        self.path, self.step, self.device = path, checkpoint.step, checkpoint.model.prepare(compute).device
        self._camera_range = CameraRange.of(checkpoint.model, checkpoint.cameras)
        self.field: nn.Module = checkpoint.model.field_module.requires_grad_(False).eval()
        self.origin = torch.tensor(checkpoint.origin)
        if self.origin.any() and checkpoint.settings.model.model in MODELS:
            self.field.register_forward_pre_hook(
                functools.partial(_query_from, self.origin), with_kwargs=True
            )

    def cameras(self, split: str = "train") -> list[Camera]:
        """Return the cameras of "train", "val" or "test", at the training size, and refined if they were."""
        checkpoint = self._checkpoint
        cameras = checkpoint.training_cameras if split == "train" else checkpoint.cameras[split_named(split)]
        return [wrapped(camera, checkpoint.origin) for camera in cameras]

    def render_rays(self, origins: Tensor, directions: Tensor) -> Sight:
        """Return what [..., 3] rays see, on their own device. It is differentiable in them, and in `field`.

        Near, far and the depth are in lengths of the direction. `Camera.rays` gives the lengths that training used.
        """
        rays, shape = flat_rays(origins, directions)
        if self.origin.any():
            rays = rays._replace(origins=_less(rays.origins, self.origin))
        model, options = self._checkpoint.model, RenderOptions(exact=True)
        parts = zip(*(part.float().to(self.device).split(_RAYS_AT_ONCE) for part in rays), strict=True)
        sights = [render_rays(model, Rays(*part), options, self._camera_range) for part in parts]
        # Rays that all miss have a gradient of 0, and not none.
        tie = sum(
            0 * each.flatten()[:1].sum().to(origins.device)
            for each in (*rays, *model.parameters())
            if each.requires_grad
        )
        joined = (torch.cat(each).to(origins.device) + tie for each in zip(*sights, strict=True))
        return Sight(*(each.reshape(shape + each.shape[1:]) for each in joined))

    def render(self, camera: Camera) -> Sight:
        """Render a picture of [height, width] pixels. It is differentiable in `camera.pose`, and in `field`."""
        return self.render_rays(*camera.rays())

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Keep the changes that you have made to `field`, and return the checkpoint's path.

        They replace the checkpoint that was opened, from which training can still resume. Or else they go to a new
        `.safetensors` file at `path`, which `load_run` and every command that takes a run can open.
        """
        if not all(each.isfinite().all() for each in self.field.parameters()):
            raise InputError("the field's parameters are not all finite, so they are not saved")
        if path is not None:
            if (path := Path(path)).suffix != ".safetensors" or path.exists():
                raise InputError(f"{path}: a run is saved to a new file whose name ends in .safetensors")
            save_checkpoint(self._checkpoint, path)
            return path
        folder = RunFolder(self.path if self.path.is_dir() else self.path.parent.parent)
        with RunLock(folder):
            stored, file = open_checkpoint(self.path, custom_model(copy.deepcopy(self._model)))
            if stored.step != self.step:
                raise InputError(
                    f"{self.path}: it has been trained since it was opened. Give `save` a new path"
                )
            save_checkpoint(replace(self._checkpoint, training=stored.training), file)
        return file


def _less(points: Tensor, origin: Tensor) -> Tensor:
    return (points.cpu().double() - origin).float().to(points.device)


def _query_from(origin: Tensor, field: nn.Module, given: Any, named: Any) -> tuple[Any, Any]:
    """Move the points that a field is called with from the data's coordinates to its own."""
    if given:
        return (_less(given[0], origin), *given[1:]), named
    return given, named | {"points": _less(named["points"], origin)}


def load_run(path: str | os.PathLike[str], *, model: OwnModel | None = None, **settings: Any) -> Run:
    """Open a run folder or one checkpoint. `settings` are any of device, backend, precision, chunk and netchunk.

    A run of your own model needs `model` again, as `fit` takes it. The weights are loaded into a copy.
    """
    given = {key: value for key, value in checked(settings, ["compute"]).items() if value is not None}
    return Run(Path(path), ComputeSettings(**FITTED_CHUNKS | given), model)


def fit(
    scene: Scene | str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    extra_loss: ExtraLoss | None = None,
    **settings: Any,
) -> Run:
    """Train or resume, as `nerfkit train` does, and open the result. `settings` are its keys, such as `model="hash"`.

    `model` may also be your own: a `Model`, or any `nn.Module` from points and directions to densities and colours.
    Give the module, which is trained in place, or its class, or "FILE.py:CLASS".

    `extra_loss(output, batch)` takes a `RayOutput` and a `RayBatch`, and gives a scalar or a dictionary of them, which
    are added to the loss. It may be called on several parts of a step's rays, so each term should be a mean.

    Its messages go to the logger "nerfkit".
    """
    if extra_loss is not None and not callable(extra_loss):
        raise InputError(
            f"extra_loss must be a function of the output and the batch, not a {type(extra_loss).__name__}"
        )
    given = (
        scene._keywords
        if isinstance(scene, Scene)
        else checked({"datadir": os.fspath(scene)} if scene else {})
    )
    model = settings.get("model")
    custom = custom_model(checked({"model": model})["model"] if isinstance(model, str) else model)
    try:
        flags = given | checked(settings | ({"model": custom.name} if custom else {}))
        resolved = resolve(None if config is None else os.fspath(config), flags)
    except ConfigError as error:
        raise InputError(str(error)) from None
    with torch.enable_grad():
        folder = train(resolved, None, custom, extra_loss, flags)
    return Run(folder.path, resolved.compute, model if custom else None)
