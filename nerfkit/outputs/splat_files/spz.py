"""Niantic's SPZ: Gaussians in bytes and fixed point, compressed. Version 3 is written.

A gzip stream holds a header, and then all the positions, opacities, colours, scales, rotations and higher harmonics.
"""

import gzip
import io
import math
import struct

import numpy as np

from nerfkit.errors import InputError
from nerfkit.outputs.splat_files.splats import Splats, harmonics_count

_HEADER = struct.Struct("<4sIIBBBx")  # magic, version, count, degree, fractional bits, flags
_MAGIC = b"NGSP"
_ANTIALIASED = 1
_COLOUR_SCALE = 0.15
_USUAL_FRACTIONAL_BITS = 12
_OTHERS = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])  # than a quaternion's largest component
_SHIFTS = np.array([20, 10, 0], np.uint32)  # of those three


def encode_spz(splats: Splats, sh_bits: tuple[int, int] = (5, 4)) -> bytes:
    """Return an SPZ file. `sh_bits` are kept of the harmonics of degree 1, and of those above.

    Fewer bits compress better. For a lower degree, pass `splats.up_to_degree(degree)`.
    """
    bits = min(
        _USUAL_FRACTIONAL_BITS, math.floor(math.log2((2**23 - 1) / max(1, np.abs(splats.means).max())))
    )
    fixed = np.rint(splats.means * 2.0**bits).astype("<i4", order="C")
    steps = np.where(np.arange(splats.sh_rest.shape[1]) < 3, 256 >> sh_bits[0], 256 >> sh_bits[1])[:, None]
    steps = steps.astype(np.float32)
    parts = (
        fixed.view(np.uint8).reshape(-1, 4)[:, :3],
        _bytes(255 * splats.opacities),
        _bytes(255 * (0.5 + _COLOUR_SCALE * splats.sh_dc)),
        _bytes(16 * (splats.log_scales + 10)),
        _smallest_three(splats.unit_quaternions),
        _bytes(128 + steps * np.rint(128 / steps * splats.sh_rest)),
    )
    header = _HEADER.pack(_MAGIC, 3, len(splats), splats.degree, bits, _ANTIALIASED * splats.is_antialiased)
    with gzip.GzipFile("nerfkit", "wb", 6, stream := io.BytesIO(), mtime=0) as file:
        file.write(header)
        for part in parts:
            file.write(part.tobytes())
    return stream.getvalue()


def decode_spz(data: bytes) -> Splats:
    """Return the Gaussians of an SPZ file."""
    data = gzip.decompress(data)
    magic, version, count, degree, bits, flags = _HEADER.unpack_from(data)
    if (magic, version) != (_MAGIC, 3):
        raise InputError("not an SPZ file of version 3")
    widths = 9, 1, 3, 3, 4, 3 * harmonics_count(degree)
    parts = np.split(np.frombuffer(data, np.uint8, offset=_HEADER.size), count * np.cumsum(widths)[:-1])
    positions, alphas, colours, scales, rotations, rest = (part.reshape(count, -1) for part in parts)
    fixed = np.pad(positions.reshape(-1, 3), ((0, 0), (1, 0))).view("<i4") >> 8
    opacities = (alphas[:, 0] / np.float32(255)).clip(1e-6, 1 - 1e-6)
    return Splats(
        means=fixed.reshape(count, 3).astype(np.float32) / 2.0**bits,
        log_scales=scales / np.float32(16) - 10,
        quaternions=_from_smallest_three(rotations),
        opacity_logits=np.log(opacities / (1 - opacities)),
        sh_dc=(colours / np.float32(255) - 0.5) / _COLOUR_SCALE,
        sh_rest=(rest / np.float32(128) - 1).reshape(count, -1, 3),
        is_antialiased=bool(flags & _ANTIALIASED),
    )


def _bytes(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(0, 255).astype(np.uint8)


def _smallest_three(quaternions: np.ndarray) -> np.ndarray:
    """Pack unit quaternions into 32 bits: which of x, y, z and w is largest, and a sign and 9 bits for each other."""
    xyzw = np.roll(quaternions, -1, axis=1)
    largest = np.abs(xyzw).argmax(axis=1)
    xyzw *= np.sign(np.take_along_axis(xyzw, largest[:, None], axis=1))
    others = np.rint(511 * math.sqrt(2) * np.take_along_axis(xyzw, _OTHERS[largest], axis=1))
    fields = (np.abs(others) + 512 * (others < 0)).astype(np.uint32)
    return ((largest << 30) + (fields << _SHIFTS).sum(axis=1, dtype=np.int64)).astype("<u4")


def _from_smallest_three(rotations: np.ndarray) -> np.ndarray:
    packed = rotations.view("<u4")
    fields = packed >> _SHIFTS
    others = np.where(fields & 512, -1, 1) * (fields & 511) / (511 * math.sqrt(2))
    largest = np.sqrt((1 - np.square(others).sum(axis=1, keepdims=True)).clip(min=0))
    xyzw = np.repeat(largest, 4, axis=1).astype(np.float32)
    np.put_along_axis(xyzw, _OTHERS[packed[:, 0] >> 30], others, axis=1)
    return np.roll(xyzw, 1, axis=1)
