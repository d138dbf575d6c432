"""Importing nerf-pytorch's `.tar` checkpoints, without running any code that they might hold."""

import pickle
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nerfkit.errors import InputError

from .field import NerfField

PIXEL_SHIFT = 0.5
"""nerf-pytorch casts rays through pixel corners. Moving the principal point by this does the same."""

NETWORKS = ("network_fn_state_dict", "network_fine_state_dict")
NAMES = {
    "pts_linears": "trunk",
    "alpha_linear": "density",
    "feature_linear": "feature",
    "views_linears.0": "view",
    "rgb_linear": "colour",
}
_ZIP, _NPY = b"PK\x03\x04", b"\x93NUMPY"
# The pickled number that opens torch's first format.
_OLD_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


def import_weights(path: Path, fields: Sequence[NerfField]) -> int:
    """Load the file's networks into `fields`, and return the step that they had reached."""
    saved = _read(path)
    networks = [saved[key] for key in NETWORKS if saved.get(key) is not None]
    if len(networks) != len(fields):
        needs = "above 0" if len(networks) == 2 else "0"
        raise InputError(f"{path}: it holds {len(networks)} networks, so N_importance must be {needs}")
    for field, network, suffix in zip(fields, networks, ("", "_fine"), strict=False):
        if not isinstance(network, Mapping) or not all(map(torch.is_tensor, network.values())):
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
        raise InputError(f"{path}: a plain pickle, as jrender (Jittor) saves weights, which is not opened")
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
    if not isinstance(saved, Mapping) or saved.get(NETWORKS[0]) is None:
        raise InputError(f"{path}: it has no {NETWORKS[0]}, so it is not a nerf-pytorch checkpoint")
    return saved


def _renamed(network: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for key, tensor in network.items():
        layer, _, part = str(key).rpartition(".")
        if layer == "output_linear":  # without view directions: colour, density, and perhaps a spare
            state |= {f"colour.{part}": tensor[:3], f"density.{part}": tensor[3:4]}
        # A network without view directions has a view layer that is never used.
        elif layer != "views_linears.0" or "output_linear.weight" not in network:
            for theirs, ours in NAMES.items():
                layer = layer.replace(theirs, ours)
            state[f"{layer}.{part}"] = tensor
    return state


def _difference(state: Mapping[str, Tensor], field: NerfField, suffix: str) -> str | None:
    """Name the setting that keeps `state` from fitting, if any."""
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
