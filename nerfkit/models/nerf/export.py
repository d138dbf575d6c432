"""Writing a classic model as the `.tar` that nerf-pytorch loads.

nerf-pytorch has no occupancy grid, so the model is first distilled into a copy whose skipped space is empty. The
teacher is the model as it was, so no data is needed. Each step matches the teacher's colours along some rays of the
training cameras, and pushes the density below zero at skipped places on those rays.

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
from .settings import SPEC, NerfSettings

log = logging.getLogger(__name__)
_RAYS, _PROBED_RAYS, _PROBES = 128, 512, 12  # in a step; the last are on each probed ray, for each network
_FIRST_RATE, _LAST_RATE = 5e-4, 2e-5
_WARM_UP = 20  # steps
_MARGIN = 0.02  # an optical thickness over one coarse step, by which the density is to stay below zero
_WEIGHT = 0.02  # of the probes' loss, against the colour loss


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
        words = "nerf-pytorch skips no space, so the skipped space is trained to be empty, for %d steps."
        log.info(words, clearing_steps)
    model = without_grid(model, cameras, clearing_steps)
    networks = [_nerf_pytorch_state(field, outputs=3 + len(model.fields)) for field in model.fields]
    # It loads an optimiser's state even to render. This one is fresh.
    adam = torch.optim.Adam([tensor for network in networks for tensor in network.values()], 5e-4)
    saved = {"written_by": "nerfkit", "global_step": step, "optimizer_state_dict": adam.state_dict()}
    saved |= dict(zip(NETWORKS, networks, strict=False))
    torch.save(saved, content := io.BytesIO())
    write_file(path, content.getvalue())
    log.info("Give nerf-pytorch these flags: %s", flags(model.settings))
    for note in caveats(model):
        log.warning("%s", note)
    return model


def flags(settings: Settings) -> str:
    """Return the flags that nerf-pytorch needs in order to build and sample these networks."""
    values = settings.values()
    keys = [key for key in SPEC.shape if key not in ("use_viewdirs", "embed_depth")]
    keys += ["N_samples", "N_importance"]
    switches = [f"--{key}" for key in ("use_viewdirs", "white_bkgd", "lindisp") if values[key]]
    return " ".join([*(f"--{key} {values[key]}" for key in keys), *switches])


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
        notes.append(f"The networks expect camera positions less ({centre}), then times {space.scale:.6g}.")
    if (depths := (model.near * space.scale, model.far * space.scale)) != (2, 6):
        trained = f"The networks were trained from depth {depths[0]:g} to {depths[1]:g}."
        notes.append(f"{trained} For Blender scenes nerf-pytorch uses 2 and 6.")
    return notes


def _nerf_pytorch_state(field: NerfField, outputs: int) -> dict[str, Tensor]:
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
    pixels = torch.rand(count, generator=generator) * table[:, WIDTH] * table[:, HEIGHT]
    return pixel_rays(table, pixels.long())


def without_grid(teacher: NerfModel, cameras: Sequence[Camera], steps: int) -> NerfModel:
    """Return a copy that has no occupancy grid, and needs none."""
    student = copy.deepcopy(teacher)
    generator = torch.Generator().manual_seed(0)
    backend = student.use_backend(teacher.backend)
    adam = torch.optim.Adam(student.parameters())
    steps = steps if teacher.occupancy else 0
    for step in trange(steps, desc="Clearing", leave=False, unit="step", disable=None):
        rays = random_rays(cameras, _PROBED_RAYS, generator).to(backend.device)
        adam.zero_grad()
        _match_colours(teacher, student, rays.take(slice(_RAYS)))
        for level in range(len(student.fields)):
            uniform = torch.rand(_PROBED_RAYS, _PROBES, generator=generator)
            _suppress_density(student, student.space.rays(rays), level, uniform)
        rate = _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (step / steps) ** 2
        adam.param_groups[0]["lr"] = rate * min(1, (step + 1) / _WARM_UP)
        adam.step()
    student.occupancy = None
    return student


def _match_colours(teacher: NerfModel, student: NerfModel, rays: Rays) -> None:
    def colours(model: NerfModel) -> list[Tensor]:
        kernels = model.kernels.for_images
        render = functools.partial(model.render_network, kernels)
        batch = RayBatch(*rays, rays.origins)
        _, levels = model.ray_sampler.trace(batch, model.occupancy, kernels, render)
        return [
            result.colour - model.background * result.weights.sum(dim=1, keepdim=True) for _, result in levels
        ]

    with torch.no_grad():
        targets = colours(teacher)
    for colour, target in zip(colours(student), targets, strict=True):
        ((colour - target).square().sum() / (3 * _RAYS)).backward()


def _suppress_density(model: NerfModel, rays: Rays, level: int, uniform: Tensor) -> None:
    backend = model.backend
    grid = model.occupancy
    even = model.ray_sampler.even
    field = model.fields[level]
    assert grid is not None
    edges = sampling.strata(even)
    places = uniform.to(backend.device) * len(even)
    stratum = places.long().clamp(max=len(even) - 1)
    depths = edges[stratum] + edges.diff()[stratum] * (places - stratum)
    # The last sample stands for all that is behind it, so the least density there is a wall.
    stratum[:, -1], depths[:, -1] = len(even) - 1, even[-1]
    probes = grid.probes(edges).expand(len(depths), -1, -1)
    touched = sampling.occupied(grid.cells, grid.low, grid.side, rays, probes)
    skipped = ~grid.holds(rays, depths) if level else ~touched.gather(1, stratum)
    step = model.ray_sampler.step * model.space.density_scale
    scaled, along = model.space.scaled(rays, depths)
    points = torch.cat([scaled.at(along), along[..., None]], dim=2)[skipped][:, : field.shape.coordinates]
    margin = torch.full((len(points),), _MARGIN / step, device=backend.device)
    samples = Samples(points, torch.zeros_like(margin), margin, skipped.sum(dim=1), model.space.views(rays))
    if len(points):
        thickness = model.kernels.for_images.query(field.network(), samples).density * step
        (_WEIGHT * (thickness / _MARGIN).log1p().sum() / skipped.numel()).backward()
