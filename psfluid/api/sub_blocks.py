"""Pointing layers at a sub-block, and at the block around it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from psfluid.api.program import Block, default_main_program
from psfluid.api.variable import Variable
from psfluid.ir.types import BOOL
from psfluid.passes.blocks import close


def current_block() -> Block:
    """The block that layers add to."""
    return default_main_program().current_block()


def parent_of(block: Block) -> Block:
    """The block around `block`."""
    return block.program.block(block.parent_idx)


@contextlib.contextmanager
def adding_to(block: Block) -> Iterator[Block]:
    """Layers add to `block` inside the `with`."""
    program = block.program
    old, program.current_block_idx = program.current_block_idx, block.idx
    try:
        yield block
    finally:
        program.current_block_idx = old


def new_block() -> Block:
    """An empty block inside the current one."""
    program = default_main_program()
    return program.block(program.ir.add_block(program.current_block().desc).idx)


@contextlib.contextmanager
def sub_block(type: str, condition: Variable) -> Iterator[Block]:
    """Layers inside the `with` make up the body of a `while` or a `conditional_block`."""
    with adding_to(new_block()) as body:
        yield body
    close(parent_of(body).builder(type), type, body.desc, condition.desc)


def variable(value: Any, what: str) -> Variable:
    """`value`, if it is a Variable."""
    if not isinstance(value, Variable):
        raise TypeError(f"{what} must be a Variable, not {type(value).__name__}")
    return value


def predicate(value: Any, what: str) -> Variable:
    """`value`, if it is a Variable that can hold one bool."""
    found = variable(value, what).desc.type
    if found.dtype != BOOL or any(dim not in (1, None) for dim in found.shape):
        raise TypeError(f"{what} must be one bool, but {value.name!r} is {found}")
    return value
