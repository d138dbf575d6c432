"""Random Gaussians, and files of them as other programs write those."""

import gzip
import struct

import numpy as np

from nerfkit.outputs.splat_files.splats import Splats, harmonics_count


def random_splats(count=200, degree=3, seed=0):
    random = np.random.default_rng(seed)

    def normal(mean, deviation, *shape):
        return random.normal(mean, deviation, (count, *shape)).astype(np.float32)

    rest = normal(0, 0.15, harmonics_count(degree), 3)
    return Splats(
        normal(0, 0.5, 3), normal(-2.3, 0.5, 3), normal(0, 1, 4), normal(0, 1.5), normal(0, 0.8, 3), rest
    )


def ply_columns(splats):
    columns = dict(zip("xyz", splats.means.T, strict=True)) | {"opacity": splats.opacity_logits}
    for name, array in ("f_dc", splats.sh_dc), ("scale", splats.log_scales), ("rot", splats.quaternions):
        columns |= {f"{name}_{index}": column for index, column in enumerate(array.T)}
    count = splats.sh_rest.shape[1]
    for channel in range(3):
        columns |= {f"f_rest_{channel * count + k}": splats.sh_rest[:, k, channel] for k in range(count)}
    return columns


def ply_file(columns, form="binary_little_endian", kind="float", comments=(), newline="\n", count=None):
    """Its properties are in alphabetical order, as Brush writes them."""
    table = np.column_stack([columns[name] for name in sorted(columns)])
    lines = ["ply", f"format {form} 1.0", *(f"comment {comment}" for comment in comments)]
    lines += [f"element vertex {len(table) if count is None else count}"]
    lines += [*(f"property {kind} {name}" for name in sorted(columns)), "end_header"]
    if form == "ascii":
        lines += [" ".join(map(repr, row)) for row in table.tolist()]
        return (newline.join(lines) + newline).encode()
    number = (">" if "big" in form else "<") + ("f8" if kind == "double" else "f4")
    return (newline.join(lines) + newline).encode() + table.astype(number).tobytes()


def spz_file(body, version=3, count=1, degree=0, bits=12, flags=0):
    return gzip.compress(struct.pack("<4sIIBBBx", b"NGSP", version, count, degree, bits, flags) + body, 1)
