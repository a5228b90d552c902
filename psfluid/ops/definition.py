"""What an operator is. Passes and the compiler ask its definition, and keep no lists of names.

    @operator("sequence_sum")
    class SequenceSum(Op):
        '''Add up the rows of each innermost sequence.'''

        sequences = ("X",)
        pad_value: float = 0.0  # annotated fields are attributes

        def infer(self, x: VarType) -> VarType: ...
        def kernel(self, x: LoDTensor) -> LoDTensor: ...
        def backward(self, x: LoDTensor, d_out: Array) -> Array: ...

`infer` and `kernel` take one argument per input slot, and return one value per output slot (a tuple, if there are
several). A slot written "X*" holds a list, and one written "Bias?" may be None. `infer` returns None for an output that
is whatever the Program declares. An output keeps the first input's LoD if `infer` gives it a LoD level and it has as
many rows. A kernel never writes to its inputs, unless it `consumes` them.

A kernel asks for more with keyword-only parameters:

- `like`: an array on the operator's device, for NumPy's `like=`.
- `key`: a 64-bit random key, new for each operator, step, trainer and call.
- `needs`: for each output slot, whether anything uses it.
- `into`: the first input if nothing else needs it, for the kernel to overwrite and return; otherwise None.
- `rooms`: for each output slot, None, or an array of the output's shape and dtype that the caller would like it in.

An attribute that names a sub-block reaches the kernel as a function from the block's arguments to its results.

The gradient is either `grad`, which emits ordinary operators, or `backward`, a kernel that becomes the operator
`<type>_grad`. `backward` names what it wants of the inputs, outputs and output gradients (`x`, `out`, `d_out`), and
returns a value for each input slot that is not in `no_grad`. The gradient of an unused output is None.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, get_origin

import numpy as np

from psfluid.ir.program import Arguments, BlockRef
from psfluid.ir.types import as_dtype

if TYPE_CHECKING:
    from psfluid.ops.builder import Builder

REGISTRY: dict[str, "type[Op]"] = {}
_EXTRAS = ("like", "key", "needs", "into", "rooms")


class Slot(NamedTuple):
    """A named input or output."""

    name: str
    many: bool = False
    optional: bool = False

    @classmethod
    def parse(cls, text: str) -> "Slot":
        return cls(text.rstrip("*?"), text.endswith("*"), text.endswith(("*", "?")))

    @property
    def argument(self) -> str:
        """The slot's name as a kernel's parameter."""
        return re.sub(r"(?<=.)([A-Z])", r"_\1", self.name).lower()


class Op:
    """The base of every operator. An instance holds one call's attributes."""

    type: ClassVar[str]
    inputs: ClassVar[tuple[Slot, ...]]
    outputs: ClassVar[tuple[Slot, ...]]
    attributes: ClassVar[dict[str, Any]] = {}  # the annotated fields of the class and its bases
    extras: ClassVar[frozenset[str]]  # the kernel's keyword-only parameters

    # How values reach the kernel. By default it gets bare, dense arrays on its device.
    sequences: ClassVar[tuple[str, ...]] = ()  # slots that come as a LoDTensor; the kernel then sets its outputs' LoD
    raw: ClassVar[tuple[str, ...]] = ()  # slots that come as they are: SelectedRows, tables, arrays, LoDTensors
    blends: ClassVar[tuple[str, ...]] = ()  # raw slots that may come as a `Blend`: a sum that is yet to be taken
    on_host: ClassVar[bool] = False  # the kernel works on NumPy's own arrays, whatever the device
    host_inputs: ClassVar[tuple[str, ...]] = ()  # slots that come as NumPy's own arrays, whatever the device
    measures: ClassVar[tuple[str, ...]] = ()  # slots of which it reads only shape and LoD, on any device
    relays: ClassVar[bool] = False  # its output is its input, so unless it is placed it leaves that where it is

    # What the compiler may assume.
    # An output may share memory with an attribute, another output, and any input or only those in these slots.
    aliases: ClassVar[bool | tuple[str, ...]] = False
    consumes: ClassVar[tuple[str, ...]] = ()  # slots that the kernel updates in place and returns
    effects: ClassVar[bool] = False  # it runs even if nothing uses its outputs
    traceable: ClassVar[bool] = True  # its kernels read only inputs and attributes, so one trace serves every step

    # What differentiation may assume.
    differentiable: ClassVar[bool] = True
    no_grad: ClassVar[tuple[str, ...]] = ()  # slots that no gradient passes through, inputs or outputs

    # What distribution may assume.
    pointwise: ClassVar[bool] = False  # on inputs of one shape or one element, it can run on any slice by itself
    total: ClassVar[str] = ""  # "sum" or "mean": its output is that over some axes of its first input
    looks_up: ClassVar[Mapping[str, str]] = {}  # for a slot that may hold any `Table`, the slot with the ids it reads
    merges: ClassVar[Mapping[str, str]] = {}  # for an output that is state: "mean" of trainers', or "sum" of changes
    # The slots that hold the batch, if even an empty one changes that state: that change counts only once a step.
    ages: ClassVar[tuple[str, ...]] = ()

    infer: Callable[..., Any]
    kernel: Callable[..., Any]
    backward: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        own = inspect.get_annotations(cls)
        cls.attributes = {**cls.attributes, **{n: t for n, t in own.items() if ClassVar not in (t, get_origin(t))}}

    def __init__(self, **attrs: Any) -> None:
        if unknown := attrs.keys() - self.attributes.keys():
            known = ", ".join(self.attributes) or "none"
            raise ValueError(f"{self.type} has no attribute {', '.join(sorted(unknown))}; it has {known}")
        for name, annotation in self.attributes.items():
            if name in attrs:
                setattr(self, name, as_dtype(attrs[name]) if annotation is np.dtype else _plain(attrs[name]))
            elif not hasattr(self, name):
                raise ValueError(f"{self.type} needs the attribute {name}")

    def grad(self, *args: Any, **kwargs: Any) -> Any:
        """Given a Builder, the inputs, the outputs and their gradients, emit the gradient of each input slot."""
        return _emit_backward(self, *args)

    def grad_of_backward(self, b: "Builder", *values: Any) -> Any:
        """The `grad` of the operator `<type>_grad`, which is what gives second derivatives."""
        raise NotImplementedError(f"psfluid has no gradient for {self.type}, which is itself a gradient")

    @property
    def attrs(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.attributes}


OpClass = TypeVar("OpClass", bound=type[Op])


def operator(
    type: str, inputs: Sequence[str] = ("X",), outputs: Sequence[str] = ("Out",)
) -> Callable[[OpClass], OpClass]:
    """Register a subclass of `Op` under the name `type`, and its `backward` as `<type>_grad`."""

    def register(cls: OpClass) -> OpClass:
        if type in REGISTRY:
            raise ValueError(f"an operator named {type} is already registered")
        cls.type, cls.inputs, cls.outputs = type, tuple(map(Slot.parse, inputs)), tuple(map(Slot.parse, outputs))
        cls.extras = frozenset(_parameters(cls.kernel, inspect.Parameter.KEYWORD_ONLY))
        _check_definition(cls)
        if hasattr(cls, "backward"):
            REGISTRY[f"{type}_grad"] = _gradient_operator(cls)
        REGISTRY[type] = cls
        return cls

    return register


def definition(type: str) -> "type[Op]":
    """The class of the operator named `type`."""
    if type not in REGISTRY:
        raise ValueError(f"psfluid has no operator named {type!r}")
    return REGISTRY[type]


def instantiate(type: str, attrs: Mapping[str, Any]) -> Op:
    """The operator with these attributes, and defaults for the others."""
    return definition(type)(**attrs)


def pack(slots: Sequence[Slot], arguments: Arguments, value: Callable[[str], Any]) -> list[Any]:
    """One item per slot, as `infer`, `kernel` and `grad` take them: a list, a value or None."""
    groups = ([value(name) for name in arguments.get(slot.name, ())] for slot in slots)
    return [group if slot.many else group[0] if group else None for slot, group in zip(slots, groups, strict=True)]


def unpack(slots: Sequence[Slot], returned: Any) -> Iterator[tuple[Slot, list[Any]]]:
    """Each slot with the list of its values, from what `infer`, `kernel` or `grad` returned."""
    for slot, item in zip(slots, [returned] if len(slots) == 1 else returned or [None] * len(slots), strict=True):
        yield slot, [] if item is None else list(item) if slot.many else [item]


def require(condition: Any, problem: str) -> None:
    """State a rule. The caller adds the operator, its inputs and the user's line."""
    if not condition:
        raise ValueError(problem)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple) and not isinstance(value, BlockRef):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _parameters(method: Callable[..., Any], kind: Any = inspect.Parameter.POSITIONAL_OR_KEYWORD) -> list[str]:
    return [name for name, p in inspect.signature(method).parameters.items() if p.kind is kind and name != "self"]


def _check_definition(cls: type[Op]) -> None:
    slots = [slot.name for slot in cls.inputs + cls.outputs]
    named = {*cls.sequences, *cls.raw, *cls.consumes, *cls.no_grad, *cls.looks_up, *cls.merges, *cls.ages}
    named.update(cls.measures, cls.blends)
    rules = {
        "slots are CamelCase": all(re.fullmatch(r"[A-Z][A-Za-z0-9]*", slot) for slot in slots),
        "no two slots have the same name": len(set(slots)) == len(slots),
        "attributes are snake_case": all(re.fullmatch(r"[a-z][a-z0-9_]*", name) for name in cls.attributes),
        "an only output is named Out": len(cls.outputs) != 1 or cls.outputs[0].name == "Out",
        f"its declarations name only its slots, not {sorted(named - set(slots))}": named <= set(slots),
        f"a kernel asks only for {', '.join(_EXTRAS)}": cls.extras.issubset(_EXTRAS),
        "it has `grad` or `backward`, or says `differentiable = False`": (
            not cls.differentiable or not cls.inputs or hasattr(cls, "backward") or cls.grad is not Op.grad
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise TypeError(f"the operator {cls.type} breaks the rule that {rule}")


def _gradient_slot(slot: Slot) -> Slot:
    return Slot("D" + slot.name, slot.many, optional=True)


def _offered(cls: type[Op]) -> list[Slot]:
    """What a gradient can be computed from, in the order in which `grad` takes it."""
    return [*cls.inputs, *cls.outputs, *map(_gradient_slot, cls.outputs)]


def _gradient_operator(cls: type[Op]) -> type[Op]:
    """The operator whose kernel is `cls.backward`."""
    offered = {slot.argument: slot for slot in _offered(cls)}
    wanted = _parameters(cls.backward)
    if unknown := set(wanted) - offered.keys():
        raise TypeError(f"{cls.type}'s backward asks for {sorted(unknown)}, but can have only {list(offered)}")
    results = [_gradient_slot(slot) for slot in cls.inputs if slot.name not in cls.no_grad]
    members = {
        "type": f"{cls.type}_grad",
        "inputs": tuple(offered[name] for name in wanted),
        "outputs": tuple(results if len(results) > 1 else [results[0]._replace(name="Out")]),
        "infer": lambda self, *types: None,
        "kernel": cls.backward,
        "extras": frozenset(_parameters(cls.backward, inspect.Parameter.KEYWORD_ONLY)),
        "differentiable": True,  # so that a second derivative is refused, not dropped
        "grad": cls.grad_of_backward,
        "raw": (*cls.raw, *(_gradient_slot(slot).name for slot in cls.outputs if slot.name in cls.raw)),
        "aliases": bool(cls.aliases),
        "effects": False,
        "consumes": (),
        "no_grad": (),
        "pointwise": False,
        "total": "",
        "merges": {},
        "ages": (),
        "__module__": cls.__module__,
        "__doc__": f"The gradient of {cls.type}.",
    }
    return type(f"{cls.__name__}Grad", (cls,), members)


def _emit_backward(op: Op, b: "Builder", *values: Any) -> Any:
    gradient = definition(f"{op.type}_grad")
    by_slot = {slot.name: value for slot, value in zip(_offered(type(op)), values, strict=True)}

    def declare(var: Any) -> Any:
        return var and b.temporary(b.gradient_type(var.type))

    made = {
        slot.name: list(map(declare, by_slot[slot.name])) if slot.many else declare(by_slot[slot.name])
        for slot in op.inputs
        if slot.name not in op.no_grad
    }
    outputs = {slot.name: value for slot, value in zip(gradient.outputs, made.values(), strict=True)}
    b.append(gradient.type, {slot.name: by_slot[slot.name] for slot in gradient.inputs}, outputs, op.attrs)
    gradients = tuple(made.get(slot.name) for slot in op.inputs)
    return gradients if len(gradients) > 1 else gradients[0]
