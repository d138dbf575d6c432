"""The PLY files of Inria's 3D Gaussian splatting, which most programs read and write."""

import os
import re
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from nerfkit.errors import InputError
from nerfkit.outputs.splat_files.splats import Splats, harmonics_count, require_room

_MAX_HEADER = 1 << 16  # bytes
_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES |= {"float": "f4", "double": "f8"}
_TYPES |= {np.dtype(code).name: code for code in _TYPES.values()}
_BYTE_ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">", "ascii": "="}
_ANTIALIASED = "SplatRenderMode: mip"
_DC = [f"f_dc_{index}" for index in range(3)]
_SCALES = [f"scale_{index}" for index in range(3)]
_ROTATION = [f"rot_{index}" for index in range(4)]
_FLATNESS = 7.0  # by which the logarithm of a 2D Gaussian's thickness is below that of its width


class PlyHeader(NamedTuple):
    format: str
    comments: list[str]
    size: int  # the count of Gaussians
    row: np.dtype  # of a Gaussian


def encode_ply(splats: Splats) -> bytes:
    """Return a PLY file with Inria's properties in Inria's order. Float64 means are written as doubles."""
    count = len(splats)
    rest = splats.sh_rest.transpose(0, 2, 1).reshape(count, -1)  # all of red, then green, then blue
    names = ["nx", "ny", "nz", *_DC, *_rest_names(rest.shape[1]), "opacity", *_SCALES, *_ROTATION]
    position = "double" if splats.means.dtype == np.float64 else "float"
    rows = np.empty(count, [("means", f"<{_TYPES[position]}", 3), ("others", "<f4", len(names))])
    rows["means"] = splats.means
    normals = np.zeros_like(splats.sh_dc)  # unused, but readers that go by position expect them
    parts = normals, splats.sh_dc, rest, splats.opacity_logits[:, None], splats.log_scales
    np.concatenate([*parts, splats.unit_quaternions], axis=1, out=rows["others"])
    lines = ["ply", "format binary_little_endian 1.0", "comment nerfkit"]
    if splats.is_antialiased:
        lines.append(f"comment {_ANTIALIASED}")
    lines.append(f"element vertex {count}")
    lines += [f"property {position} {axis}" for axis in "xyz"]
    lines += [f"property float {name}" for name in names]
    return "\n".join([*lines, "end_header\n"]).encode() + rows.data


def read_ply(file: BinaryIO) -> tuple[Splats, list[str]]:
    """Return the Gaussians of a PLY file, and its comments. Properties are found by name, and others are ignored."""
    header = _read_header(file)
    rows = _read_rows(file, header)
    names = set(header.row.names or ())

    def columns(*wanted: str, dtype: type = np.float32) -> np.ndarray:
        if missing := [name for name in wanted if name not in names]:
            raise InputError(f"its Gaussians lack the property {missing[0]}")
        if not wanted:
            return np.empty((len(rows), 0), dtype)
        return structured_to_unstructured(rows[list(wanted)], dtype, copy=True)

    rest_count = sum(name.startswith("f_rest_") for name in names)
    if rest_count not in [3 * harmonics_count(degree) for degree in range(5)]:
        raise InputError(f"its {rest_count} f_rest properties are not the harmonics of any degree")
    if "scale_2" in names:
        log_scales = columns(*_SCALES)
    else:  # as from 2D Gaussian splatting
        widths = columns(*_SCALES[:2])
        log_scales = np.column_stack([widths, widths.min(axis=1) - _FLATNESS])
    splats = Splats(
        means=columns(*"xyz", dtype=np.float64 if header.row["x"].itemsize == 8 else np.float32),
        log_scales=log_scales,
        quaternions=columns(*_ROTATION),
        opacity_logits=columns("opacity")[:, 0],
        sh_dc=columns(*_DC),
        sh_rest=columns(*_rest_names(rest_count)).reshape(len(rows), 3, -1).transpose(0, 2, 1),
        is_antialiased=_ANTIALIASED.lower() in map(str.lower, header.comments),
    )
    return splats, header.comments


def _rest_names(count: int) -> list[str]:
    return [f"f_rest_{index}" for index in range(count)]


def _read_header(file: BinaryIO) -> PlyHeader:
    """Read the header, and leave the file at the first Gaussian."""
    start = file.read(_MAX_HEADER)
    if not start.startswith(b"ply"):
        raise InputError("not a PLY file")
    if not (end := re.search(rb"\nend_header[ \t]*\r?\n", start)):
        raise InputError("its header has no end, so it is damaged")
    file.seek(end.end())
    form = ""
    comments: list[str] = []
    elements: dict[str, tuple[int, list[list[str]]]] = {}
    for line in start[: end.start()].decode("latin-1").split("\n")[1:]:
        match line.split():
            case ["format", name, _] if name in _BYTE_ORDERS:
                form = name
            case ["comment" | "obj_info", *words]:
                comments.append(" ".join(words))
            case ["element", name, count] if re.fullmatch(r"[0-9]{1,20}", count):
                properties: list[list[str]] = []
                elements[name] = int(count), properties
            case ["property", kind, *words] if elements and words and (kind in _TYPES or kind == "list"):
                properties.append([kind, words[-1]])
            case []:
                pass
            case _:
                raise InputError(f"its header is damaged at {line.strip()[:60]!a}")
    count_of_rows, properties = elements.get("vertex", (0, []))
    names = [name for _, name in properties]
    if "packed_position" in names:
        advice = "Save it from SuperSplat as a plain PLY, or convert it with splat-transform"
        raise InputError(f"this is PlayCanvas's compressed PLY, which nerfkit does not read. {advice}")
    if not {"x", "scale_0", "rot_0"} <= set(names):
        held = "a mesh" if elements.get("face", (0,))[0] else "a point cloud"
        raise InputError(f"this holds {held} and not Gaussian splats: its vertices have no scale_0 and rot_0")
    if not form or len(set(names)) < len(names):
        raise InputError("its header is damaged: it has no format, or names a property twice")
    if next(iter(elements)) != "vertex" or any(kind == "list" for kind, _ in properties):
        raise InputError("its Gaussians must be the first element, and have no lists")
    row = np.dtype([(name, _BYTE_ORDERS[form] + _TYPES[kind]) for kind, name in properties])
    return PlyHeader(form, comments, count_of_rows, row)


def _read_rows(file: BinaryIO, header: PlyHeader) -> np.ndarray:
    is_text = header.format == "ascii"
    least_bytes = 2 * len(header.row.names or ()) - 1 if is_text else header.row.itemsize  # of a row
    count = min(header.size, (os.fstat(file.fileno()).st_size - file.tell()) // least_bytes)
    if count == header.size:
        require_room(count)
        try:
            rows = (
                np.loadtxt(file, header.row, max_rows=count, ndmin=1)
                if is_text
                else np.fromfile(file, header.row, count)
            )
        except ValueError as error:
            raise InputError(f"it is damaged ({error})") from None
        if (count := len(rows)) == header.size:
            return rows
    raise InputError(
        f"it is cut short or damaged: its header promises {header.size:,} Gaussians, and at most {count:,} follow"
    )
