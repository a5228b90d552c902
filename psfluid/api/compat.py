"""`paddle.compat`: what scripts for both Python 2 and 3 use on strings."""

from collections.abc import Callable
from typing import Any

__all__ = ["to_bytes", "to_text"]


def to_text(obj: Any, encoding: str = "utf-8", inplace: bool = False) -> Any:
    """Decode bytes, or those in a list, a set or a dict. Anything else stays as it is."""
    return _converted(obj, lambda item: item.decode(encoding) if isinstance(item, bytes) else item, inplace)


def to_bytes(obj: Any, encoding: str = "utf-8", inplace: bool = False) -> Any:
    """Encode text, or that in a list, a set or a dict. Anything else stays as it is."""
    return _converted(obj, lambda item: item.encode(encoding) if isinstance(item, str) else item, inplace)


def _converted(obj: Any, convert: Callable[[Any], Any], inplace: bool) -> Any:
    new: Any
    if isinstance(obj, dict):
        new = {convert(key): convert(value) for key, value in obj.items()}
    elif isinstance(obj, list | set):
        new = (list if isinstance(obj, list) else set)(map(convert, obj))
    else:
        return convert(obj)
    if not inplace:
        return new
    obj.clear()
    (obj.extend if isinstance(obj, list) else obj.update)(new)
    return obj
