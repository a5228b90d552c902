"""The bytes of a chunk: an uncompressed Arrow IPC file with one record batch, which maps without a copy."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa


def encode(columns: dict[str, np.ndarray]) -> "pa.Buffer":
    """Return the file that holds these equally long arrays. A matrix becomes a column of fixed-size lists."""
    import pyarrow as pa

    batch = pa.RecordBatch.from_arrays([_column(array) for array in columns.values()], names=list(columns))

    def written(sink: Any) -> Any:
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return sink

    # Arrow's own buffer would grow by doubling, in a pool that keeps what is freed.
    file = pa.allocate_buffer(written(pa.MockOutputStream()).size(), pa.system_memory_pool())
    written(pa.FixedSizeBufferWriter(file))
    return file


def decode(data: "pa.Buffer", name: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """Return a read-only view of one column, or raise ValueError if it is not what was asked for."""
    import pyarrow as pa

    try:
        column = pa.ipc.open_file(data).get_batch(0).column(name)
    except (pa.ArrowException, OSError, KeyError) as error:
        raise ValueError(f"it is not an Arrow file with the column {name!r}") from error
    if len(column) != shape[0] or column.type != _type(dtype, shape):
        raise ValueError(f"its column {name!r} is not {dtype}{list(shape)}")
    array = np.ndarray(shape, dtype, column.buffers()[-1])
    array.flags.writeable = False
    return array


def _column(array: np.ndarray) -> "pa.Array":
    import pyarrow as pa

    if array.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(_column(array.reshape(-1)), array.shape[1])
    data = pa.py_buffer(np.ascontiguousarray(array))
    return pa.Array.from_buffers(_type(array.dtype, array.shape), len(array), [None, data])


def _type(dtype: np.dtype, shape: tuple[int, ...]) -> "pa.DataType":
    import pyarrow as pa

    # Arrow packs booleans into bits, which NumPy cannot view.
    value = pa.uint8() if dtype == np.bool_ else pa.from_numpy_dtype(dtype)
    return pa.list_(value, shape[1]) if len(shape) == 2 else value
