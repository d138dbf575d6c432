"""Writing a classic model as the `.tar` that nerf-pytorch loads.

The teacher is the model as it was, so no data is needed. Each step holds its picture to the teacher's along some rays
of the training cameras, and pushes its density below zero at skipped places on those rays.

R  rays      S  samples on each
"""

import copy
import functools
import io
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm import trange

from nerfkit.cameras.camera import HEIGHT, WIDTH, Camera
from nerfkit.cameras.rays import Rays, camera_table, pixel_rays
from nerfkit.config.settings import Settings
from nerfkit.errors import InputError
from nerfkit.files import write_file
from nerfkit.models.base import Representation
from nerfkit.rays import sampling
from nerfkit.rays.batch import RayBatch
from nerfkit.rays.samples import Samples

from .field import NerfField
from .kernels.types import REJOIN_LAYER
from .model import NerfModel
from .nerf_pytorch import NAMES, NETWORKS
from .settings import NerfSettings

log = logging.getLogger(__name__)
_RAYS, _PROBED_RAYS, _PROBES = 128, 512, 12  # in a step; the last are on each probed ray, for each network
_FIRST_RATE, _LAST_RATE, _WARM_UP = 5e-4, 2e-5, 20
_MARGIN = 0.02  # an optical thickness over one coarse step, by which the density is to stay below zero
_WEIGHT = 0.02  # of the probes' loss, against the picture's


def require_exportable(settings: Settings, run: Path) -> None:
    model = settings.group(NerfSettings)
    if model.embed_depth:
        raise InputError(f"{run}: it was trained with embed_depth, which nerf-pytorch lacks")
    if REJOIN_LAYER in (model.netdepth, model.netdepth_fine)[: 1 + bool(settings.sampling.N_importance)]:
        raise InputError(f"{run}: nerf-pytorch cannot run a network of exactly {REJOIN_LAYER} layers")


def export_weights(
    path: Path, model: Representation, step: int, cameras: Sequence[Camera], clearing_steps: int
) -> NerfModel:
    """Write a model that `require_exportable` has passed, and return it as nerf-pytorch will run it."""
    assert isinstance(model, NerfModel)
    if model.occupancy is not None:
        words = (
            "nerf-pytorch skips no space, so the skipped space is first trained to be empty, for %d steps."
        )
        log.info(words, clearing_steps)
    model = cleared(model, cameras, clearing_steps)
    networks = [_as_theirs(field, outputs=3 + len(model.fields)) for field in model.fields]
    # It loads an optimiser's state even to render. This one is fresh.
    adam = torch.optim.Adam([tensor for network in networks for tensor in network.values()], 5e-4)
    saved = {"written_by": "nerfkit", "global_step": step, "optimizer_state_dict": adam.state_dict()} | dict(
        zip(NETWORKS, networks, strict=False)
    )
    torch.save(saved, content := io.BytesIO())
    write_file(path, content.getvalue())
    log.info("Give nerf-pytorch these flags: %s", flags(model.settings))
    for note in caveats(model):
        log.warning("%s", note)
    return model


def flags(settings: Settings) -> str:
    """Return the flags that nerf-pytorch needs in order to build and sample these networks."""
    values = settings.values()
    keys = (
        "netdepth netwidth netdepth_fine netwidth_fine multires multires_views i_embed N_samples N_importance"
    )
    switches = [f"--{key}" for key in ("use_viewdirs", "white_bkgd", "lindisp") if values[key]]
    return " ".join([*(f"--{key} {values[key]}" for key in keys.split()), *switches])


def caveats(model: NerfModel) -> list[str]:
    """Return a sentence for each thing that nerf-pytorch's own loaders will not arrange."""
    space = model.space
    if space.is_ndc:
        return [
            "nerf-pytorch finds its NDC from LLFF's files, so only a scene with the same poses and bounds will match."
        ]
    notes = []
    if space.scale != 1 or space.pose[:, 3].any():
        centre = ", ".join(f"{value:.6g}" for value in space.pose[:, 3])
        notes.append(
            f"The networks expect camera positions less ({centre}), and then times {space.scale:.6g}."
        )
    if (depths := (model.near * space.scale, model.far * space.scale)) != (2, 6):
        notes.append(
            "The networks were trained from depth {:g} to {:g}. For Blender scenes nerf-pytorch uses 2 and 6.".format(
                *depths
            )
        )
    return notes


def _as_theirs(field: NerfField, outputs: int) -> dict[str, Tensor]:
    ours = {key: tensor.detach().cpu().clone() for key, tensor in field.state_dict().items()}
    shape = field.shape
    if not shape.use_views:
        for part, unused in (("weight", (shape.width // 2, shape.width)), ("bias", (shape.width // 2,))):
            colour, density = ours.pop(f"colour.{part}"), ours.pop(f"density.{part}")
            ours[f"output_linear.{part}"] = torch.cat([colour, density, torch.zeros_like(density)])[:outputs]
            ours[f"view.{part}"] = torch.zeros(unused)  # which it builds, and never uses
    names = {name: theirs for theirs, name in NAMES.items()}
    parts = ((*key.partition("."), tensor) for key, tensor in ours.items())
    return {f"{names.get(layer, layer)}.{rest}": tensor for layer, _, rest, tensor in parts}


def random_rays(cameras: Sequence[Camera], count: int, generator: torch.Generator) -> Rays:
    table = camera_table(cameras)[torch.randint(len(cameras), (count,), generator=generator)]
    return pixel_rays(
        table, (torch.rand(count, generator=generator) * table[:, WIDTH] * table[:, HEIGHT]).long()
    )


def cleared(teacher: NerfModel, cameras: Sequence[Camera], steps: int) -> NerfModel:
    """Return a copy that has no occupancy grid, and needs none."""
    student, generator = copy.deepcopy(teacher), torch.Generator().manual_seed(0)
    backend = student.use_backend(teacher.backend)
    adam = torch.optim.Adam(student.parameters())
    for step in trange(
        steps if teacher.occupancy else 0, desc="Clearing", leave=False, unit="step", disable=None
    ):
        rays = random_rays(cameras, _PROBED_RAYS, generator).to(backend.device)
        adam.zero_grad()
        _hold_picture(teacher, student, rays.take(slice(_RAYS)))
        for level in range(len(student.fields)):
            _push_down(
                student,
                student.space.rays(rays),
                level,
                torch.rand(_PROBED_RAYS, _PROBES, generator=generator),
            )
        rate = _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (step / steps) ** 2
        adam.param_groups[0]["lr"] = rate * min(1, (step + 1) / _WARM_UP)
        adam.step()
    student.occupancy = None
    return student


def _hold_picture(teacher: NerfModel, student: NerfModel, rays: Rays) -> None:
    def colours(model: NerfModel) -> list[Tensor]:
        sampled = model.space.rays(rays)
        kernels = model.kernels.for_images
        _, levels = model.ray_sampler.trace(
            RayBatch(*rays, rays.origins),
            sampled,
            model.space.views(sampled),
            model.occupancy,
            kernels,
            functools.partial(model.render_network, kernels),
        )
        return [
            result.colour - model.background * result.weights.sum(dim=1, keepdim=True) for _, result in levels
        ]

    with torch.no_grad():
        targets = colours(teacher)
    for colour, target in zip(colours(student), targets, strict=True):
        ((colour - target).square().sum() / (3 * _RAYS)).backward()


def _push_down(model: NerfModel, rays: Rays, level: int, uniform: Tensor) -> None:
    backend, grid, even, field = model.backend, model.occupancy, model.ray_sampler.even, model.fields[level]
    assert grid is not None
    edges, places = sampling.strata(even), uniform.to(backend.device) * len(even)
    stratum = places.long().clamp(max=len(even) - 1)
    depths = edges[stratum] + edges.diff()[stratum] * (places - stratum)
    # The last sample stands for all that is behind it, so the least density there is a wall.
    stratum[:, -1], depths[:, -1] = len(even) - 1, even[-1]
    touched = sampling.occupied(
        grid.cells, grid.low, grid.side, rays, grid.probes(edges).expand(len(depths), -1, -1)
    )
    skipped = ~grid.holds(rays, depths) if level else ~touched.gather(1, stratum)
    step, (scaled, along) = (
        model.ray_sampler.step * model.space.density_scale,
        model.space.scaled(rays, depths),
    )
    points = torch.cat([scaled.at(along), along[..., None]], dim=2)[skipped][:, : field.shape.coordinates]
    margin = torch.full((len(points),), _MARGIN / step, device=backend.device)
    samples = Samples(points, torch.zeros_like(margin), margin, skipped.sum(dim=1), model.space.views(rays))
    if len(points):
        thickness = model.kernels.for_images.query(field.network(), samples).density * step
        (_WEIGHT * (thickness / _MARGIN).log1p().sum() / skipped.numel()).backward()
