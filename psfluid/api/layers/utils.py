"""`fluid.layers.utils`: lists, tuples and dicts, nested to any depth."""

from collections.abc import Callable, Sequence
from typing import Any

from psfluid.api import nested
from psfluid.api.nested import flatten

__all__ = ["assert_same_structure", "flatten", "map_structure", "pack_sequence_as"]


def pack_sequence_as(structure: Any, flat_sequence: Sequence[Any]) -> Any:
    """The reverse of `flatten`."""
    if not isinstance(flat_sequence, list | tuple):
        raise TypeError(f"flat_sequence must be a list or a tuple, not a {type(flat_sequence).__name__}")
    if (count := len(flatten(structure))) != len(flat_sequence):
        raise ValueError(f"the structure has {count} leaves, and flat_sequence has {len(flat_sequence)}")
    return nested.pack_as(structure, flat_sequence)


def map_structure(func: Callable[..., Any], *structure: Any) -> Any:
    """`func` of the leaves that correspond, one from each structure, in the structure of the first."""
    return nested.pack_as(structure[0], (func(*leaves) for leaves in zip(*map(flatten, structure), strict=True)))


def assert_same_structure(nest1: Any, nest2: Any, check_types: bool = True) -> None:
    """Raise ValueError unless both nest alike. With `check_types`, a list against a tuple is a TypeError."""
    first, second = (nested.map_structure(lambda _: ..., nest) for nest in (nest1, nest2))
    nested.require_alike(first, second, "nest1 and nest2")
    if check_types and first != second:
        raise TypeError(f"nest1 and nest2 must have containers of the same types, not {first} and {second}")
