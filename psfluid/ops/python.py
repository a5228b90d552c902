"""Operators that leave the Program for Python: calling a user's function, and printing."""

from typing import Any

import numpy as np

from psfluid.ir.arrays import TensorArray
from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import VarType
from psfluid.kernels.device import to_host
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.values import map_arrays, plain, type_of


@operator("py_func", inputs=("X*",), outputs=("Out*",))
class PyFunc(Op):
    """Call `func`, which takes a list of tensors and returns one. `backward_func` gets X, Out and Out's gradients."""

    sequences = ("X", "Out")
    on_host = True
    effects = True

    func: Any
    backward_func: Any = None

    def infer(self, x: list[VarType]) -> None:
        return None

    def kernel(self, x: list[LoDTensor]) -> list[Any]:
        return self.func(x)

    def grad(self, b: Builder, *values: Any) -> Any:
        return super().grad(b, *values) if self.backward_func else None

    def backward(self, x: list[LoDTensor], out: list[LoDTensor], d_out: list[Array]) -> list[Array]:
        gradients = []
        for tensor, given in zip(x, self.backward_func([*x, *out, *d_out]), strict=True):
            gradient = np.zeros_like(tensor.data) if given is None else plain(given)
            shapes = f"{list(gradient.shape)} for an input of shape {list(tensor.data.shape)}"
            require(gradient.shape == tensor.data.shape, f"backward_func returned a gradient of shape {shapes}")
            gradients.append(gradient.astype(tensor.data.dtype, copy=False))
        return gradients


@operator("print", inputs=("In",))
class Print(Op):
    """Pass a value on, and print it or its gradient, according to `print_phase`."""

    raw = ("In",)
    aliases = True
    effects = True

    name: str = ""
    first_n: int = -1
    message: str = ""
    summarize: int = 20
    print_tensor_name: bool = True
    print_tensor_type: bool = True
    print_tensor_shape: bool = True
    print_tensor_lod: bool = True
    print_phase: str = "BOTH"
    is_forward: bool = True

    _printed = 0

    def infer(self, x: VarType) -> VarType:
        require(self.print_phase in ("FORWARD", "BACKWARD", "BOTH"), "print_phase must be forward, backward or both")
        return x

    def kernel(self, x: Any) -> Any:
        in_phase = self.print_phase in ("BOTH", "FORWARD" if self.is_forward else "BACKWARD")
        if in_phase and not 0 < self.first_n <= self._printed:
            self._printed += 1
            for item in x if isinstance(x, TensorArray) else [x]:
                print(self._text(map_arrays(to_host, item)), flush=True)
        return x

    def grad(self, b: Builder, x: Var, out: Var, d_out: Var) -> Var:
        if self.print_phase == "FORWARD":
            return d_out
        return b.emit("print", d_out, **{**self.attrs, "name": f"{self.name}@GRAD", "is_forward": False})

    def _text(self, value: Any) -> str:
        type, numbers = type_of(value), getattr(value, "values", None)
        if type is None:
            return f"{self.message} {self.name}: {value!r}".lstrip()
        numbers = np.ravel(plain(value) if numbers is None else numbers)
        shown = numbers if self.summarize < 0 else numbers[: self.summarize]
        lod = [level.tolist() for level in getattr(value, "lod", ())]
        parts = [
            (self.message, self.message),
            (self.print_tensor_name, self.name),
            (self.print_tensor_type, f"dtype={type.dtype}"),
            (self.print_tensor_shape, f"shape={list(type.shape)}"),
            (self.print_tensor_lod and lod, f"lod={lod}"),
            (True, f"data=[{', '.join([*map(str, shown), *['...'] * (len(shown) < len(numbers))])}]"),
        ]
        return " ".join(text for wanted, text in parts if wanted)
