"""What a user can say about a parameter that a layer makes."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from psfluid.api.initializer import Initializer
from psfluid.api.regularizer import WeightDecayRegularizer


@dataclass
class ParamAttr:
    """Layers that give the same `name` share the parameter. `learning_rate` is a factor on the optimizer's.

    `optimizer` updates this parameter in place of the one whose `minimize` is called, with its own rate and
    `regularization`. The gradient is still clipped together with the others, unless `optimizer` has a `grad_clip`.
    """

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = 1.0
    regularizer: WeightDecayRegularizer | None = None
    trainable: bool = True
    do_model_average: bool | None = True
    _: KW_ONLY
    gradient_clip: Any = None  # as `set_gradient_clip` would set it
    optimizer: Any = None

    @property
    def settings(self) -> dict[str, Any]:
        """The attributes that the parameter takes from here, for optimizers to read."""
        # Fluid's ParamAttr lacks these two, so any one of the layers that share a parameter may give them.
        extras = {"gradient_clip_attr": self.gradient_clip, "optimizer": self.optimizer}
        given = {name: value for name, value in extras.items() if value is not None}
        return {"regularizer": self.regularizer, "do_model_average": self.do_model_average, **given}

    @staticmethod
    def of(value: Any) -> "ParamAttr":
        """Read a layer's `param_attr`: a ParamAttr, one of its fields, or None or True for the defaults."""
        if isinstance(value, ParamAttr):
            return value
        if value is None or value is True:
            return ParamAttr()
        if isinstance(value, str):
            return ParamAttr(name=value)
        if isinstance(value, Initializer):
            return ParamAttr(initializer=value)
        if isinstance(value, WeightDecayRegularizer):
            return ParamAttr(regularizer=value)
        raise TypeError(f"{value!r} is not a ParamAttr, a name, an initializer or a regularizer")
