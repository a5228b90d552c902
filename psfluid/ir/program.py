"""A Program as plain data: nested blocks of operators over variables."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from operator import attrgetter
from typing import Any, NamedTuple

from psfluid.ir.types import VarType

Arguments = Mapping[str, tuple[str, ...]]
"""The names of the variables in each slot. A slot that is not used has no entry."""


class Role(IntEnum):
    """The phase of a training step that an operator belongs to, numbered as Fluid's `op_role`."""

    FORWARD = 0
    BACKWARD = 1
    OPTIMIZE = 2
    SCHEDULE = 16


class Origin(NamedTuple):
    """The line of the user's code that made an operator. Derived operators inherit it."""

    file: str
    line: int


class BlockRef(NamedTuple):
    """An attribute that names a sub-block."""

    idx: int


@dataclass(slots=True)
class ParameterInfo:
    """What makes a persistable variable a parameter."""

    trainable: bool = True
    optimize_attr: dict[str, float] = field(default_factory=lambda: {"learning_rate": 1.0})  # a factor on the rate


@dataclass(slots=True)
class VarDesc:
    """A variable's declaration."""

    name: str
    type: VarType
    persistable: bool = False  # lives in the Scope, from run to run
    stop_gradient: bool = False
    is_data: bool = False
    check_feed: bool = False  # a feed must have the declared dtype and shape
    parameter: ParameterInfo | None = None
    gradient_of: str = ""  # the parameter whose raw gradient this is; trainers' values meet here
    device: str = ""  # where it lives, if it is state; see `psfluid.ir.devices`

    def copy(self) -> "VarDesc":
        info = self.parameter
        twin = VarDesc(*_VAR_FIELDS(self))  # several times as fast as `replace`, and every pass copies its Program
        twin.parameter = info and ParameterInfo(info.trainable, dict(info.optimize_attr))
        return twin


_VAR_FIELDS = attrgetter(*(each.name for each in fields(VarDesc)))


@dataclass(frozen=True, slots=True, eq=False)
class OpDesc:
    """One call of an operator. It lists everything that it reads and writes, for its sub-blocks too."""

    type: str
    inputs: Arguments
    outputs: Arguments
    attrs: Mapping[str, Any] = field(default_factory=dict)
    role: Role = Role.FORWARD
    origin: Origin | None = None
    device: str = ""  # where it runs; see `psfluid.ir.devices`

    @property
    def reads(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]

    @property
    def writes(self) -> list[str]:
        return [name for names in self.outputs.values() for name in names]

    @property
    def blocks(self) -> list[int]:
        return [value.idx for value in self.attrs.values() if isinstance(value, BlockRef)]

    def renamed(self, read: Callable[[str], str], write: Callable[[str], str]) -> "OpDesc":
        """The same call on other variables. All inputs are renamed before any output."""
        inputs = {slot: tuple(map(read, names)) for slot, names in self.inputs.items()}
        outputs = {slot: tuple(map(write, names)) for slot, names in self.outputs.items()}
        return OpDesc(self.type, inputs, outputs, self.attrs, self.role, self.origin, self.device)


@dataclass(slots=True, eq=False)
class BlockDesc:
    """Operators in order. A variable may be written more than once.

    A sub-block is a function: the operator that owns it binds `arguments` by position and receives the last values
    of `results`. Names may be those of an enclosing block's variables, which then give them their types.
    """

    idx: int
    parent_idx: int = -1
    vars: dict[str, VarDesc] = field(default_factory=dict)
    ops: list[OpDesc] = field(default_factory=list)
    arguments: tuple[str, ...] = ()
    results: tuple[str, ...] = ()


@dataclass(eq=False)
class ProgramDesc:
    """Blocks, of which the first is the one that runs."""

    blocks: list[BlockDesc] = field(default_factory=lambda: [BlockDesc(0)])
    random_seed: int = 0  # 0: different numbers on every run
    revision: int = 0  # whoever changes the Program raises this, which retires its compiled code

    @property
    def main(self) -> BlockDesc:
        return self.blocks[0]

    def add_block(self, parent: BlockDesc) -> BlockDesc:
        self.blocks.append(BlockDesc(len(self.blocks), parent.idx))
        return self.blocks[-1]

    def enclosing(self, block: BlockDesc) -> Iterator[BlockDesc]:
        """`block`, then each block around it."""
        yield block
        while block.parent_idx >= 0:
            block = self.blocks[block.parent_idx]
            yield block

    def find_var(self, block: BlockDesc, name: str) -> VarDesc | None:
        """The variable that `name` means inside `block`."""
        return next((outer.vars[name] for outer in self.enclosing(block) if name in outer.vars), None)

    def var(self, block: BlockDesc, name: str) -> VarDesc:
        found = block.vars.get(name) or self.find_var(block, name)
        if found is None:
            raise ValueError(f"the Program has no variable named {name!r} in block {block.idx}")
        return found

    def walk(self, op: OpDesc) -> Iterator[OpDesc]:
        """`op`, then every operator of its sub-blocks."""
        yield op
        for idx in op.blocks:
            for inner in self.blocks[idx].ops:
                yield from self.walk(inner)

    def copy(self) -> "ProgramDesc":
        """A Program that can be changed without changing this one."""
        blocks = [
            replace(block, vars={name: var.copy() for name, var in block.vars.items()}, ops=list(block.ops))
            for block in self.blocks
        ]
        return ProgramDesc(blocks, self.random_seed)
