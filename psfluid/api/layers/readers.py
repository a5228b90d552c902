"""Layers that read data. They add no operator: a started reader supplies the feeds of each run."""

from collections.abc import Sequence
from typing import Any

from psfluid.api import unique_name
from psfluid.api.layers.inputs import data
from psfluid.api.readers.loaders import GeneratorLoader, PyReader
from psfluid.api.variable import Variable

__all__ = ["create_py_reader_by_data", "double_buffer", "py_reader", "read_file"]


def py_reader(
    capacity: int,
    shapes: Sequence[Sequence[int | None]],
    dtypes: Sequence[Any],
    lod_levels: Sequence[int] | None = None,
    name: str | None = None,
    use_double_buffer: bool = True,
) -> PyReader:
    """A reader of new variables, which `read_file` returns."""
    levels = lod_levels or [0] * len(shapes)
    if not len(shapes) == len(dtypes) == len(levels):
        raise ValueError("py_reader takes as many dtypes and lod_levels as shapes")
    prefix = unique_name.generate("read_file")
    variables = [
        data(unique_name.generate(f"{prefix}.tmp"), shape, False, dtype, level)
        for shape, dtype, level in zip(shapes, dtypes, levels, strict=True)
    ]
    return create_py_reader_by_data(capacity, variables)


def create_py_reader_by_data(
    capacity: int, feed_list: Sequence[Variable], name: str | None = None, use_double_buffer: bool = True
) -> PyReader:
    """A reader of the variables in `feed_list`."""
    return PyReader(feed_list, capacity, iterable=False)


def read_file(reader: GeneratorLoader) -> Variable | list[Variable]:
    """The variables that `reader` feeds: a list, unless there is only one."""
    return list(reader.feed_list) if reader.feed_list[1:] else reader.feed_list[0]


def double_buffer(reader: GeneratorLoader, place: Any = None, name: str | None = None) -> GeneratorLoader:
    """`reader` itself, since every reader works ahead."""
    return reader
