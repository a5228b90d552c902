"""Products of a few rows with one matrix, again and again, inside a compiled loop.

BLAS rearranges the matrix on every call, which for a few rows costs more than the product. Here that is done once.
"""

import functools
from typing import Any

import numpy as np

from psfluid.kernels.jit import cgutils, compiled, intrinsic, ir, numba

# A tile of the result is held in twelve vector registers.
TILE_ROWS = 6


@functools.cache
def _tile_bytes() -> int:
    from llvmlite import binding

    return 128 if binding.get_host_cpu_features().get("avx512f") else 64


def tile_width(dtype: np.dtype) -> int:
    """How many columns a tile has."""
    return _tile_bytes() // dtype.itemsize


def as_panels(matrix: np.ndarray) -> np.ndarray:
    """`[panels, rows, columns]`: the matrix cut into strips as wide as a tile, with zeros to fill out the last."""
    return _as_panels(matrix, tile_width(matrix.dtype))


@compiled
def _as_panels(matrix: np.ndarray, lanes: int) -> np.ndarray:
    height, width = matrix.shape
    count = -(-width // lanes)
    memory = np.zeros((count * height + 1) * lanes, matrix.dtype)
    start = -np.int64(memory.ctypes.data // matrix.itemsize) % lanes  # so that no load straddles two cache lines
    panels = memory[start : start + count * height * lanes].reshape(count, height, lanes)
    for panel, row in np.ndindex(count, height):
        for j in range(min(lanes, width - panel * lanes)):
            panels[panel, row, j] = matrix[row, np.uint64(panel * lanes + j)]
    return panels


@compiled
def room_for_product(rows: int, panels: np.ndarray) -> np.ndarray:
    """Zeros that `multiply` can write to: as wide as the filled-out matrix."""
    return np.zeros((rows, panels.shape[0] * panels.shape[2]), panels.dtype)


@compiled
def multiply(x: np.ndarray, rows: int, panels: np.ndarray, out: np.ndarray) -> None:
    """`out[:rows] = x[:rows] @ matrix`. A row's result does not depend on the other rows, even in rounding."""
    count, depth, lanes = panels.shape
    tiles = -(-rows // TILE_ROWS)
    least, taller = divmod(rows, max(tiles, 1))  # evenly, since a tile of one or two rows waits on its own sums
    for panel in range(count):
        for i in range(tiles):
            row, height = i * least + min(i, taller), least + (i < taller)
            tile(out, x, panels, None, row, height, panel * lanes, panel * depth * lanes, 0, depth)


def _generate_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    def array(i: int) -> Any:
        return context.make_array(signature.args[i])(context, builder, arguments[i])

    out, x, source = map(array, range(3))
    offsets = None if signature.args[3] == numba.none else array(3)
    row, rows, column, origin, start, stop = arguments[4:]
    size = signature.args[0].dtype.bitwidth // 8
    lanes, index = _tile_bytes() // size, row.type
    vector = ir.VectorType(context.get_value_type(signature.args[0].dtype), lanes)

    def address(matrix: Any, i: Any, j: Any) -> Any:
        return builder.gep(matrix.data, [builder.add(builder.mul(i, builder.extract_value(matrix.shape, 1)), j)])

    def broadcast(number: Any) -> Any:
        single = builder.insert_element(vector(None), number, cgutils.int32_t(0))
        return builder.shuffle_vector(single, single, ir.VectorType(cgutils.int32_t, lanes)(None))

    for count in range(1, TILE_ROWS + 1):  # a loop of its own for each number of rows
        with builder.if_then(builder.icmp_signed("==", rows, index(count))):
            totals = [
                (builder.add(row, index(i)), cgutils.alloca_once_value(builder, vector(None))) for i in range(count)
            ]
            with cgutils.for_range(builder, stop, start) as loop:
                k = loop.index
                offset = builder.load(builder.gep(offsets.data, [k])) if offsets else builder.mul(k, index(lanes))
                strip = builder.gep(source.data, [builder.add(origin, offset)])
                terms = builder.load(builder.bitcast(strip, vector.as_pointer()), align=size)
                for i, total in totals:
                    term = builder.fmul(broadcast(builder.load(address(x, i, k))), terms, flags=["contract"])
                    builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
            for i, total in totals:
                target = builder.bitcast(address(out, i, column), vector.as_pointer())
                builder.store(builder.load(total), target, align=size)


@intrinsic
def tile(
    typing_context: Any,
    out: Any,
    x: Any,
    source: Any,
    offsets: Any,
    row: Any,
    rows: Any,
    column: Any,
    origin: Any,
    start: Any,
    stop: Any,
) -> Any:
    """Fill the tile of `out` at `row` and `column` with `x[row : row + rows, start:stop]` times strips of `source`.

    Strip k is as wide as a tile, and begins at element `origin + offsets[k]`; with None for those, they lie end to end.
    """
    if all(array.layout == "C" and array.dtype == x.dtype for array in (x, source, out)):
        return numba.void(out, x, source, offsets, *[numba.int64] * 6), _generate_tile
    return None
