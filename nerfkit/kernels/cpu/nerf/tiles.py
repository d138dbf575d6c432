"""The register tiles of the network's matrix products, as LLVM vector IR.

A tile is ROWS neighbouring samples of one ray by PANEL units. Neighbours switch on much the same
ReLUs, so each product walks a list of the units that are non-zero anywhere in the tile and skips
the rest, which in a trained network is most of them. That is exact.

Operands are byte addresses, and strides count floats. The vectors are generic: LLVM lowers them to
AVX-512, AVX2 or NEON, and the accumulators fit the registers of each.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nerfkit.host.jit import kernel
from nerfkit.host.threads import on_every_thread, thread_count
from nerfkit.kernels.cpu.vectors import NATIVE, keep_rolled

ROWS = 6
PANEL = 32 if NATIVE == 16 else 16

_FLOAT, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, PANEL)
_ZERO = ir.Constant(_VECTOR, None)
_UNITS, _REPEATS = 256, 40_000


class _Emitter:
    """The few instructions that the tiles are made of."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, address: Any, *offsets: tuple[Any, int]) -> Any:
        """Return `address` plus each `index * scale` floats."""
        for index, scale in offsets:
            address = self.builder.add(address, self.builder.mul(index, _I64(4 * scale)))
        return address

    def rows(self, address: Any, stride: Any) -> list[Any]:
        return [self.at(address, (stride, row)) for row in range(ROWS)]

    def load(self, address: Any, kind: Any = _VECTOR) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=4)

    def store(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=4)

    @contextlib.contextmanager
    def each_unit(self, units: Any, count: Any) -> Iterator[Any]:
        """Emit a loop over a list of units."""
        builder = self.builder
        with cgutils.for_range(builder, count) as loop:
            yield builder.zext(self.load(self.at(units, (loop.index, 1)), _I32), _I64)
            latch = builder.block
        keep_rolled(latch)

    def multiply_add(self, row: Any, unit: Any, vector: Any, total: Any) -> Any:
        """Return `row[unit] * vector + total`."""
        builder = self.builder
        # Costs no instruction. It stops LLVM from loading all the rows at once, which takes too many registers.
        builder.fence("acq_rel", "singlethread")
        scalar = builder.load(builder.gep(builder.inttoptr(row, _FLOAT.as_pointer()), [unit]))
        lane = builder.insert_element(ir.Constant(_VECTOR, ir.Undefined), scalar, _I32(0))
        broadcast = builder.shuffle_vector(lane, lane, ir.Constant(ir.VectorType(_I32, PANEL), None))
        signature = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        fma = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fmuladd.v{PANEL}f32")
        return builder.call(fma, [broadcast, vector, total])

    def product(self, inputs: list[Any], units: Any, count: Any, panel: Any, start: Any) -> list[Any]:
        """Return, for each row, `start` plus the sum over the listed units of `row[unit] * panel[unit]`."""
        totals = [cgutils.alloca_once_value(self.builder, start) for _ in inputs]
        with self.each_unit(units, count) as unit:
            weights = self.load(self.at(panel, (unit, PANEL)))
            for row, total in zip(inputs, totals, strict=True):
                self.builder.store(self.multiply_add(row, unit, weights, self.builder.load(total)), total)
        return [self.builder.load(total) for total in totals]


def _lowered(emit: Callable[..., Any], arguments: int, result: Any = types.void) -> tuple[Any, Any]:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(_Emitter(builder), *values) or context.get_dummy_value()

    return result(*[types.int64] * arguments), generate


@intrinsic
def forward_tile(
    context: Any, x: Any, stride: Any, units: Any, count: Any, panel: Any, bias: Any, relu: Any, y: Any
) -> Any:
    """Compute `y = x @ panel + bias`, through a ReLU unless `relu` is 0."""

    def emit(e: _Emitter, x: Any, stride: Any, units: Any, count: Any, panel: Any, *rest: Any) -> None:
        bias, relu, y = rest
        totals = e.product(e.rows(x, stride), units, count, panel, e.load(bias))
        linear = e.builder.icmp_signed("==", relu, _I64(0))
        floor = e.builder.select(linear, ir.Constant(_VECTOR, [-float("inf")] * PANEL), _ZERO)
        for total, row in zip(totals, e.rows(y, stride), strict=True):
            # Compared this way round, a NaN gets through and is noticed.
            e.store(e.builder.select(e.builder.fcmp_ordered("<", total, floor), floor, total), row)

    return _lowered(emit, 8)


@intrinsic
def backward_tile(
    context: Any, dy: Any, d_stride: Any, units: Any, count: Any, panel: Any, x: Any, stride: Any, dx: Any
) -> Any:
    """Compute `dx = dy @ panel` where the ReLU's output `x` is positive, and 0 elsewhere."""

    def emit(e: _Emitter, dy: Any, d_stride: Any, units: Any, count: Any, panel: Any, *rest: Any) -> None:
        x, stride, dx = rest
        totals = e.product(e.rows(dy, d_stride), units, count, panel, _ZERO)
        for total, x_row, dx_row in zip(totals, e.rows(x, stride), e.rows(dx, d_stride), strict=True):
            e.store(e.builder.select(e.builder.fcmp_ordered(">", e.load(x_row), _ZERO), total, _ZERO), dx_row)

    return _lowered(emit, 8)


@intrinsic
def weight_tile(
    context: Any, x: Any, stride: Any, units: Any, count: Any, dy: Any, d_stride: Any, panel: Any, bias: Any
) -> Any:
    """Add `x.T @ dy` to `panel`, and `dy.sum(0)` to `bias`."""

    def emit(e: _Emitter, x: Any, stride: Any, units: Any, count: Any, *rest: Any) -> None:
        dy, d_stride, panel, bias = rest
        inputs, gradients = e.rows(x, stride), [e.load(row) for row in e.rows(dy, d_stride)]
        total = e.load(bias)
        for gradient in gradients:
            total = e.builder.fadd(total, gradient)
        e.store(total, bias)
        with e.each_unit(units, count) as unit:
            address = e.at(panel, (unit, PANEL))
            total = e.load(address)
            for row, gradient in zip(inputs, gradients, strict=True):
                total = e.multiply_add(row, unit, gradient, total)
            e.store(total, address)

    return _lowered(emit, 8)


@intrinsic
def list_units(context: Any, x: Any, stride: Any, width: Any, units: Any) -> Any:
    """Write the int32 indices of the tile's non-zero columns to `units`, and return their count."""

    def emit(e: _Emitter, x: Any, stride: Any, width: Any, units: Any) -> Any:
        builder, bits = e.builder, ir.VectorType(_I32, PANEL)
        count = cgutils.alloca_once_value(builder, _I64(0))
        with cgutils.for_range_slice(builder, _I64(0), width, _I64(PANEL)) as (first, _):
            merged = none = ir.Constant(bits, None)
            for row in e.rows(e.at(x, (first, 1)), stride):
                merged = builder.or_(merged, e.load(row, bits))
            is_used = builder.icmp_signed("!=", merged, none)
            mask = builder.zext(builder.bitcast(is_used, ir.IntType(PANEL)), _I64)
            found = builder.load(count)
            for lane in range(PANEL):  # without branches: always write, and move on only past a hit
                e.store(builder.trunc(builder.add(first, _I64(lane)), _I32), e.at(units, (found, 1)))
                found = builder.add(found, builder.and_(builder.lshr(mask, _I64(lane)), _I64(1)))
            builder.store(found, count)
        return builder.load(count)

    return _lowered(emit, 4, types.int64)


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Start moving a cache line towards this core."""

    def emit(e: _Emitter, address: Any) -> None:
        pointer = e.builder.inttoptr(address, ir.IntType(8).as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        hint = cgutils.get_or_insert_function(e.builder.module, signature, "llvm.prefetch.p0")
        e.builder.call(hint, [pointer, _I32(0), _I32(2), _I32(1)])  # to read, into the L2, as data

    return _lowered(emit, 1)


def tile_product() -> int:
    """Keep every thread multiplying for a moment, and return the count of operations."""

    def share(thread: int) -> None:
        rows, panel = torch.ones(ROWS, _UNITS + PANEL), torch.ones(_UNITS, PANEL)  # torch aligns them
        _repeat(rows.numpy(), np.arange(_UNITS, dtype=np.int32), panel.numpy())

    return len(on_every_thread(share, thread_count())) * _REPEATS * 2 * ROWS * _UNITS * PANEL


@kernel
def _repeat(rows: np.ndarray, units: np.ndarray, panel: np.ndarray) -> None:
    x, listed, weights = np.int64(rows.ctypes.data), np.int64(units.ctypes.data), np.int64(panel.ctypes.data)
    for _ in range(_REPEATS):
        forward_tile(x, rows.shape[1], listed, len(units), weights, weights, 1, x + 4 * len(units))
