"""Making and converting tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psfluid.api import unique_name
from psfluid.api.initializer import Constant, Initializer
from psfluid.api.integers import integers, real
from psfluid.api.layer import Layer, create_state, emit
from psfluid.api.param_attr import ParamAttr
from psfluid.api.program import default_main_program
from psfluid.api.variable import Variable
from psfluid.ir.types import as_dtype

__all__ = [
    "assign",
    "cast",
    "create_global_var",
    "create_parameter",
    "create_tensor",
    "fill_constant",
    "fill_constant_batch_size_like",
    "gaussian_random",
    "ones",
    "ones_like",
    "range",
    "shape",
    "uniform_random",
    "zeros",
    "zeros_like",
]


def create_tensor(dtype: Any, name: str | None = None, persistable: bool = False) -> Variable:
    """A variable for other layers to write, which gives it its shape."""
    block = default_main_program().current_block()
    return block.create_var(name or unique_name.generate("create_tensor"), dtype=dtype, persistable=persistable)


def create_parameter(
    shape: Sequence[int],
    dtype: Any,
    name: str | None = None,
    attr: Any = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Variable:
    """A parameter that belongs to no layer."""
    attr = ParamAttr(name) if attr is None else attr
    return Layer("create_parameter", name).parameter(attr, shape, dtype, default_initializer, is_bias)


def create_global_var(
    shape: Sequence[int],
    value: float,
    dtype: Any,
    persistable: bool = False,
    force_cpu: bool = False,
    name: str | None = None,
) -> Variable:
    """A variable of the outermost block that starts as `value`: once if it is persistable, or else in each run."""
    name, shape = name or unique_name.generate("_generated_var"), _known(shape)
    if persistable:
        return create_state(name, shape, dtype, Constant(value))
    block = default_main_program().global_block()
    variable = block.create_var(name, shape, dtype, stop_gradient=True)
    Constant(value)(variable, block)
    return variable


def _known(shape: Sequence[int]) -> Sequence[int]:
    if any(length is None or length < 0 for length in shape):
        raise ValueError(f"every length in {list(shape)} must be known: see fill_constant_batch_size_like")
    return shape


def _constant(variable: Variable) -> Variable:
    variable.stop_gradient = True
    return variable


def _fill(type: str, shape: Any, *inputs: Variable | None, **attrs: Any) -> Variable:
    lengths = integers(shape)
    dims = lengths.known if lengths.tensors else _known(lengths.known)
    return emit(type, None, lengths.tensors, *inputs, shape=dims, **attrs)


def _element(value: Any, dtype: Any) -> int | float:
    """An integer stays one, since a float cannot hold every id."""
    return float(value) if as_dtype(dtype).kind in "fb" else int(value)


def fill_constant(shape: Any, dtype: Any, value: Any, force_cpu: bool = False, out: Variable | None = None) -> Variable:
    """A tensor that is `value` everywhere. `shape`, any of its lengths, and `value` may be Variables."""
    number, tensor = real(value, 0.0)
    return _constant(_fill("fill_constant", shape, tensor, dtype=dtype, value=_element(number, dtype), out=out))


def fill_constant_batch_size_like(
    input: Variable,
    shape: Sequence[int],
    dtype: Any,
    value: float,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    force_cpu: bool = False,
) -> Variable:
    """A constant of `shape`, except that its axis `output_dim_idx` is as long as `input`'s axis `input_dim_idx`."""
    attrs: dict[str, Any] = {"input_dim_idx": input_dim_idx, "output_dim_idx": output_dim_idx, "dtype": dtype}
    dims = [-1 if length is None else length for length in shape]
    return _constant(emit("fill_constant_batch_size_like", input, shape=dims, value=_element(value, dtype), **attrs))


def zeros(shape: Any, dtype: Any, force_cpu: bool = False) -> Variable:
    """A tensor of zeros."""
    return fill_constant(shape, dtype, 0)


def ones(shape: Any, dtype: Any, force_cpu: bool = False) -> Variable:
    """A tensor of ones."""
    return fill_constant(shape, dtype, 1)


def zeros_like(x: Variable, out: Variable | None = None) -> Variable:
    """Zeros with the shape and dtype of `x`."""
    return _constant(emit("fill_any_like", x, value=0.0, out=out))


def ones_like(x: Variable, out: Variable | None = None) -> Variable:
    """Ones with the shape and dtype of `x`."""
    return emit("fill_any_like", x, value=1.0, out=out)


def uniform_random(shape: Any, dtype: Any = "float32", min: float = -1.0, max: float = 1.0, seed: int = 0) -> Variable:
    """Numbers drawn evenly from [min, max), anew in each run."""
    return _fill("uniform_random", shape, dtype=dtype, min=float(min), max=float(max), seed=seed)


def gaussian_random(shape: Any, mean: float = 0.0, std: float = 1.0, seed: int = 0, dtype: Any = "float32") -> Variable:
    """Normal numbers, drawn anew in each run."""
    return _fill("gaussian_random", shape, dtype=dtype, mean=float(mean), std=float(std), seed=seed)


def range(start: Any, end: Any, step: Any, dtype: Any) -> Variable:
    """`start`, `start + step`, and so on, stopping before `end`. Each may be a Variable."""

    def bound(value: Any) -> Variable:
        if not isinstance(value, Variable):
            return fill_constant([1], dtype, value)
        return value if value.dtype == as_dtype(dtype) else cast(value, dtype)

    return _constant(emit("range", bound(start), bound(end), bound(step)))


def assign(input: Variable | np.ndarray, output: Variable | None = None) -> Variable:
    """The value of a Variable or an array, written to `output` if that is given."""
    if isinstance(input, Variable):
        return emit("assign", input, out=output)
    if not isinstance(input, np.ndarray):
        raise TypeError(f"assign takes a Variable or a NumPy array, not {type(input).__name__}")
    return emit("assign_value", values=np.array(input, as_dtype(input.dtype), order="C", ndmin=1), out=output)


def cast(x: Variable, dtype: Any) -> Variable:
    """`x` in another dtype."""
    return emit("cast", x, out_dtype=dtype)


def shape(input: Variable) -> Variable:
    """The lengths of the axes of `input` when the Program runs, as int32."""
    return emit("shape", input)
