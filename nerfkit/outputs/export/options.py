"""The options of an export. This imports no torch, so that a mistake is reported at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nerfkit.errors import InputError
from nerfkit.host.extras import require

SUFFIXES = ".glb", ".ply", ".obj", ".safetensors", ".tar"
TEXELS = 2048  # on a side of a texture
LIMITS = {
    "points": (1, 10**8),
    "resolution": (16, 1024),
    "views": (1, math.inf),
    "faces": (16, math.inf),
    "texture": (64, 8192),
    "steps": (0, math.inf),
}


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `nerfkit export`. None means the default."""

    out: Path
    crop: bool | None = None
    bounds: Sequence[float] | None = None
    texture: int | bool | None = None
    faces: int | None = None
    points: int | None = None
    resolution: int = 256
    views: int | None = None
    steps: int = 1000

    @property
    def kind(self) -> str:
        return self.out.suffix.lower()

    @property
    def is_glb_mesh(self) -> bool:
        return self.kind == ".glb" and not self.points

    def check(self) -> None:
        out = self.out
        if self.kind not in SUFFIXES or out.is_dir():
            raise InputError(f"{out}: an export must be a file that ends in {', '.join(SUFFIXES)}")
        for name, (low, high) in LIMITS.items():
            value = getattr(self, name)
            is_switch = name == "texture" and isinstance(value, bool)
            if not (value is None or is_switch or (isinstance(value, int) and low <= value <= high)):
                raise InputError(f"{name} must be a whole number from {low:g} to {high:g}, not {value!r}")
        if (box := self.bounds) is not None:
            is_valid = len(box) == 6 and all(-math.inf < box[i] < box[i + 3] < math.inf for i in range(3))
            if not is_valid:
                raise InputError("--bounds takes the lowest x, y and z, and then greater ones")
        if self.kind in (".tar", ".safetensors"):
            for name in ("points", "bounds", "crop", "faces", "texture"):
                if getattr(self, name) is not None:
                    raise InputError(f"{out}: a {out.suffix} holds weights, so it takes no --{name}")
            return
        if self.texture and not self.is_glb_mesh:
            raise InputError(f"{out}: --texture is for a mesh in a .glb")
        if self.bounds is not None and self.crop:
            raise InputError("--bounds and --crop each choose a box, so give only one")
        modules = ["skimage", "trimesh"]
        if self.faces or self.texture:
            modules.append("fast_simplification")
        if self.texture:
            modules.append("xatlas")
        require("a mesh or a point cloud", *modules)
