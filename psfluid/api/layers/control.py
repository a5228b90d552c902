"""Branches and loops."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from psfluid.api import nested
from psfluid.api.layer import emit
from psfluid.api.program import Block
from psfluid.api.sub_blocks import adding_to, current_block, parent_of, predicate, sub_block, variable
from psfluid.api.variable import Parameter, Variable
from psfluid.ir.types import BOOL, Kind, VarType

__all__ = ["IfElse", "Switch", "While", "case", "cond", "switch_case", "while_loop"]

Branch = Callable[[], Any]


class While:
    """Layers inside `with While(cond).block():` run again and again, until they set `cond` to false."""

    def __init__(self, cond: Variable, is_test: bool = False, name: str | None = None) -> None:
        # Steps are kept only where a gradient reads them, so `is_test` has nothing to save.
        self.cond_var = predicate(cond, "the condition of While")

    def block(self) -> AbstractContextManager[Block]:
        """The loop's body."""
        return sub_block("while", self.cond_var)


def while_loop(
    cond: Callable[..., Variable],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    is_test: bool = False,
    name: str | None = None,
) -> Any:
    """While `cond(*loop_vars)` holds, set `loop_vars` to `body(*loop_vars)`. Returns their last values.

    As in Fluid, the variables that are given take those values too, unless they are parameters.
    """
    if not callable(cond) or not callable(body) or not isinstance(loop_vars, list | tuple):
        raise TypeError("while_loop takes two functions and a list of loop variables")
    if not loop_vars:
        raise ValueError("while_loop needs at least one loop variable")
    carried: dict[str, Variable] = {}
    for var in nested.flatten(loop_vars):
        is_shared = isinstance(variable(var, "a loop variable"), Parameter) or var.name in carried
        own = emit("assign", var) if is_shared else var
        carried[own.name] = own
    state = nested.pack_as(loop_vars, carried.values())
    running = emit("assign", predicate(cond(*state), "the result of cond"))
    with sub_block("while", running):
        updated = body(*nested.pack_as(loop_vars, carried.values()))  # it may change the lists that it is given
        updated = updated if isinstance(updated, list | tuple) else [updated]
        nested.require_alike(state, updated, "loop_vars and the result of body")
        # Every new value is read before any is assigned, since the body may return its arguments in another order.
        news = [variable(new, "a result of body") for new in nested.flatten(updated)]
        news = [emit("assign", new) if new.name in carried else new for new in news]
        for var, new in zip(carried.values(), news, strict=True):
            emit("assign", new, out=var)
        emit("assign", predicate(cond(*state), "the result of cond"), out=running)
    return nested.map_structure(lambda var: var if var.desc.type.kind is Kind.ARRAY else emit("assign", var), state)


class Switch:
    """Of the blocks `with switch.case(condition):` and `with switch.default():`, the first that applies runs."""

    def __init__(self, name: str | None = None) -> None:
        self._is_open = False
        self._undecided: Variable | None = None  # whether no case so far applies

    def __enter__(self) -> "Switch":
        self._is_open = True
        return self

    def __exit__(self, *error: object) -> None:
        self._is_open = False

    def case(self, condition: Variable) -> AbstractContextManager[Block]:
        """A block that runs if `condition` holds and no earlier one did."""
        if not self._is_open:
            raise ValueError("Switch.case must be called inside `with Switch() as switch:`")
        chosen, failed = predicate(condition, "the condition"), emit("logical_not", condition)
        if self._undecided is not None:
            chosen, failed = (emit("logical_and", self._undecided, flag) for flag in (chosen, failed))
        self._undecided = failed
        return sub_block("conditional_block", chosen)

    def default(self) -> AbstractContextManager[Block]:
        """A block that runs if no case did."""
        if self._undecided is None:
            raise ValueError("Switch.default must come after at least one case")
        return sub_block("conditional_block", self._undecided)


def _passed_out(values: Sequence[Any], outs: Sequence[Variable] | None = None) -> Sequence[Variable]:
    """Assign values of the current block to `outs`, or to new variables of the block around it."""
    outer, values = parent_of(current_block()), [variable(value, "the result of a branch") for value in values]
    if outs is None:
        kinds = (VarType((), value.dtype, kind=value.desc.type.kind) for value in values)
        outs = [outer.var(outer.builder("branch").temporary(kind).name) for kind in kinds]
    return [emit("assign", value, out=out) for value, out in zip(values, outs, strict=True)]


def _first_that_holds(pairs: Sequence[tuple[Variable, Branch]], default: Branch) -> Any:
    if not all(map(callable, (*(branch for _, branch in pairs), default))):
        raise TypeError("each branch must be a function that takes no arguments")
    if not pairs:
        return default()
    # A branch may overwrite a condition, and that must not change which one is taken.
    conditions = [emit("assign", predicate(condition, "the condition")) for condition, _ in pairs]
    first, outs = None, None
    with Switch() as switch:
        for condition, branch in zip([*conditions, None], [*(branch for _, branch in pairs), default], strict=True):
            with switch.default() if condition is None else switch.case(condition):
                result = branch()
                first = result if outs is None else first
                nested.require_alike(first, result, "the results of the branches")
                outs = _passed_out([leaf for leaf in nested.flatten(result) if leaf is not None], outs)
    rest = iter(outs or ())
    return nested.map_structure(lambda leaf: None if leaf is None else emit("assign", next(rest)), first)


def cond(pred: Variable, true_fn: Branch | None = None, false_fn: Branch | None = None, name: str | None = None) -> Any:
    """What `true_fn()` returns if `pred` holds, and otherwise what `false_fn()` does. Only that one's layers run."""
    true_fn, false_fn = ((lambda: None) if branch is None else branch for branch in (true_fn, false_fn))
    return _first_that_holds([(pred, true_fn)], false_fn)


def case(
    pred_fn_pairs: Sequence[tuple[Variable, Branch]], default: Branch | None = None, name: str | None = None
) -> Any:
    """What the function of the first true predicate returns, or else `default`, or else the last function."""
    if not isinstance(pred_fn_pairs, list | tuple) or not all(map(_is_pair, pred_fn_pairs)):
        raise TypeError("pred_fn_pairs must be a list of (predicate, function) tuples")
    if default is not None:
        return _first_that_holds(pred_fn_pairs, default)
    if not pred_fn_pairs:
        raise ValueError("there is no branch and no default")
    predicate(pred_fn_pairs[-1][0], "the condition")
    return _first_that_holds(pred_fn_pairs[:-1], pred_fn_pairs[-1][1])


def switch_case(branch_index: Variable, branch_fns: Any, default: Branch | None = None, name: str | None = None) -> Any:
    """What the function numbered `branch_index` returns, or else `default`, or else the one with the largest number.

    `branch_fns` is a dict, a list of (number, function) tuples, or a list of functions.
    """
    if variable(branch_index, "branch_index").dtype.kind not in "iu":
        raise TypeError(f"branch_index must be an integer, not {branch_index.dtype}")
    pairs = list(branch_fns.items() if isinstance(branch_fns, Mapping) else branch_fns)
    pairs = list(enumerate(pairs)) if all(map(callable, pairs)) else pairs
    if not all(_is_pair(pair) and isinstance(pair[0], int) for pair in pairs):
        raise TypeError("branch_fns must hold functions, or (integer, function) tuples")
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"the numbers of the branches must differ, but they are {[number for number, _ in pairs]}")
    if default is None and pairs:
        *pairs, (_, default) = sorted(pairs)
    index = emit("cast", branch_index, out_dtype="int64")
    # Fluid builds the last branch first, which decides the names of the parameters.
    numbered = [(emit("fill_constant", dtype="int64", value=number), branch) for number, branch in reversed(pairs)]
    return case([(emit("equal", index, number), branch) for number, branch in numbered], default)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2


class IfElse:
    """Sends the rows for which `cond` holds through one block, and the others through another. Calling it joins them.

    Each block runs even if it gets no rows.
    """

    def __init__(self, cond: Variable, name: str | None = None) -> None:
        self.cond = variable(cond, "the condition of IfElse")
        self._side: bool | None = None
        self._parts: dict[str, tuple[Variable, Variable]] = {}
        self._outputs: dict[bool, list[Variable]] = {True: [], False: []}

    def true_block(self) -> AbstractContextManager[None]:
        """The block for the rows where the condition holds."""
        return self._block(True)

    def false_block(self) -> AbstractContextManager[None]:
        """The block for the other rows."""
        return self._block(False)

    @contextlib.contextmanager
    def _block(self, side: bool) -> Iterator[None]:
        if self._side is not None:
            raise ValueError("the blocks of one IfElse cannot be inside each other")
        with sub_block("conditional_block", emit("fill_constant", dtype=BOOL, value=1)) as self._body:
            self._side = side
            try:
                yield
            finally:
                self._side = None
        if not self._outputs[side]:
            raise ValueError("a block of IfElse must call output")

    def _current_side(self, method: str) -> bool:
        if self._side is None:
            raise ValueError(f"IfElse.{method} must be called inside true_block or false_block")
        return self._side

    def input(self, x: Variable) -> Variable:
        """The rows of `x` that this block gets."""
        side = self._current_side("input")
        if variable(x, "the input").name not in self._parts:
            with adding_to(parent_of(self._body)):
                self._parts[x.name] = emit("split_lod_tensor", x, self.cond)
        return self._parts[x.name][not side]

    def output(self, *outs: Variable) -> None:
        """Add results of this block."""
        self._outputs[self._current_side("output")] += _passed_out(outs)

    def __call__(self) -> list[Variable]:
        """Each output with its rows back in their order, or if there is only one block, just that block's rows."""
        true, false = self._outputs[True], self._outputs[False]
        if self._side is not None or not (true or false):
            raise ValueError("IfElse must be called after its blocks")
        if not (true and false):
            return [emit("assign", out) for out in true or false]
        nested.require_alike(true, false, "the outputs of the two blocks")
        return [emit("merge_lod_tensor", *pair, self.cond) for pair in zip(true, false, strict=True)]
