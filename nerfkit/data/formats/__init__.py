"""One reader for each format, and the choice among them.

A reader gives camera-to-world poses in the format's own axes, which `Scene.axes` names.
"""

import logging
from pathlib import Path

from nerfkit.config.settings import DataSettings
from nerfkit.data.formats.colmap import model_folders, read_colmap
from nerfkit.data.formats.deepvoxels import read_deepvoxels
from nerfkit.data.formats.llff import read_llff
from nerfkit.data.formats.transforms import read_blender, read_transforms
from nerfkit.data.images import list_images
from nerfkit.data.scene import Scene
from nerfkit.errors import InputError

log = logging.getLogger(__name__)

_READERS = {
    "blender": read_blender,
    "transforms": read_transforms,
    "colmap": read_colmap,
    "llff": read_llff,
    "deepvoxels": read_deepvoxels,
}


def read_scene(data: DataSettings) -> Scene:
    folder = Path(data.datadir)
    asked = data.dataset_type
    if asked not in (None, *_READERS):
        raise InputError(f"dataset_type {asked} is not supported. The formats are {', '.join(_READERS)}")
    if not (found := formats_in(folder)):
        raise InputError(why_no_scene(folder))
    chosen = asked if asked in found else found[0]
    if asked not in (None, chosen):
        log.warning("dataset_type is %s, but %s holds a %s scene, so that is read.", asked, folder, chosen)
    elif asked is None and len(found) > 1:
        log.info("The folder holds %s. Reading %s. --dataset_type chooses.", " and ".join(found), chosen)
    return _READERS[chosen](folder, data)


def formats_in(folder: Path) -> list[str]:
    """Return the formats that the folder holds, in order of preference."""
    signs = {
        "blender": (folder / "transforms_train.json").is_file(),
        "transforms": (folder / "transforms.json").is_file(),
        "colmap": bool(model_folders(folder)),
        "llff": (folder / "poses_bounds.npy").is_file(),
        "deepvoxels": any(folder.glob("train/*/intrinsics.txt")),
    }
    return [name for name, present in signs.items() if present]


def why_no_scene(folder: Path) -> str:
    if not folder.exists():
        hint = " To download it, run `nerfkit data get easyship`." if folder.name == "Easyship" else ""
        return f"{folder}: no such folder.{hint}"
    tip = "`nerfkit reconstruct` takes photos or a video, and `nerfkit data prepare` makes a scene of them."
    if not folder.is_dir():
        hint = f"Did you mean {folder.parent}?" if formats_in(folder.parent) else tip
        return f"{folder}: not a folder. {hint}"
    problem = (
        f"{folder}: there are no cameras here: no transforms_train.json, transforms.json, COLMAP model, "
        "poses_bounds.npy or DeepVoxels folders."
    )
    for near in (*sorted(folder.glob("*/"))[:100], folder.parent):
        if formats_in(near):
            return f"{problem} Did you mean {near}?"
    return f"{problem} {tip}" if list_images(folder) or list_images(folder / "images") else problem
