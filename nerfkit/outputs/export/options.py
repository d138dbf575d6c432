"""The options of an export. This imports no torch, so that a mistake is reported at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nerfkit.errors import InputError
from nerfkit.host.extras import require

SUFFIXES = ".glb", ".ply", ".obj", ".spz", ".html", ".safetensors", ".tar"
COORDINATES = "upright", "data"
TEXELS = 2048  # on a side of a texture
LIMITS = {
    "points": (1, 10**8),
    "resolution": (16, 1024),
    "views": (1, math.inf),
    "faces": (16, math.inf),
    "texture": (64, 8192),
    "steps": (0, math.inf),
    "max_splats": (1, math.inf),
}
_FOR_MESHES = "points", "faces", "texture", "resolution", "views"
_FOR_SPLATS = "max_splats", "coordinates", "max_time", "datadir"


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
    splats: bool | None = None
    max_splats: int | None = None
    coordinates: str | None = None
    max_time: float | None = None
    datadir: str | None = None

    @property
    def kind(self) -> str:
        return self.out.suffix.lower()

    @property
    def is_glb_mesh(self) -> bool:
        return self.kind == ".glb" and not self.points

    def writes_splats(self, run_has_splats: bool) -> bool:
        """Tell whether the file is to hold Gaussians. A splat run's .ply does, unless a mesh's flag is given."""
        if self.splats is not None:
            return self.splats
        if self.kind == ".ply":
            return run_has_splats and not self._given(_FOR_MESHES)
        return self.kind in (".spz", ".html")

    def _given(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if getattr(self, name) != getattr(ExportOptions, name)]

    def check(self) -> None:
        """Refuse what is wrong whatever the run is. `check_for` has the rest."""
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
        if self.coordinates not in (None, *COORDINATES):
            raise InputError(f"coordinates must be {' or '.join(COORDINATES)}, not {self.coordinates!r}")
        is_time = isinstance(self.max_time, int | float) and 0 < self.max_time < math.inf
        if not (self.max_time is None or is_time):
            raise InputError(f"max_time must be a number of seconds above 0, not {self.max_time!r}")
        if not isinstance(self.splats, bool | None):
            raise InputError(f"splats must be True or False, not {self.splats!r}")
        if self.kind in (".tar", ".safetensors"):
            for name in ("points", "bounds", "crop", "faces", "texture", "splats", *_FOR_SPLATS):
                if getattr(self, name) is not None:
                    raise InputError(f"{out}: a {out.suffix} holds weights, so it takes no --{name}")
            return
        if self.splats and self.kind == ".obj":
            raise InputError(f"{out}: splats go into a .spz, a .ply or a .glb")
        if self.splats is False and self.kind in (".spz", ".html"):
            raise InputError(f"{out}: a {out.suffix} holds only splats")
        if self.coordinates and self.kind == ".html":
            raise InputError(f"{out}: a page is always upright, so it takes no --coordinates")
        if self.bounds is not None and self.crop:
            raise InputError("--bounds and --crop each choose a box, so give only one")
        if self.writes_splats(True) == self.writes_splats(False):
            self.check_for(run_has_splats=False)

    def check_for(self, run_has_splats: bool) -> None:
        """Refuse the flags that do not suit what the file is to hold, and ask for the packages that it needs."""
        out = self.out
        if self.writes_splats(run_has_splats):
            if idle := self._given(_FOR_MESHES):
                raise InputError(f"{out}: this is to hold splats, and --{idle[0]} is for a mesh or points")
            return
        if idle := self._given(_FOR_SPLATS):
            raise InputError(f"{out}: --{idle[0]} is for splats, which --splats asks for in a .ply or a .glb")
        if self.texture and not self.is_glb_mesh:
            raise InputError(f"{out}: --texture is for a mesh in a .glb")
        modules = ["skimage", "trimesh"]
        if self.faces or self.texture:
            modules.append("fast_simplification")
        if self.texture:
            modules.append("xatlas")
        require("a mesh or a point cloud", *modules)
