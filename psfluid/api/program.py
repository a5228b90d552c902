"""Programs, blocks and operators as users see them, and the default Programs that layers add to."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from psfluid.api import unique_name
from psfluid.api.variable import Parameter, Variable
from psfluid.ir import serialize
from psfluid.ir.devices import checked_device
from psfluid.ir.dot import to_dot
from psfluid.ir.program import BlockDesc, BlockRef, OpDesc, Origin, ParameterInfo, ProgramDesc, Role, VarDesc
from psfluid.ir.text import format_block, format_op, format_program
from psfluid.ir.types import Kind, VarType, as_dtype, as_shape
from psfluid.ops.builder import Builder, by_name
from psfluid.ops.definition import instantiate
from psfluid.passes import models
from psfluid.passes.fluid_format import written_by_hand
from psfluid.passes.fluid_names import Site
from psfluid.passes.prune import for_test as without_training

_API = f"{Path(__file__).parent}{os.sep}"

guarded_device = ContextVar("guarded_device", default="")
"""The device of the innermost `device_guard`, for the operators and state that are declared now."""


def user_line() -> Origin | None:
    """The nearest line on the stack that is not psfluid's API or a `with` statement's machinery."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith((_API, contextlib.__file__)):
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno) if frame else None


class Operator:
    """One call in a block."""

    def __init__(self, block: "Block", desc: OpDesc) -> None:
        self.block, self.desc, self.type = block, desc, desc.type
        self.input_names, self.output_names = list(desc.inputs), list(desc.outputs)
        self.input_arg_names, self.output_arg_names = desc.reads, desc.writes
        self.attr_names = list(desc.attrs)

    @property
    def idx(self) -> int:
        """Its position in its block."""
        return [op is self.desc for op in self.block.desc.ops].index(True)

    def input(self, name: str) -> list[str]:
        """The names of the variables in an input slot."""
        return list(self.desc.inputs.get(name, ()))

    def output(self, name: str) -> list[str]:
        """The names of the variables in an output slot."""
        return list(self.desc.outputs.get(name, ()))

    def has_attr(self, name: str) -> bool:
        return name in self.desc.attrs or name == "op_role"

    def attr(self, name: str) -> Any:
        if name == "op_role":
            return self.desc.role
        if name not in self.desc.attrs:
            raise ValueError(f"{self.type} has no attribute {name!r}")
        value = self.desc.attrs[name]
        if isinstance(value, BlockRef):
            return self.block.program.block(value.idx)
        return list(value) if isinstance(value, tuple) else value

    def all_attrs(self) -> dict[str, Any]:
        return {name: self.attr(name) for name in self.desc.attrs}

    def _set_attr(self, name: str, value: Any) -> None:
        ops, changed = self.block.desc.ops, instantiate(self.type, {**self.desc.attrs, name: value})
        index = ops.index(self.desc)
        self.desc = ops[index] = replace(self.desc, attrs=changed.attrs)
        self.block.program.ir.revision += 1

    def to_string(self, throw_on_error: bool = True) -> str:
        return format_op(self.desc)

    def __repr__(self) -> str:
        return self.to_string()


class Block:
    """Variables, and the operators that compute them, in order."""

    def __init__(self, program: "Program", desc: BlockDesc) -> None:
        self.program, self.desc, self.idx, self.parent_idx = program, desc, desc.idx, desc.parent_idx
        self._views: dict[str, Variable] = {}

    @property
    def vars(self) -> dict[str, Variable]:
        return {name: self.var(name) for name in self.desc.vars}

    @property
    def ops(self) -> list[Operator]:
        return [Operator(self, op) for op in self.desc.ops]

    def has_var(self, name: str) -> bool:
        return name in self.desc.vars

    def var(self, name: str) -> Variable:
        """This block's own variable of that name."""
        if name not in self.desc.vars:
            raise ValueError(f"block {self.idx} has no variable named {name!r}")
        desc = self.desc.vars[name]
        if name not in self._views or self._views[name].desc is not desc:
            self._views[name] = (Parameter if desc.parameter else Variable)(self, desc)
        return self._views[name]

    def _var_recursive(self, name: str) -> Variable:
        """The variable that `name` means here: this block's, or an enclosing one's."""
        if name in self.desc.vars or self.parent_idx < 0:
            return self.var(name)
        return self.program.block(self.parent_idx)._var_recursive(name)

    def all_parameters(self) -> list[Parameter]:
        return [var for var in self.vars.values() if isinstance(var, Parameter)]

    def iter_parameters(self) -> Iterator[Parameter]:
        return iter(self.all_parameters())

    def declare(self, desc: VarDesc) -> Variable:
        """Add a declaration, in place of any other of that name."""
        self.desc.vars[desc.name] = desc
        self.program.ir.revision += 1
        return self.var(desc.name)

    def create_var(
        self,
        name: str | None = None,
        shape: Sequence[int | None] = (),
        dtype: Any = "float32",
        lod_level: int | None = 0,
        persistable: bool = False,
        stop_gradient: bool = False,
        is_data: bool = False,
        need_check_feed: bool = False,
        type: Kind = Kind.TENSOR,
        initializer: Any = None,
    ) -> Variable:
        """Declare a variable, or return the one of that name. The operator that writes it gives it its shape."""
        name = name or unique_name.generate("_generated_var")
        declared = VarType(as_shape(shape or ()), as_dtype("float32" if dtype is None else dtype), lod_level or 0, type)
        if not self.has_var(name):
            self.declare(VarDesc(name, declared, bool(persistable), stop_gradient, is_data, need_check_feed))
        if initializer:
            initializer(self.var(name), self)
        return self.var(name)

    def create_parameter(
        self,
        shape: Sequence[int],
        dtype: Any,
        trainable: bool = True,
        optimize_attr: Mapping[str, float] | None = None,
        regularizer: Any = None,
        gradient_clip_attr: Any = None,
        do_model_average: bool | None = None,
        **options: Any,
    ) -> Variable:
        """Declare a parameter in this Program alone. `options` are those of `create_var`."""
        main = self.program.global_block()
        desc = main.create_var(shape=shape, dtype=dtype, **{**options, "persistable": True}).desc
        info = ParameterInfo(trainable, {"learning_rate": 1.0, **(optimize_attr or {})})
        parameter = main.declare(replace(desc, parameter=info))
        vars(parameter).update(
            regularizer=regularizer, gradient_clip_attr=gradient_clip_attr, do_model_average=do_model_average
        )
        return parameter

    def _clone_variable(self, var: Variable, force_persistable: bool = True) -> Variable:
        """Declare here a variable of another Program, so that both mean the same one of a Scope."""
        return self.declare(replace(var.desc, parameter=None, persistable=force_persistable or var.persistable))

    def builder(self, prefix: str = "") -> Builder:
        """A Builder for the end of this block, on behalf of the user's current line."""
        key = f"{prefix}.tmp" if prefix else "tmp"
        context = self.program.role, user_line(), guarded_device.get()
        return Builder(self.program.ir, self.desc, lambda: unique_name.generate(key), *context)

    def append_op(
        self,
        type: str,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
        stop_gradient: bool = False,  # Fluid reads it only in dygraph mode
    ) -> Operator:
        """Add an operator by hand, in psfluid's names or Fluid's. A slot holds a variable, its name, or a list."""
        attrs = {name: BlockRef(v.idx) if isinstance(v, Block) else v for name, v in (attrs or {}).items()}
        builder = self.builder(type)
        builder.role = Role(attrs.pop("op_role", builder.role))
        given = OpDesc(type, by_name(inputs or {}), by_name(outputs or {}), attrs)
        op = written_by_hand(given, Site(self.program.ir, self.desc))
        return Operator(self, builder.append(op.type, op.inputs, op.outputs, op.attrs))

    def _prepend_op(self, *args: Any, **kwargs: Any) -> Operator:
        """`append_op`, at the start of the block."""
        added = self.append_op(*args, **kwargs)
        self.desc.ops.insert(0, self.desc.ops.pop())
        return added

    def to_string(self, throw_on_error: bool = True, with_details: bool = False) -> str:
        return format_block(self.desc, with_details)

    def __repr__(self) -> str:
        return self.to_string()


class Program:
    """A model, or the code that initializes one: nested blocks of operators, which an Executor runs."""

    def __init__(self) -> None:
        self.ir = ProgramDesc()
        self.role = Role.FORWARD  # that of the operators that are added now
        self.startup: Program | None = None  # the one that was current when an optimizer was added
        self.readers: list[Any] = []  # the loaders that, once started, supply the feeds of a run
        self.loss = ""  # the variable whose gradient was last appended
        self.part: Any = None  # what it does in a cluster, once transpiled
        self.current_block_idx = 0
        self._blocks: dict[int, Block] = {}

    @classmethod
    def wrapping(cls, ir: ProgramDesc) -> "Program":
        program = cls()
        program.ir = ir
        return program

    @property
    def desc(self) -> "Program":
        """Itself, for `program.desc.serialize_to_string()`."""
        return self

    def serialize_to_string(self) -> bytes:
        return serialize.serialize(self.ir)

    @staticmethod
    def parse_from_string(binary_str: bytes) -> "Program":
        """The Program that psfluid or Fluid serialized. Its parameters are still parameters."""
        return Program.wrapping(models.parse(binary_str).program)

    @property
    def random_seed(self) -> int:
        """The seed of the random operators that have none of their own. With 0, every run differs."""
        return self.ir.random_seed

    @random_seed.setter
    def random_seed(self, seed: int) -> None:
        if not isinstance(seed, int):
            raise ValueError(f"random_seed must be an integer, not {seed!r}")
        self.ir.random_seed = seed

    def global_seed(self, seed: int = 0) -> None:
        """Set `random_seed`."""
        self.random_seed = seed

    @property
    def num_blocks(self) -> int:
        return len(self.ir.blocks)

    @property
    def blocks(self) -> list[Block]:
        return [self.block(index) for index in range(self.num_blocks)]

    def block(self, index: int) -> Block:
        desc = self.ir.blocks[index]
        if desc.idx not in self._blocks:
            self._blocks[desc.idx] = Block(self, desc)
        return self._blocks[desc.idx]

    def global_block(self) -> Block:
        return self.block(0)

    def current_block(self) -> Block:
        """The block that layers add to."""
        return self.block(self.current_block_idx)

    def list_vars(self) -> Iterator[Variable]:
        for block in self.blocks:
            yield from block.vars.values()

    def all_parameters(self) -> list[Parameter]:
        return self.global_block().all_parameters()

    def clone(self, for_test: bool = False) -> "Program":
        """An independent copy. With `for_test`, one that never trains, whenever it is taken."""
        copy = Program.wrapping(without_training(self.ir) if for_test else self.ir.copy())
        copy.startup, copy.readers = self.startup, list(self.readers)
        copy.loss, copy.part = ("", None) if for_test else (self.loss, self.part)
        for twin in copy.all_parameters():
            settings = vars(self.global_block().var(twin.name))
            vars(twin).update({key: value for key, value in settings.items() if key not in ("block", "desc")})
        return copy

    @contextlib.contextmanager
    def role_guard(self, role: Role) -> Iterator[None]:
        """Operators that are added inside the `with` have this role."""
        old, self.role = self.role, role
        try:
            yield
        finally:
            self.role = old

    def _lr_schedule_guard(self, is_with_opt: bool = False) -> contextlib.AbstractContextManager[None]:
        """Operators that are added inside the `with` compute a learning rate, which a clone for testing holds still."""
        return self.role_guard(Role.SCHEDULE)

    def _optimized_guard(self, param_and_grads: Any) -> contextlib.AbstractContextManager[None]:
        """Operators that are added inside the `with` belong to the update, and a clone for testing drops them."""
        return self.role_guard(Role.OPTIMIZE)

    def to_string(self, throw_on_error: bool = True, with_details: bool = False) -> str:
        return format_program(self.ir, with_details)

    def to_dot(self) -> str:
        """The Program as a graph, in the text that Graphviz's `dot` draws."""
        return to_dot(self.ir)

    def __repr__(self) -> str:
        return self.to_string()


_main, _startup = Program(), Program()


def default_main_program() -> Program:
    """The Program that layers add their operators to."""
    return _main


def default_startup_program() -> Program:
    """The Program that layers add their parameters' initializers to."""
    return _startup


@contextlib.contextmanager
def device_guard(device: str | None = None) -> Iterator[None]:
    """Put the layers inside the `with` on "cpu", "gpu" or "gpu:N", with their parameters, gradients and updates.

    None stands for the place of whoever runs the Program, as if there were no guard.
    """
    token = guarded_device.set(checked_device("" if device is None else device))
    try:
        yield
    finally:
        guarded_device.reset(token)


@contextlib.contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Make these the default Programs inside the `with`."""
    global _main, _startup
    if not isinstance(main_program, Program) or not isinstance(startup_program, Program | None):
        raise TypeError("program_guard takes Programs")
    old = _main, _startup
    _main, _startup = main_program, startup_program or _startup
    try:
        yield
    finally:
        _main, _startup = old
