"""`@fluid.operator`: an operator of the user's own, and the layer that calls it."""

from collections.abc import Callable, Sequence
from typing import Any

from psfluid.api.layer import Layer
from psfluid.ops.custom import define
from psfluid.ops.definition import definition


def operator(
    type: str, inputs: Sequence[str] = ("X",), outputs: Sequence[str] = ("Out",)
) -> Callable[[Any], Callable[..., Any]]:
    """Turn a class with `kernel`, and perhaps `infer` and `backward`, into a layer: `layer(*inputs, **attributes)`.

    `psfluid.ops.definition` describes the methods. Unless the class says otherwise, its output is of its first input's
    type, its kernel gets NumPy's arrays on any device, and what it returns may share their memory.
    Defining `type` again replaces it, in Programs that already use it too.
    """
    if not isinstance(type, str) or isinstance(inputs, str) or isinstance(outputs, str):
        raise TypeError('write @fluid.operator("name"), perhaps with lists of slots: inputs=["X", "Y"]')

    def layer(*variables: Any, name: str | None = None, **attrs: Any) -> Any:
        if len(variables) > len(slots := definition(type).inputs):
            raise TypeError(f"{type} takes {len(slots)} input(s), not {len(variables)}: give attributes by name")
        return Layer(type, name).emit(type, *variables, **attrs)

    def register(cls: Any) -> Callable[..., Any]:
        layer.__name__, layer.__doc__ = type, define(type, cls, tuple(inputs), tuple(outputs)).__doc__
        return layer

    return register
