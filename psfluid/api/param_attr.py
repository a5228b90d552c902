"""What a user can say about a parameter that a layer makes."""

from dataclasses import dataclass
from typing import Any

from psfluid.api.initializer import Initializer


@dataclass
class ParamAttr:
    """Layers that give the same `name` share the parameter. `learning_rate` is a factor on the optimizer's."""

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = 1.0
    regularizer: Any = None
    trainable: bool = True
    do_model_average: bool | None = True

    @staticmethod
    def of(value: Any) -> "ParamAttr":
        """Read a layer's `param_attr`: a ParamAttr, a name, an initializer, or None or True for the defaults."""
        if isinstance(value, ParamAttr):
            return value
        if value is None or value is True:
            return ParamAttr()
        if isinstance(value, str):
            return ParamAttr(name=value)
        if isinstance(value, Initializer):
            return ParamAttr(initializer=value)
        raise TypeError(f"{value!r} is not a ParamAttr, a name or an initializer")
