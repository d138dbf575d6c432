"""Named tuples that Numba kernels take by pointer, as C takes a struct.

Numba passes a tuple as all its numbers, and an array as seven or more. With dozens of arrays, that was most of a
kernel's time to compile, and of the time to call it.
"""

import functools
import hashlib
import struct
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, lower_getattr_generic, models, register_model, unbox
from torch import Tensor

T = TypeVar("T")

_WORD = ir.IntType(64)


def by_pointer(fields: T) -> T:
    """Return a stand-in for a named tuple, with the same attributes, which kernels take as one pointer.

    The fields may be numbers, None, contiguous arrays, tuples, and more named tuples. A tensor becomes a NumPy view.
    """
    return cast(T, fields if isinstance(fields, _Struct) else _Struct(fields))


class StructType(types.Type):
    """The Numba type of what `by_pointer` returns."""

    def __init__(self, fields: tuple[tuple[str, Any, int], ...]) -> None:
        """Each field has a name, a type, and the index of its first word."""
        self.fields = {name: (kind, word) for name, kind, word in fields}
        super().__init__(f"struct_{hashlib.sha256(repr(fields).encode()).hexdigest()[:16]}")


_struct_type = functools.cache(StructType)


class _Struct:
    def __init__(self, fields: Any) -> None:
        words: list[int] = []
        layout = []
        for name, given in zip(fields._fields, fields, strict=True):
            first = len(words)
            value, kind = _append(words, given)
            setattr(self, name, value)  # which keeps it alive
            layout.append((name, kind, first))
        self._words = np.array(words, np.int64)
        self._address = self._words.ctypes.data
        self._numba_type_ = _struct_type(tuple(layout))


def _append(words: list[int], value: Any) -> tuple[Any, Any]:
    """Add a field's words. Returns the value that they point into, and its Numba type."""
    if isinstance(value, Tensor):
        value = value.detach().numpy()
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise ValueError("a kernel's arrays must be contiguous")
        words += [value.ctypes.data, *value.shape]
        return value, _array_type(value.dtype, value.ndim)
    if isinstance(value, _Struct) or hasattr(value, "_fields"):
        value = by_pointer(value)
        words.append(value._address)
        return value, value._numba_type_
    if isinstance(value, tuple):
        parts, kinds = zip(*(_append(words, part) for part in value), strict=True)
        return parts, types.Tuple(kinds)
    if isinstance(value, float):
        words += struct.unpack("q", struct.pack("d", value))
        return value, types.float64
    words.append(0 if value is None else value.__index__())
    return value, types.none if value is None else types.int64


@functools.cache
def _array_type(dtype: np.dtype, dimensions: int) -> Any:
    return types.Array(from_dtype(dtype), dimensions, "C")


def words_in(kind: Any) -> int:
    """Return how many words of a struct a field of this type takes."""
    if isinstance(kind, types.BaseTuple):
        return sum(map(words_in, kind))
    return 1 + kind.ndim if isinstance(kind, types.Array) else 1


def load_word(builder: Any, pointer: Any, index: int, kind: Any = _WORD) -> Any:
    """Emit a load of one of a struct's words. They never change, so LLVM may move it out of a loop."""
    value = builder.load(builder.bitcast(builder.gep(pointer, [_WORD(index)]), kind.as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def _load_field(context: Any, builder: Any, pointer: Any, kind: Any, index: int) -> Any:
    if isinstance(kind, types.BaseTuple):
        starts = np.cumsum([index, *map(words_in, kind)]).tolist()
        parts = [_load_field(context, builder, pointer, *each) for each in zip(kind, starts, strict=False)]
        return context.make_tuple(builder, kind, parts)
    if not isinstance(kind, types.Array):
        return load_word(builder, pointer, index, context.get_value_type(kind))
    element = context.get_data_type(kind.dtype)
    size = _WORD(context.get_abi_sizeof(element))
    shape = [load_word(builder, pointer, index + 1 + axis) for axis in range(kind.ndim)]
    strides = [size]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    data = load_word(builder, pointer, index, element.as_pointer())
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
    return array._getvalue()


@register_model(StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: StructType) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, kind: StructType, name: str) -> Any:
        return kind.fields[name][0] if name in kind.fields else None


@lower_getattr_generic(StructType)
def _get_field(context: Any, builder: Any, kind: StructType, pointer: Any, name: str) -> Any:
    return _load_field(context, builder, pointer, *kind.fields[name])


@unbox(StructType)
def _unbox(kind: StructType, value: Any, c: Any) -> NativeValue:
    address = c.pyapi.object_getattr_string(value, "_address")
    pointer = c.pyapi.long_as_voidptr(address)
    c.pyapi.decref(address)
    return NativeValue(c.builder.bitcast(pointer, _WORD.as_pointer()))
