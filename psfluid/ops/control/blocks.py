"""Running a sub-block: `while` any number of times, `conditional_block` at most once, and their one gradient."""

from typing import Any, ClassVar, NoReturn

import numpy as np

from psfluid.ir.arrays import TensorArray
from psfluid.ir.tensors import Array, SelectedRows
from psfluid.ir.types import BOOL, FLOAT32, Kind, VarType
from psfluid.kernels.device import move, select, to_host
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.values import plain
from psfluid.tables.table import Table

TAPE = VarType((), FLOAT32, kind=Kind.OPAQUE)
"""The type of the step scopes. Floats, so that what is computed from them is seen to depend on the inputs."""


class NoValue:
    """What a variable holds until a sub-block writes it."""

    _PROBLEM = "the variable has no value: it is written only in a branch or loop that has not run"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self._PROBLEM)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(self._PROBLEM)


@operator("no_value", ())
class DeclareNoValue(Op):
    """The first value of a variable that only sub-blocks write."""

    aliases = True

    def infer(self) -> None:
        return None

    def kernel(self) -> NoValue:
        return NoValue()


def scalar(value: Any, what: str) -> Any:
    """The one number in a tensor, on the host."""
    array = value if type(value) is np.ndarray else to_host(plain(value))
    if array.size != 1:
        raise ValueError(f"{what} must have one element, not {array.size}")
    return array.item()


class Repeat(Op):
    """Run `sub_block` while Condition holds. It takes Init and X, and returns the next Init, the last of which is Out.

    Whatever else it returns is kept for backward, a list for each step, in StepScopes. Types depend on the sub-block,
    so `psfluid.passes.types` infers them, and `psfluid.passes.backward` emits the gradient.
    """

    loops: ClassVar[bool]
    raw = ("Init", "X")
    no_grad = ("Condition",)
    aliases = True
    sub_block: Any

    def infer(self, condition: VarType, init: list[VarType], x: list[VarType]) -> None:
        require(condition.dtype == BOOL, f"Condition must be a bool, not {condition.dtype}")

    def kernel(self, condition: Array, init: list[Any], x: list[Any], *, needs: tuple[bool, ...]) -> tuple[list, list]:
        body, count, steps = self.sub_block, len(init), []
        while scalar(condition, "the condition"):
            results = body(*init, *x)
            init = results[:count]
            if needs[1]:
                steps.append(results[count:])
            if not self.loops:
                break
            condition = init[0]
        return init, steps

    def grad(self, *args: Any) -> NoReturn:
        raise NotImplementedError(f"the gradient of {self.type} needs its sub-block: use append_gradients")


@operator("while", ("Condition", "Init*", "X*"), ("Out*", "StepScopes"))
class While(Repeat):
    """After each step, the first carried value is the condition."""

    loops = True


@operator("conditional_block", ("Condition", "Init*", "X*"), ("Out*", "StepScopes"))
class ConditionalBlock(Repeat):
    """One step if Condition holds, and otherwise none."""

    loops = False


def zero_gradient(value: Any, like: Array, sparse: bool = False) -> Any:
    """The gradient of a value that nothing has used."""
    if isinstance(value, TensorArray):
        return TensorArray()
    if isinstance(value, NoValue):
        return np.zeros(0, FLOAT32, like=like)
    if isinstance(value, Table):
        return SelectedRows(np.zeros(0, np.int64), np.zeros((0, value.dim), value.dtype, like=like), value.height)
    data = plain(value)
    if sparse:
        return SelectedRows(np.zeros(0, np.int64), np.zeros((0, *data.shape[1:]), data.dtype, like=like), len(data))
    return np.zeros(data.shape, data.dtype, like=like)


@operator("zero_grad")
class ZeroGrad(Op):
    """The gradient of an X that nothing has used, whatever kind of value it is."""

    raw = ("X",)
    differentiable = False

    def infer(self, x: VarType) -> VarType:
        return VarType(x.shape, x.dtype, kind={Kind.TABLE: Kind.ROWS, Kind.ROWS: Kind.TENSOR}.get(x.kind, x.kind))

    def kernel(self, x: Any, *, like: Array) -> Any:
        return zero_gradient(x, like)


class _Total:
    """The sum over the steps of one input's gradient. Sparse terms are joined once, at the end."""

    def __init__(self, sparse: bool) -> None:
        self.sparse, self.owned = sparse, False
        self.terms: list[Any] = []

    def add(self, term: Any) -> None:
        if self.sparse or not self.terms:
            self.terms.append(term if self.sparse else plain(term))
        elif isinstance(term, TensorArray):
            self.terms[0] = self.terms[0].merged(term, lambda a, b: select(a) + move(b, a))
        elif self.owned:
            self.terms[0] += move(plain(term), select(self.terms[0]))
        else:
            self.terms[0], self.owned = select(self.terms[0]) + move(plain(term), self.terms[0]), True

    def result(self, x: Any, like: Array) -> Any:
        terms = self.terms
        if len(terms) < 2:
            return terms[0] if terms else zero_gradient(x, like, self.sparse)
        rows, values = np.concatenate([t.rows for t in terms]), np.concatenate([select(t.values) for t in terms])
        return SelectedRows(rows, values, terms[0].height)


class FinalGradient(Op):
    """A part of a gradient that cannot itself be differentiated."""

    def grad(self, *args: Any) -> NoReturn:
        raise NotImplementedError("psfluid has no second derivatives through branches, loops and tensor arrays")


@operator("block_grad", ("StepScopes", "DOut*", "X*"), ("DInit*", "DX*"))
class BlockGrad(FinalGradient):
    """Run `sub_block` for each step of a `while` or `conditional_block`, the last one first.

    It takes DOut, X and the step's values at the positions `saved`. It returns the next DOut, the last of which is
    DInit, and then one term of each DX. Those belong to the first of X, and `sparse` says which are SelectedRows.
    """

    raw = ("StepScopes", "DOut", "X")
    aliases = True
    sub_block: Any
    saved: tuple[int, ...] = ()
    sparse: tuple[bool, ...] = ()

    def infer(self, steps: VarType, d_out: list[VarType], x: list[VarType]) -> None:
        return None

    def kernel(self, steps: list[list], d_out: list[Any], x: list[Any], *, like: Array) -> tuple[list, list]:
        body, count, totals = self.sub_block, len(d_out), [_Total(sparse) for sparse in self.sparse]
        for step in reversed(steps):
            results = body(*d_out, *x, *[step[position] for position in self.saved])
            d_out = results[:count]
            for total, term in zip(totals, results[count:], strict=True):
                total.add(term)
        return list(map(plain, d_out)), [total.result(value, like) for total, value in zip(totals, x, strict=False)]
