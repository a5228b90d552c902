"""Operators that users define, with cautious defaults and with their kernels held to their shape rules."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import LoDTensor, SelectedRows
from psfluid.ir.types import Kind, VarType, fits
from psfluid.ops.definition import REGISTRY, Op, Slot, operator, require, unpack
from psfluid.ops.values import is_array, map_arrays, type_of

redefinitions = 0
"""How many times an operator has been replaced. Code that was compiled before then is out of date."""


class _Custom(Op):
    """What is assumed of a user's operator unless it says otherwise."""

    aliases = True
    on_host = True
    traceable = False

    def infer(self, *types: Any) -> Any:
        require(types and len(self.outputs) == 1, "it needs an `infer` method, which gives the types of its outputs")
        return types[0][0] if self.inputs[0].many else types[0]


class _TravellingName(str):
    """The type of a user's operator. Its pickle holds the definition, so a Program brings that to other processes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (str(self), *_definitions[self.removesuffix("_grad")])


_definitions: dict[str, tuple[Any, Sequence[str], Sequence[str]]] = {}


def define(name: str, given: type, inputs: Sequence[str], outputs: Sequence[str]) -> type[Op]:
    """Register the user's class `given` as the operator `name`, in place of any other of theirs."""
    global redefinitions
    names = name, f"{name}_grad"
    if name.endswith("_grad"):
        raise ValueError(f"an operator cannot be named {name}: names that end in _grad are kept for gradients")
    if name not in _definitions and not REGISTRY.keys().isdisjoint(names):
        raise ValueError(f"{name} is a built-in operator, and cannot be replaced: choose another name")
    cls = _as_operator(name, given, [Slot.parse(slot) for slot in inputs])
    replaced = {key: REGISTRY.pop(key) for key in names if key in REGISTRY}
    try:
        operator(name, inputs, outputs)(cls)
    except Exception:
        REGISTRY.update(replaced)
        raise
    for key in REGISTRY.keys() & names:
        REGISTRY[key].type = _TravellingName(key)
    _definitions[name] = given, inputs, outputs
    redefinitions += bool(replaced)
    return cls


def _arrive(type: str, given: Any, inputs: Sequence[str], outputs: Sequence[str]) -> str:
    name = type.removesuffix("_grad")
    if _definitions.get(name) != (given, inputs, outputs):
        define(name, given, inputs, outputs)
    return _TravellingName(type)


def _as_operator(name: str, given: Any, inputs: list[Slot]) -> type[Op]:
    if not inspect.isclass(given) or not hasattr(given, "kernel"):
        raise TypeError(f"the operator {name} must be a class with a `kernel` method")
    annotations = {key: t for base in reversed(given.__mro__) for key, t in inspect.get_annotations(base).items()}
    members = {
        "__annotations__": {key: t for key, t in annotations.items() if key not in Op.__annotations__},
        "__module__": given.__module__,
        "__doc__": given.__doc__,
        "kernel": _checked_kernel(given.kernel),
    }
    if hasattr(given, "backward"):
        members["backward"] = _checked_backward(given.backward, inputs)
    elif getattr(given, "grad", Op.grad) is Op.grad:
        members["grad"] = _refuse_gradient
    return type(given.__name__, (given, _Custom), members)


def _refuse_gradient(op: Op, *_: Any) -> None:
    raise NotImplementedError(f"{op.type} has no gradient: give it `backward`, or say `differentiable = False`")


def _checked_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(kernel)
    def checked(self: Op, *arguments: Any, **extras: Any) -> Any:
        promised = self.infer(*map(_types, arguments))
        pairs = zip(self.inputs, arguments, strict=True)
        guarded = [value if slot.name in self.consumes else map_arrays(_read_only, value) for slot, value in pairs]
        return _conformed(self.outputs, kernel(self, *guarded, **extras), promised, "its kernel", "`infer` says")

    return checked


def _checked_backward(backward: Callable[..., Any], inputs: list[Slot]) -> Callable[..., Any]:
    """`backward`, asking for every input as well, so that each gradient can be held to its input's type."""
    own, *parameters = inspect.signature(backward).parameters.values()
    asked = [parameter.name for parameter in parameters if parameter.kind is own.kind]
    added = [inspect.Parameter(slot.argument, own.kind) for slot in inputs if slot.argument not in asked]
    names = [*(parameter.name for parameter in added), *asked]

    def checked(self: Op, *arguments: Any, **extras: Any) -> Any:
        forward, values = REGISTRY[self.type.removesuffix("_grad")], dict(zip(names, arguments, strict=True))
        slots = [slot for slot in inputs if slot.name not in forward.no_grad]
        types = [_types(values[slot.argument]) for slot in slots]
        results = backward(self, *map_arrays(_read_only, arguments[len(added) :]), **extras)
        return _conformed(slots, results, types if len(slots) > 1 else types[0], "`backward`", "the input is")

    vars(checked)["__signature__"] = inspect.Signature([own, *added, *parameters])
    return checked


def _types(value: Any) -> Any:
    return [type_of(item) for item in value] if isinstance(value, list) else type_of(value)


def _read_only(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def _conformed(slots: Sequence[Slot], results: Any, promised: Any, who: str, rule: str) -> Any:
    several = isinstance(results, tuple | list) and len(results) == len(slots)
    require(len(slots) < 2 or several, f"{who} must return {len(slots)} values, for {[slot.name for slot in slots]}")
    conformed = []
    for (slot, values), (_, types) in zip(unpack(slots, results), unpack(slots, promised), strict=True):
        require(len(values) >= len(types), f"{who} returned no value for {slot.name}")
        for i, want in enumerate(types):
            values[i] = _as_type(values[i], want)
            got = type_of(values[i])
            agrees = got is None or (got.dtype == want.dtype and fits(got.shape, want.shape))
            require(agrees, f"{who} returned {got} for {slot.name}, but {rule} {want}")
        conformed.append(values if slot.many else values[0] if values else None)
    return conformed[0] if len(slots) == 1 else conformed


def _as_type(value: Any, type: VarType) -> Any:
    """A number becomes a tensor of one, and NumPy's habit of widening to 64 bits is undone."""
    if isinstance(value, LoDTensor):
        return LoDTensor(_as_type(value.data, type), value.lod)
    if type.kind is not Kind.TENSOR or isinstance(value, SelectedRows):
        return value
    array = value if is_array(value) and value.ndim else np.array(value, ndmin=1)
    return array.astype(type.dtype, copy=False) if array.dtype.kind == type.dtype.kind else array
