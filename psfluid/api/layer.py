"""What every layer is built with: emitting operators, and making parameters and other state."""

from collections.abc import Mapping, Sequence
from typing import Any

from psfluid.api import unique_name
from psfluid.api.initializer import Constant, Initializer, Xavier
from psfluid.api.param_attr import ParamAttr
from psfluid.api.program import default_main_program, default_startup_program, guarded_device
from psfluid.api.variable import Variable
from psfluid.ir.devices import HOST
from psfluid.ir.program import ParameterInfo, VarDesc
from psfluid.ir.types import Kind, VarType, as_dtype, as_shape
from psfluid.ops.definition import definition, pack


class Layer:
    """One call of a layer function. What it makes is named after it: `fc_0.w_0`, `fc_0.b_0`, `fc_0.tmp_1`."""

    def __init__(self, kind: str, name: str | None = None) -> None:
        self.name = name or unique_name.generate(kind)

    def emit(self, type: str, *inputs: Any, out: Any = None, **attrs: Any) -> Any:
        """Add an operator, given one argument per input slot, and return one result per output slot.

        `out` is an existing variable to write the only output to, or a dict of them by slot.
        """
        op = definition(type)
        for value in (item for slot in inputs for item in (slot if isinstance(slot, list | tuple) else [slot])):
            if not isinstance(value, Variable | None):
                raise TypeError(
                    f"{type} takes Variables, not {value.__class__.__name__}: see fluid.data, layers.assign"
                )
        block = default_main_program().current_block()
        named = {slot.name: value for slot, value in zip(op.inputs, inputs, strict=False)}
        outputs = out if isinstance(out, Mapping) else {} if out is None else {"Out": out}
        added = block.builder(self.name).append(type, named, outputs, attrs)
        results = pack(op.outputs, added.outputs, block._var_recursive)
        return results[0] if len(results) == 1 else tuple(results)

    def parameter(
        self,
        attr: Any,
        shape: Sequence[int | None],
        dtype: Any,
        default: Initializer | None = None,
        is_bias: bool = False,
    ) -> Variable:
        """Make a parameter, or find the one that `attr` names. With unknown rows it is a hash table."""
        attr = ParamAttr.of(attr)
        name = attr.name or unique_name.generate(f"{self.name}.{'b' if is_bias else 'w'}")
        initializer = attr.initializer or default or (Constant() if is_bias else Xavier())
        info = ParameterInfo(attr.trainable, {"learning_rate": attr.learning_rate})
        parameter = create_state(name, shape, dtype, initializer, info)
        # As in Fluid, of the layers that share a parameter, the first says how it starts and the last how it trains.
        if parameter.desc.parameter:
            parameter.desc.parameter = info
        vars(parameter).update(attr.settings)
        return parameter

    def add_bias(self, x: Variable, attr: Any, start: int = 1, stop: int | None = None) -> Variable:
        """Add a bias that spans the axes from `start` to `stop`, unless `attr` is False."""
        if attr is False:
            return x
        bias = self.parameter(attr, x.shape[start:stop], x.dtype, is_bias=True)
        return self.emit("elementwise_add", x, bias, axis=start)

    def activate(self, x: Variable, act: str | None) -> Variable:
        """Apply the `X -> Out` operator named `act`, if any."""
        return x if act is None else self.emit(act, x)


def emit(type: str, *inputs: Any, name: str | None = None, act: str | None = None, **attrs: Any) -> Any:
    """A layer that is one operator, and perhaps an activation."""
    layer = Layer(type, name)
    return layer.activate(layer.emit(type, *inputs, **attrs), act)


def create_state(
    name: str,
    shape: Sequence[int | None],
    dtype: Any,
    initializer: Initializer,
    info: ParameterInfo | None = None,
    beside: Variable | None = None,
) -> Variable:
    """Declare a persistable variable in both default Programs, and initialize it in the startup one.

    `beside` is the hash table whose rows it belongs with.
    """
    dims = as_shape(shape)
    hashed = len(dims) == 2 and dims[0] is None
    if None in dims[hashed:]:
        raise ValueError(f"every length in the shape of {name!r} must be known, but it is {list(shape)}")
    type = VarType(dims or (1,), as_dtype(dtype), kind=Kind.TABLE if hashed else Kind.TENSOR)
    device = HOST if hashed else guarded_device.get()
    desc = VarDesc(name, type, persistable=True, stop_gradient=info is None, parameter=info, device=device)
    main, startup = default_main_program().global_block(), default_startup_program().global_block()
    for block in (main, startup):
        if block.has_var(name) and block.var(name).desc.type != type:
            raise ValueError(f"{name!r} is already {block.var(name).desc.type}, so it cannot also be {type}")
    if not startup.has_var(name):
        declared = startup.declare(desc.copy())
        initializer(declared, startup) if beside is None else initializer(declared, startup, beside)
    return main.var(name) if main.has_var(name) else main.declare(desc)
