"""What the recurrent operators share."""

from psfluid.ir.tensors import Array
from psfluid.ir.types import Shape, VarType, fits
from psfluid.kernels.cells import ACTIVATIONS


def require_shapes(**slots: tuple[VarType | None, Shape]) -> None:
    """Check the shape of each input that is given."""
    for slot, (type, shape) in slots.items():
        if type and not fits(type.shape, shape):
            raise ValueError(f"{slot} must be {VarType(shape, type.dtype)}")


def activation_code(name: str) -> int:
    """The number by which a cell's formula knows an activation."""
    if name not in ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS.index(name)


def scratch(x: Array, into: Array | None) -> Array:
    """`x` in contiguous memory that may be overwritten: its own, if the compiler has offered that."""
    return into if into is not None and into.flags.c_contiguous else x.copy()
