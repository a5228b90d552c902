"""Integers that a kernel needs on the host: lengths and bounds that may be tensors, and indices."""

from collections.abc import Sequence

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.device import to_host
from psfluid.ops.definition import require


def resolved(attribute: tuple[int, ...], tensors: Sequence[Array]) -> tuple[int, ...]:
    """The elements of `tensors`, end to end, or if there are none, `attribute`.

    Beside tensors, an attribute holds what is known of them while the Program is built, and -1 for the rest.
    """
    if not tensors:
        return attribute
    numbers = tuple(n for tensor in tensors for n in to_host(tensor).reshape(-1).tolist())
    require(len(numbers) == len(attribute), f"it needs {len(attribute)} integers, but was given {list(numbers)}")
    return numbers


def resolved_one(attribute: int, tensor: Array | None) -> int:
    """The one element of `tensor`, or if there is none, `attribute`."""
    return attribute if tensor is None else resolved((attribute,), [tensor])[0]


def within(indices: Array, limit: int) -> np.ndarray:
    """`indices` on the host, each checked to be in [0, limit)."""
    host = to_host(indices)
    for extreme in (host.min(), host.max()) if host.size else ():
        require(0 <= extreme < limit, f"the index {extreme} is outside [0, {limit})")
    return host
