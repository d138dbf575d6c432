"""One HTML file in which anyone can move through a splat scene. It needs no network.

Python chooses the Gaussians, the views and the limits of movement. `scripts/`, `worker/` and `shaders/` draw them.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import NamedTuple

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.files import write_file
from nerfkit.outputs.pages import data_url, permission, source, template
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.scene_page.compression import compressed_scene
from nerfkit.outputs.scene_page.staging import stage_scene
from nerfkit.outputs.splat_files.from_run import upright_transform
from nerfkit.runs.checkpoint import Checkpoint

MAX_BYTES = 15_000_000
_SCENE_SHARE = 2 / 3  # of MAX_BYTES, which the scene may have however much is below it

# The files of each list share one scope, and each uses only those before it while it loads.
_SCRIPTS = (
    *("vectors", "view", "orbit", "walk", "tour", "navigation", "pointers", "keys"),
    *("sorter", "webgl", "renderer", "resolution", "player", "main"),
)
_WORKER = "spz", "sorting", "messages"
_SHADERS = "cover.vert", "project.frag", "splat.vert", "splat.frag", "present.frag"


class Below(NamedTuple):
    """More of the page, beneath the scene. It may have images and media as `data:` URLs, and no script.

    A link such as `<a data-scene-spz download="scene.spz">` is given the embedded Gaussians as its `href`.
    """

    html: str = ""
    style: str = ""


def write_scene_page(
    path: Path,
    checkpoint: Checkpoint,
    renderer: Renderer,
    crop: Box | None,
    title: str,
    max_splats: int | None = None,
    below: Below | None = None,
    tour: Sequence[Camera] | None = None,
) -> None:
    """Write the page of a splat run. It stays under MAX_BYTES, unless `max_splats` says how many Gaussians to keep.

    `crop` and `tour` are in the run's coordinates. The tour is by default the path that `nerfkit render` takes.
    """
    renderer = replace(renderer, crop=crop)
    from_run = upright_transform(checkpoint, crop)
    stage = stage_scene(checkpoint, renderer, from_run, tour)
    below = below or Below()
    classes = ["orbit" if "orbit" in stage.data else "walk"]
    if below.html:
        classes += ["has-more", "shares-scrolling"]
    variables = stage.data["framing"] | {"backdrop": stage.backdrop}
    code = _script()
    fields = {
        "title": escape(title),
        "permission": permission(code),
        "style": source(__name__, "page.css") + below.style,
        "classes": " ".join(classes),
        "variables": "; ".join(f"--{name}: {value}" for name, value in variables.items()),
        "still": data_url("image/jpeg", stage.still),
        "data": json.dumps(stage.data, separators=(",", ":"), allow_nan=False),
        "script": code,
        "below": below.html,
    }
    page = template(__name__, "page.html")
    rest = len(page.substitute(fields, spz="").encode(errors="backslashreplace"))
    room = max(MAX_BYTES - rest - 1, int(_SCENE_SHARE * MAX_BYTES))
    spz = compressed_scene(checkpoint, renderer, from_run, max_splats, room // 4 * 3)
    write_file(path, page.substitute(fields, spz=base64.b64encode(spz).decode()))


def _script() -> str:
    """Join the scripts into one, which holds the worker's code and the shaders as `SOURCES`."""
    strict = '"use strict";\n'
    sources = {name: source(__name__, f"shaders/{name}") for name in _SHADERS}
    sources["worker"] = strict + "\n".join(source(__name__, f"worker/{name}.js") for name in _WORKER)
    scripts = "\n".join(source(__name__, f"scripts/{name}.js") for name in _SCRIPTS)
    return f"{strict}const SOURCES = {json.dumps(sources)};\n{scripts}"
