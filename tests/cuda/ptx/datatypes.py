"""PTX's number types. A register holds plain bits, which each instruction interprets as its own type."""

import re

import numpy as np

Array = np.ndarray

UNSIGNED = {8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
SIGNED = {8: np.int8, 16: np.int16, 32: np.int32, 64: np.int64}
FLOAT = {32: np.float32, 64: np.float64}
HALVES = ("f16", "bf16")


def bits_of(kind: str) -> int:
    """Return the width of a PTX type, such as "s32" or "f16x2"."""
    return int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)


def is_float(kind: str) -> bool:
    return kind.startswith(("f", "bf"))


def decode(raw: Array, kind: str) -> Array:
    """Interpret bits as numbers of a PTX type. Halves become float32, and a packed type gains a last axis of 2."""
    if kind.endswith("x2"):
        return decode(raw.view(UNSIGNED[bits_of(kind) // 2]), kind[:-2]).reshape(-1, 2)
    if kind == "bf16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    if kind == "f16":
        return raw.view(np.float16).astype(np.float32)
    return raw.view({"s": SIGNED, "f": FLOAT}.get(kind[0], UNSIGNED)[bits_of(kind)])


def encode(values: Array, kind: str) -> Array:
    """Return the bits of floats in a PTX float type, rounded to the nearest."""
    if kind.endswith("x2"):
        return encode(values, kind[:-2]).view(UNSIGNED[bits_of(kind)]).ravel()
    if kind == "bf16":
        raw = np.ascontiguousarray(values, np.float32).view(np.uint32)
        rounded = ((raw + 0x7FFF + ((raw >> 16) & 1)) >> 16).astype(np.uint16)
        return np.where(np.isnan(values), np.uint16(0x7FFF), rounded)
    bits = bits_of(kind)
    return np.ascontiguousarray(values, FLOAT.get(bits, np.float16)).view(UNSIGNED[bits])
