"""nerf-pytorch's `.tar` checkpoints. They are read without running any code that they might hold."""

import io
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nerfkit.config.settings import Settings
from nerfkit.errors import InputError
from nerfkit.fields.classic import ClassicField
from nerfkit.host.files import replacing
from nerfkit.kernels import REJOIN_LAYER
from nerfkit.render.classic import ClassicModel

PIXEL_SHIFT = 0.5
"""The peers cast rays through pixel corners. Moving the principal point by this does the same."""

_NETWORKS = ("network_fn_state_dict", "network_fine_state_dict")
_NAMES = {
    "pts_linears": "trunk",
    "alpha_linear": "density",
    "feature_linear": "feature",
    "views_linears.0": "view",
    "rgb_linear": "colour",
}
_ZIP, _NPY = b"PK\x03\x04", b"\x93NUMPY"
_OLD_TORCH = (
    b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # the pickled number that opens torch's first format
)


def import_weights(path: Path, model: ClassicModel) -> int:
    """Load the file's networks into `model`, and return the step that they had reached."""
    saved = _read(path)
    networks = [saved[key] for key in _NETWORKS if saved.get(key) is not None]
    if len(networks) != len(model.fields):
        needs = "above 0" if len(networks) == 2 else "0"
        raise InputError(f"{path}: it holds {len(networks)} networks, so N_importance must be {needs}")
    for field, network, suffix in zip(model.fields, networks, ("", "_fine"), strict=False):
        if not isinstance(network, Mapping) or not all(
            isinstance(value, Tensor) for value in network.values()
        ):
            raise InputError(f"{path}: its networks are not tables of tensors")
        state = _renamed(network)
        if difference := _difference(state, field, suffix):
            raise InputError(f"{path}: it does not fit these settings: {difference}")
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise InputError(f"{path}: its weights are not all finite")
        field.load_state_dict(state)
    step = saved.get("global_step", 0)
    if not isinstance(step, int) or step < 0:
        raise InputError(f"{path}: its global_step is not a count")
    return step


def _read(path: Path) -> Mapping[str, Any]:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(_NPY):
        raise InputError(f"{path}: a bmild/nerf weights file, which is a pickle, and is not opened")
    if start.startswith(pickle.PROTO) and _OLD_TORCH not in start:
        raise InputError(
            f"{path}: a plain pickle, as jrender (Jittor) saves its weights, which is not opened"
        )
    if not start.startswith((_ZIP, pickle.PROTO)):
        raise InputError(f"{path}: neither a nerfkit checkpoint nor a nerf-pytorch .tar")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path}: it is damaged, or holds objects other than tensors, which are not loaded"
        ) from None
    except Exception as error:  # what torch raises for a damaged file depends on where the damage is
        raise InputError(f"{path}: it is damaged or cut short ({type(error).__name__})") from None
    if not isinstance(saved, Mapping) or saved.get(_NETWORKS[0]) is None:
        raise InputError(f"{path}: it has no {_NETWORKS[0]}, so it is not a nerf-pytorch checkpoint")
    return saved


def _renamed(network: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for key, tensor in network.items():
        layer, _, part = str(key).rpartition(".")
        if layer == "output_linear":  # without view directions: colour, density, and perhaps a spare
            state |= {f"colour.{part}": tensor[:3], f"density.{part}": tensor[3:4]}
        elif (
            layer != "views_linears.0" or "output_linear.weight" not in network
        ):  # else built, and never used
            for theirs, ours in _NAMES.items():
                layer = layer.replace(theirs, ours)
            state[f"{layer}.{part}"] = tensor
    return state


def _difference(state: Mapping[str, Tensor], field: ClassicField, suffix: str) -> str | None:
    """The setting that keeps `state` from fitting, if any."""
    shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
    wanted = {key: tuple(tensor.shape) for key, tensor in field.state_dict().items()}
    if shapes == wanted:
        return None
    depth = sum(key.startswith("trunk.") for key in shapes) // 2
    first, view = shapes.get("trunk.0.weight", ()), shapes.get("view.weight", ())
    if len(first) == 2:
        if (depth, first[0]) != (field.shape.depth, field.shape.width):
            return f"it has netdepth{suffix} = {depth} and netwidth{suffix} = {first[0]}"
        if bool(view) != field.shape.use_views:
            return f"it has use_viewdirs = {bool(view)}"
        if first != wanted["trunk.0.weight"]:
            return f"it has multires = {(first[1] // 3 - 1) // 2}, and no embed_depth"
        if len(view) == 2 and view != wanted["view.weight"]:
            return f"it has multires_views = {((view[1] - first[0]) // 3 - 1) // 2}"
    return "its layers are not those of the NeRF network"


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
        zip(_NETWORKS, networks, strict=False)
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
    ours, shape = (
        {key: tensor.detach().cpu().clone() for key, tensor in field.state_dict().items()},
        field.shape,
    )
    if not shape.use_views:
        for part, unused in (("weight", (shape.width // 2, shape.width)), ("bias", (shape.width // 2,))):
            colour, density = ours.pop(f"colour.{part}"), ours.pop(f"density.{part}")
            ours[f"output_linear.{part}"] = torch.cat([colour, density, torch.zeros_like(density)])[:outputs]
            ours[f"view.{part}"] = torch.zeros(unused)  # which it builds, and never uses
    names = {name: theirs for theirs, name in _NAMES.items()}
    parts = ((*key.partition("."), tensor) for key, tensor in ours.items())
    return {f"{names.get(layer, layer)}.{rest}": tensor for layer, _, rest, tensor in parts}
