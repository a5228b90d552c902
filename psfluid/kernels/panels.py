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


def as_panels(matrix: np.ndarray) -> np.ndarray:
    """`[panels, rows, columns]`: the matrix cut into strips as wide as a tile, with zeros to fill out the last."""
    (height, width), lanes = matrix.shape, _tile_bytes() // matrix.itemsize
    count, whole = -(-width // lanes), width // lanes
    memory = np.zeros((count * height + 1) * lanes, matrix.dtype)
    start = -memory.ctypes.data % _tile_bytes() // matrix.itemsize  # so that no load straddles two cache lines
    panels = memory[start : start + count * height * lanes].reshape(count, height, lanes)
    panels[:whole] = matrix[:, : whole * lanes].reshape(height, whole, lanes).swapaxes(0, 1)
    panels[whole:, :, : width - whole * lanes] = matrix[:, whole * lanes :]
    return panels


@compiled
def room_for_product(rows: int, panels: np.ndarray) -> np.ndarray:
    """Zeros that `multiply` can write to: as wide as the filled-out matrix."""
    return np.zeros((rows, panels.shape[0] * panels.shape[2]), panels.dtype)


@compiled
def multiply(x: np.ndarray, rows: int, panels: np.ndarray, out: np.ndarray) -> None:
    """`out[:rows] = x[:rows] @ matrix`. A row's result does not depend on the other rows, even in rounding."""
    for panel in range(len(panels)):
        for row in range(0, rows, TILE_ROWS):
            _tile(x, panels, out, panel, row, min(rows - row, TILE_ROWS))


def _generate_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    x, panels, out = (context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(3))
    panel, row, rows = arguments[3:]
    size = signature.args[0].dtype.bitwidth // 8
    lanes, index = _tile_bytes() // size, row.type
    vector = ir.VectorType(context.get_value_type(signature.args[0].dtype), lanes)
    depth, x_width, out_width = (builder.extract_value(array.shape, 1) for array in (panels, x, out))

    def address(array: Any, width: Any, i: Any, j: Any) -> Any:
        return builder.gep(array.data, [builder.add(builder.mul(i, width), j)])

    def broadcast(number: Any) -> Any:
        single = builder.insert_element(vector(None), number, cgutils.int32_t(0))
        return builder.shuffle_vector(single, single, ir.VectorType(cgutils.int32_t, lanes)(None))

    for count in range(1, TILE_ROWS + 1):  # a loop of its own for each number of rows
        with builder.if_then(builder.icmp_signed("==", rows, index(count))):
            totals = [
                (builder.add(row, index(i)), cgutils.alloca_once_value(builder, vector(None))) for i in range(count)
            ]
            with cgutils.for_range(builder, depth) as loop:
                source = address(panels, index(lanes), builder.add(builder.mul(panel, depth), loop.index), index(0))
                weights = builder.load(builder.bitcast(source, vector.as_pointer()), align=size)
                for i, total in totals:
                    factor = broadcast(builder.load(address(x, x_width, i, loop.index)))
                    term = builder.fmul(factor, weights, flags=["contract"])
                    builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
            for i, total in totals:
                target = address(out, out_width, i, builder.mul(panel, index(lanes)))
                builder.store(builder.load(total), builder.bitcast(target, vector.as_pointer()), align=size)


@intrinsic
def _tile(typing_context: Any, x: Any, panels: Any, out: Any, panel: Any, row: Any, rows: Any) -> Any:
    """`rows` rows of `x` from `row` on, times one panel, into `out`."""
    if all(array.layout == "C" and array.dtype == x.dtype for array in (x, panels, out)):
        return numba.void(x, panels, out, numba.int64, numba.int64, numba.int64), _generate_tile
    return None
