"""Fluid's kit for layers that users write themselves."""

from collections.abc import Iterator, Sequence
from typing import Any

from psfluid.api import unique_name
from psfluid.api.initializer import Initializer
from psfluid.api.layer import Layer, create_state
from psfluid.api.param_attr import ParamAttr
from psfluid.api.program import Operator, default_main_program, default_startup_program
from psfluid.api.variable import Variable
from psfluid.ir.types import Kind

__all__ = ["LayerHelper"]


class LayerHelper:
    """One call of a layer. `kwargs` are that layer's arguments, as in `LayerHelper("scale", **locals())`."""

    def __init__(self, layer_type: str, /, **kwargs: Any) -> None:
        self.layer_type, self.kwargs = layer_type, kwargs
        self._layer = Layer(layer_type, kwargs.get("name"))
        self.name = self._layer.name
        self.main_program, self.startup_program = default_main_program(), default_startup_program()

    @property
    def param_attr(self) -> Any:
        return _attr(self.kwargs.get("param_attr"))

    @property
    def bias_attr(self) -> Any:
        return _attr(self.kwargs.get("bias_attr"))

    def multiple_input(self, input_param_name: str = "input") -> list[Variable]:
        given = self.kwargs.get(input_param_name, [])
        return list(given) if isinstance(given, list | tuple) else [given]

    def input(self, input_param_name: str = "input") -> Variable:
        inputs = self.multiple_input(input_param_name)
        if len(inputs) != 1:
            raise ValueError(f"{self.layer_type} takes one {input_param_name}, not {len(inputs)}")
        return inputs[0]

    def input_dtype(self, input_param_name: str = "input") -> Any:
        dtypes = {var.dtype for var in self.multiple_input(input_param_name)}
        if len(dtypes) > 1:
            raise ValueError(f"the inputs of {self.layer_type} must have one dtype, not {sorted(map(str, dtypes))}")
        return dtypes.pop() if dtypes else None

    def multiple_param_attr(self, length: int) -> list[ParamAttr]:
        attrs = self.param_attr if isinstance(self.param_attr, list) else [self.param_attr]
        if len(attrs) not in (1, length):
            raise ValueError(f"{self.layer_type} has {length} inputs but {len(attrs)} param_attr")
        return attrs * length if len(attrs) == 1 else attrs

    def iter_inputs_and_params(self, input_param_name: str = "input") -> Iterator[tuple[Variable, ParamAttr]]:
        inputs = self.multiple_input(input_param_name)
        return zip(inputs, self.multiple_param_attr(len(inputs)), strict=True)

    def create_parameter(
        self,
        attr: Any,
        shape: Sequence[int],
        dtype: Any,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
        stop_gradient: bool = False,
        type: Kind = Kind.TENSOR,
    ) -> Variable | None:
        if type is not Kind.TENSOR:
            raise NotImplementedError(f"create_parameter makes only a LOD_TENSOR, not {type}")
        if attr is False:
            return None
        parameter = self._layer.parameter(attr, shape, dtype, default_initializer, is_bias)
        parameter.stop_gradient = stop_gradient
        return parameter

    def is_instance(self, param_name: str, cls: Any) -> None:
        """Raise unless the argument of that name is a `cls`."""
        if not isinstance(given := self.kwargs.get(param_name), cls):
            raise TypeError(f"the {param_name} of {self.layer_type} must be a {cls.__name__}, not {given!r}")

    def get_parameter(self, name: str) -> Variable:
        return self.main_program.global_block().var(name)

    def create_variable_for_type_inference(self, dtype: Any, stop_gradient: bool = False) -> Variable:
        name = unique_name.generate(f"{self.name}.tmp")
        return self.create_variable(name=name, dtype=dtype, stop_gradient=stop_gradient)

    def create_variable(self, *args: Any, **kwargs: Any) -> Variable:
        return self.main_program.current_block().create_var(*args, **kwargs)

    def create_global_variable(self, persistable: bool = False, **kwargs: Any) -> Variable:
        return self.main_program.global_block().create_var(persistable=persistable, **kwargs)

    def create_or_get_global_variable(self, name: str, **kwargs: Any) -> tuple[Variable, bool]:
        """The variable, and whether it is new."""
        is_new = not self.main_program.global_block().has_var(name)
        return self.create_global_variable(name=name, **kwargs), is_new

    def set_variable_initializer(self, var: Variable, initializer: Initializer) -> None:
        var.persistable = True
        create_state(var.name, var.shape, var.dtype, initializer)

    def append_op(self, *args: Any, **kwargs: Any) -> Operator:
        return self.main_program.current_block().append_op(*args, **kwargs)

    def append_bias_op(self, input_var: Variable, dim_start: int = 1, dim_end: int | None = None) -> Variable:
        return self._layer.add_bias(input_var, self.bias_attr, dim_start, dim_end)

    def append_activation(self, input_var: Variable) -> Variable:
        return self._layer.activate(input_var, self.kwargs.get("act"))


def _attr(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_attr(item) for item in value]
    return value if value is False else ParamAttr.of(value)
