"""Writing a classic model as the `.tar` that nerf-pytorch loads."""

import io
from pathlib import Path

import torch
from torch import Tensor

from nerfkit.config.settings import Settings
from nerfkit.errors import InputError
from nerfkit.fields.classic import ClassicField
from nerfkit.host.files import replacing
from nerfkit.kernels import REJOIN_LAYER
from nerfkit.render.classic import ClassicModel
from nerfkit.runs.peer_weights import NAMES, NETWORKS


def require_exportable(settings: Settings, run: Path) -> None:
    model = settings.model
    if model.model != "nerf":
        raise InputError(f"{run}: nerf-pytorch has only the classic model, and this is the hash model")
    if model.embed_depth:
        raise InputError(f"{run}: it was trained with embed_depth, which nerf-pytorch lacks")
    if REJOIN_LAYER in (model.netdepth, model.netdepth_fine)[: 1 + bool(settings.sampling.N_importance)]:
        raise InputError(f"{run}: nerf-pytorch cannot run a network of exactly {REJOIN_LAYER} layers")


def export_weights(path: Path, model: ClassicModel, step: int) -> None:
    networks = [_as_theirs(field, outputs=3 + len(model.fields)) for field in model.fields]
    # It loads an optimiser's state even to render. This one is fresh.
    adam = torch.optim.Adam([tensor for network in networks for tensor in network.values()], 5e-4)
    saved = {"global_step": step, "optimizer_state_dict": adam.state_dict()} | dict(
        zip(NETWORKS, networks, strict=False)
    )
    torch.save(saved, content := io.BytesIO())
    with replacing(path) as partial:
        partial.write_bytes(content.getvalue())


def flags(settings: Settings) -> str:
    """Those that nerf-pytorch needs in order to build and sample these networks."""
    values = settings.values()
    keys = (
        "netdepth netwidth netdepth_fine netwidth_fine multires multires_views i_embed N_samples N_importance"
    )
    switches = [f"--{key}" for key in ("use_viewdirs", "white_bkgd", "lindisp") if values[key]]
    return " ".join([*(f"--{key} {values[key]}" for key in keys.split()), *switches])


def caveats(model: ClassicModel) -> list[str]:
    """What nerf-pytorch's own loaders will not arrange."""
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


def _as_theirs(field: ClassicField, outputs: int) -> dict[str, Tensor]:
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
