"""Niantic's SPZ: Gaussians in bytes and fixed point, compressed. Versions 2 to 4 are read, and 3 is written.

After a header come all the positions, then the opacities, colours, scales, rotations and higher harmonics. Up to
version 3, all that is one gzip stream. In version 4 the header is plain, and each part is a Zstandard stream.
"""

import bisect
import gzip
import io
import math
import struct
import zlib
from typing import BinaryIO, NamedTuple

import numpy as np

from nerfkit.errors import InputError
from nerfkit.host.extras import require
from nerfkit.outputs.splat_files.rounding import with_rounded_geometry, with_rounded_harmonics
from nerfkit.outputs.splat_files.splats import Splats, harmonics_count, require_room

GZIP_HEADER = b"\x1f\x8b\x08\x08\0\0\0\0\0\xffnerfkit\0"  # its field for a file's name says who wrote it
_HEADER = struct.Struct("<4sIIBBBx")
_MAGIC = b"NGSP"
_ANTIALIASED, _HAS_EXTENSIONS = 1, 2
_MAX_EXTENSIONS = 1 << 20  # bytes
_MAX_FIXED = 2**23 - 1
_COLOUR_SCALE = 0.15
_LOG_SCALES = -10.0, 255 / 16 - 10  # that a byte holds
_OTHERS = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])  # than a quaternion's largest component
_SHIFTS = np.array([20, 10, 0], np.uint32)  # of those three

_USUAL_BITS = 12  # of a position's fraction
_POSITION_STEPS = 12  # in the size of a small Gaussian
_SH_STEPS = [1.04**power for power in range(82)]  # to choose from, in 128ths
_BYTES_EACH, _SPARE_BYTES = 24.8, 150  # a tenth of a PLY's row at degree 3, and of its header
_SAMPLE_RUNS, _SAMPLE_RUN = 32, 2000  # of neighbouring Gaussians, from which the size is forecast


class SpzHeader(NamedTuple):
    magic: bytes
    version: int
    size: int  # the count of Gaussians
    degree: int
    fractional_bits: int
    flags: int

    @property
    def part_bytes(self) -> list[int]:
        widths = 9, 1, 3, 3, 3 if self.version == 2 else 4, 3 * harmonics_count(self.degree)
        return [self.size * width for width in widths]


def encode_spz(splats: Splats, sh_step: int | None = None) -> bytes:
    """Return an SPZ file. By default it is the most exact that takes a tenth of the PLY, at degree 3.

    Given `sh_step`, the higher harmonics are rounded to that many 128ths, and the rest keeps all of SPZ's bits.
    """
    bits = _fractional_bits(splats)
    flags = _ANTIALIASED if splats.is_antialiased else 0
    header = _HEADER.pack(_MAGIC, 3, len(splats), splats.degree, bits, flags)
    if sh_step:
        return _gzipped([header, *_parts(splats, bits, sh_step)])
    splats = with_rounded_geometry(splats)
    for step in _SH_STEPS[_first_affordable(splats, bits) :]:
        content = _gzipped([header, *_parts(splats, bits, step)])
        if len(content) <= _BYTES_EACH * len(splats) + _SPARE_BYTES:
            break
    return content


def _fractional_bits(splats: Splats) -> int:
    """Choose the positions' fixed point: fine beside the Gaussians' sizes, if that leaves range for the farthest."""
    small, usual, large = np.exp(np.quantile(splats.log_scales.max(axis=1).astype(float), (0.1, 0.5, 0.999)))
    reach = float(np.abs(splats.means).max())
    most = math.floor(math.log2(_MAX_FIXED / max(1.0, reach)))
    least_size, greatest_size = np.exp(_LOG_SCALES)
    if most < 0 or usual < max(2.0**-most, least_size) or large > greatest_size:
        sizes = f"sizes of {usual:.2g} and up to {large:.2g}, at up to {reach:.2g} from the origin"
        raise InputError(f"SPZ cannot hold these Gaussians, which have {sizes}. Write a .ply")
    enough = math.ceil(math.log2(_POSITION_STEPS / max(small, least_size)))
    return min(max(enough, _USUAL_BITS), most)


def _first_affordable(splats: Splats, bits: int) -> int:
    """Forecast from a sample which of `_SH_STEPS` is the finest that fits, and return its index."""
    runs = np.array_split(np.arange(len(splats)), _SAMPLE_RUNS)
    sample = splats.take(np.concatenate([run[:_SAMPLE_RUN] for run in runs]))

    def fits(step: float) -> bool:
        return len(_gzipped(_parts(sample, bits, step))) <= _BYTES_EACH * len(sample) + _SPARE_BYTES

    return bisect.bisect_left(_SH_STEPS[:-1], True, key=fits)


def _parts(splats: Splats, bits: int, sh_step: float) -> list[bytes]:
    splats = with_rounded_harmonics(splats, sh_step / 128)
    fixed = np.rint(splats.means * 2.0**bits).clip(-_MAX_FIXED, _MAX_FIXED).astype("<i4", order="C")
    return [
        fixed.view(np.uint8).reshape(-1, 4)[:, :3].tobytes(),
        _bytes(255 * splats.opacities),
        _bytes(255 * (0.5 + _COLOUR_SCALE * splats.sh_dc)),
        _bytes(16 * (splats.log_scales - _LOG_SCALES[0])),
        _smallest_three(splats.unit_quaternions).tobytes(),
        _bytes(128 + 128 * splats.sh_rest),
    ]


def _bytes(values: np.ndarray) -> bytes:
    return np.rint(values).clip(0, 255).astype(np.uint8).tobytes()


def _smallest_three(quaternions: np.ndarray) -> np.ndarray:
    """Pack unit quaternions into 32 bits: which of x, y, z and w is largest, and a sign and 9 bits for each other."""
    xyzw = np.roll(quaternions, -1, axis=1)
    largest = np.abs(xyzw).argmax(axis=1)
    xyzw *= np.sign(np.take_along_axis(xyzw, largest[:, None], axis=1))
    others = np.rint(511 * math.sqrt(2) * np.take_along_axis(xyzw, _OTHERS[largest], axis=1))
    fields = (np.abs(others) + 512 * (others < 0)).astype(np.uint32)
    return ((largest << 30) + (fields << _SHIFTS).sum(axis=1, dtype=np.int64)).astype("<u4")


def _gzipped(parts: list[bytes]) -> bytes:
    """Return one gzip stream. A part that is like noise comes out smaller with no search for repeats."""
    blocks = []
    checksum = 0
    for part in parts:
        strategies = zlib.Z_DEFAULT_STRATEGY, zlib.Z_HUFFMAN_ONLY
        blocks.append(min((_deflated(part, strategy) for strategy in strategies), key=len))
        checksum = zlib.crc32(part, checksum)
    last_block = zlib.compress(b"", wbits=-15)
    trailer = struct.pack("<II", checksum, sum(map(len, parts)) % 2**32)
    return b"".join([GZIP_HEADER, *blocks, last_block, trailer])


def _deflated(part: bytes, strategy: int) -> bytes:
    compressor = zlib.compressobj(6, wbits=-15, memLevel=9, strategy=strategy)
    return compressor.compress(part) + compressor.flush(zlib.Z_SYNC_FLUSH)


def decode_spz(data: bytes) -> Splats:
    return read_spz(io.BytesIO(data))


def read_spz(file: BinaryIO) -> Splats:
    """Return the Gaussians of an SPZ file. No more is unpacked than its header promises, and that is checked first."""
    file_bytes = file.seek(0, io.SEEK_END)
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    if start != _MAGIC and start[:2] != GZIP_HEADER[:2]:
        raise InputError("not an SPZ file")
    try:
        header, parts = (_read_streams if start == _MAGIC else _read_gzip)(file, file_bytes)
    except (EOFError, struct.error):
        raise InputError("it is cut short") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"it is damaged ({error})") from None
    if list(map(len, parts)) != header.part_bytes:
        raise InputError(
            f"it is damaged: it does not hold the {header.size:,} Gaussians that its header promises"
        )
    return _unpacked(header, parts)


def _read_header(file: BinaryIO | gzip.GzipFile, file_bytes: int) -> SpzHeader:
    header = SpzHeader._make(_HEADER.unpack(file.read(_HEADER.size)))
    if header.magic != _MAGIC:
        raise InputError("a gzip file, but not an SPZ file")
    if not 2 <= header.version <= 4:
        raise InputError(f"it is SPZ version {header.version}, and nerfkit reads versions 2 to 4")
    if header.degree > 4 or header.fractional_bits > 24:
        raise InputError("its header is damaged")
    # Real Gaussians take over ten bytes each. A file that takes under one is made to fill the memory.
    if header.size > max(file_bytes, 10_000):
        raise InputError(
            f"it is damaged or cut short: {file_bytes:,} bytes cannot hold its {header.size:,} Gaussians"
        )
    require_room(header.size)
    return header


def _read_gzip(file: BinaryIO, file_bytes: int) -> tuple[SpzHeader, list[bytes]]:
    with gzip.GzipFile(fileobj=file) as stream:
        header = _read_header(stream, file_bytes)
        parts = [stream.read(size) for size in header.part_bytes]
        allowed = _MAX_EXTENSIONS if header.flags & _HAS_EXTENSIONS else 0
        if len(stream.read(allowed + 1)) > allowed:  # reading to the end also tests the checksum
            raise InputError(f"it is damaged: it holds more than the {header.size:,} Gaussians of its header")
    return header, parts


def _read_streams(file: BinaryIO, file_bytes: int) -> tuple[SpzHeader, list[bytes]]:
    header = _read_header(file, file_bytes)
    require("reading SPZ version 4", "zstandard")
    import zstandard

    file.seek(*struct.unpack("<I", file.read(4)))
    lengths = [struct.unpack("<Q8x", file.read(16))[0] if size else 0 for size in header.part_bytes]
    if file.tell() + sum(lengths) > file_bytes:
        raise EOFError
    try:
        readers = (zstandard.ZstdDecompressor().stream_reader(file.read(length)) for length in lengths)
        return header, [
            reader.read(size + 1) for reader, size in zip(readers, header.part_bytes, strict=True)
        ]
    except zstandard.ZstdError as error:
        raise InputError(f"it is damaged ({error})") from None


def _unpacked(header: SpzHeader, parts: list[bytes]) -> Splats:
    count = header.size
    arrays = (np.frombuffer(part, np.uint8).reshape(count, -1) for part in parts)
    positions, alphas, colours, scales, rotations, rest = arrays
    fixed = np.pad(positions.reshape(-1, 3), ((0, 0), (1, 0))).view("<i4") >> 8
    opacities = (alphas[:, 0].astype(np.float32) / 255).clip(1e-6, 1 - 1e-6)
    return Splats(
        means=fixed.reshape(count, 3).astype(np.float32) / 2.0**header.fractional_bits,
        log_scales=scales.astype(np.float32) / 16 + _LOG_SCALES[0],
        quaternions=(_from_first_three if header.version == 2 else _from_smallest_three)(rotations),
        opacity_logits=np.log(opacities / (1 - opacities)),
        sh_dc=(colours.astype(np.float32) / 255 - 0.5) / _COLOUR_SCALE,
        sh_rest=(rest.astype(np.float32) / 128 - 1).reshape(count, -1, 3),
        is_antialiased=bool(header.flags & _ANTIALIASED),
    )


def _from_first_three(rotations: np.ndarray) -> np.ndarray:
    xyz = rotations.astype(np.float32) / 127.5 - 1
    return np.column_stack([_missing_component(xyz), xyz])


def _from_smallest_three(rotations: np.ndarray) -> np.ndarray:
    packed = rotations.view("<u4")
    fields = packed >> _SHIFTS
    others = np.where(fields & 512, -1, 1) * (fields & 511) / (511 * math.sqrt(2))
    xyzw = np.repeat(_missing_component(others), 4, axis=1).astype(np.float32)
    np.put_along_axis(xyzw, _OTHERS[packed[:, 0] >> 30], others, axis=1)
    return np.roll(xyzw, 1, axis=1)


def _missing_component(others: np.ndarray) -> np.ndarray:
    return np.sqrt((1 - np.square(others).sum(axis=1, keepdims=True)).clip(min=0))
