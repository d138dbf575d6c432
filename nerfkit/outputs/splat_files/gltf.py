"""Writing Gaussians as binary glTF, with the extension KHR_gaussian_splatting."""

import json
import struct
from typing import Any

import numpy as np

from nerfkit.data.images import srgb_to_linear
from nerfkit.outputs.splat_files.splats import SH_DC, Splats

_EXTENSION = "KHR_gaussian_splatting"
_POINTS = 0
_VERTEX_DATA = 34962
_COMPONENT_TYPES = {"uint8": 5121, "float32": 5126}
_SHAPES = {1: "SCALAR", 3: "VEC3", 4: "VEC4"}


def encode_glb(splats: Splats) -> bytes:
    """Return a GLB file. Its positions are float32, so the middle of float64 means goes into its JSON."""
    origin = np.median(splats.means, axis=0) if splats.means.dtype == np.float64 else np.zeros(3, np.float32)
    attributes = _attributes(splats, origin)
    views: list[dict[str, Any]] = []
    accessors: list[dict[str, Any]] = []
    length = 0
    for index, array in enumerate(attributes.values()):
        views.append({"buffer": 0, "byteOffset": length, "byteLength": array.nbytes, "target": _VERTEX_DATA})
        kind = {"componentType": _COMPONENT_TYPES[array.dtype.name], "type": _SHAPES[array.shape[1]]}
        accessors.append({"bufferView": index, "count": len(splats), **kind})
        length += array.nbytes
    positions = attributes["POSITION"]
    accessors[0] |= {"min": positions.min(axis=0).tolist(), "max": positions.max(axis=0).tolist()}
    accessors[1] |= {"normalized": True}
    primitive = {
        "mode": _POINTS,
        "attributes": {name: index for index, name in enumerate(attributes)},
        "extensions": {_EXTENSION: {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}},
    }
    tree = {
        "asset": {"version": "2.0", "generator": "nerfkit"},
        "extensionsUsed": [_EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"name": "nerfkit", "mesh": 0, "translation": origin.tolist()}],
        "meshes": [{"primitives": [primitive]}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": length}],
    }
    text = json.dumps(tree, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 4)
    head = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + length, len(text), b"JSON")
    arrays = (array.tobytes() for array in attributes.values())
    return b"".join([head, text, struct.pack("<I4s", length, b"BIN"), *arrays])


def _attributes(splats: Splats, origin: np.ndarray) -> dict[str, np.ndarray]:
    """Return [N, width] arrays by name. A viewer without the extension draws the first two as coloured points."""
    colours = srgb_to_linear((0.5 + SH_DC * splats.sh_dc).clip(0, 1))
    own = {
        "ROTATION": np.roll(splats.unit_quaternions, -1, axis=1),
        "SCALE": np.exp(splats.log_scales),
        "OPACITY": splats.opacities[:, None],
        "SH_DEGREE_0_COEF_0": splats.sh_dc,
    }
    for degree in range(1, splats.degree + 1):
        for index in range(2 * degree + 1):
            own[f"SH_DEGREE_{degree}_COEF_{index}"] = splats.sh_rest[:, degree**2 - 1 + index]
    return {
        "POSITION": (splats.means - origin).astype(np.float32),
        "COLOR_0": np.rint(255 * np.column_stack([colours, splats.opacities])).astype(np.uint8),
        **{f"{_EXTENSION}:{name}": array for name, array in own.items()},
    }
