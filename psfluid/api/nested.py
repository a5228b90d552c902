"""Lists, tuples and dicts of Variables, to any depth."""

from collections.abc import Callable, Iterable
from typing import Any


def flatten(nest: Any) -> list[Any]:
    """The leaves in order, and those of a dict by key."""
    if isinstance(nest, dict):
        return flatten([nest[key] for key in sorted(nest)])
    return [leaf for item in nest for leaf in flatten(item)] if isinstance(nest, list | tuple) else [nest]


def map_structure(function: Callable[[Any], Any], nest: Any) -> Any:
    """`nest` with `function` applied to each leaf, in the order of `flatten`."""
    if isinstance(nest, dict):
        mapped = {key: map_structure(function, nest[key]) for key in sorted(nest)}
        return {key: mapped[key] for key in nest}
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))([map_structure(function, item) for item in nest])
    return function(nest)


def pack_as(nest: Any, leaves: Iterable[Any]) -> Any:
    """`leaves` in the structure of `nest`."""
    rest = iter(leaves)
    return map_structure(lambda _: next(rest), nest)


def outline(nest: Any) -> Any:
    """What two nests must share to stand for each other. A list and a tuple are alike."""
    if isinstance(nest, dict):
        return {key: outline(item) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        return list(map(outline, nest))
    return None if nest is None else "Variable"


def require_alike(a: Any, b: Any, what: str) -> None:
    """Raise unless `a` and `b` have the same structure."""
    if outline(a) != outline(b):
        raise ValueError(f"{what} must have the same structure, not {outline(a)} and {outline(b)}")
