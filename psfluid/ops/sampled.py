"""Losses over very many classes, which score each example against only a few rows of a table."""

import math
from typing import Any, ClassVar

import numpy as np

from psfluid.ir.tensors import Array, SelectedRows
from psfluid.ir.types import Dim, Kind, VarType, product
from psfluid.kernels.device import to_device, to_host
from psfluid.kernels.noise import random_fractions
from psfluid.kernels.rows import densified, take_rows
from psfluid.ops.activations import sigmoid
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.lookup import read_rows, within
from psfluid.ops.losses import log1p_exp
from psfluid.ops.shapes import agreed, floating, integral, same_dtype, shaped
from psfluid.ops.values import plain
from psfluid.tables.table import Table

SAMPLERS = ("uniform", "log_uniform", "custom_dist")
_OUTPUTS = ("Out", "Ids", "Rows", "Slopes")


def _height(table: Array | Table) -> int | None:
    return table.height if isinstance(table, Table) else len(plain(table))


def _read(table: Array | Table, ids: np.ndarray, like: Array) -> Array:
    ids = within(ids, _height(table))
    return read_rows(table, ids, like) if isinstance(table, Table) else take_rows(plain(table), ids)


class RowLoss(Op):
    """A sum of logistic losses, on the scores `X[n] @ W[id] + Bias[id]` of a few ids for each example n.

    W and Bias are read as embeddings are, so they may be in other processes. For the gradient it keeps the Ids (-1 for
    none), their Rows, and the Slopes of the loss in the scores.
    """

    raw = ("W", "Bias")
    looks_up: ClassVar = {"W": "Ids", "Bias": "Ids"}
    is_sparse: bool = False

    def types(self, x: VarType, w: VarType, bias: VarType | None, picks: Dim) -> tuple[VarType, ...]:
        same_dtype(floating(x), w, bias)
        require(x.rank == w.rank == 2, "X and W must be matrices")
        require(not bias or bias.shape == (w.shape[0], 1), "Bias must be a column with as many rows as W")
        shape, width = (x.shape[0], picks), agreed([x.shape[1], w.shape[1]], "the columns of X and W")
        ids = VarType(shape, np.dtype(np.int64))
        return shaped(x, (x.shape[0], 1)), ids, VarType((*shape, width), x.dtype), VarType(shape, x.dtype)

    def scores(self, x: Array, w: Any, bias: Any, ids: np.ndarray) -> tuple[Array, Array]:
        """The score and the row of each id."""
        require(len(ids) == len(x), f"there are {len(x)} examples but {len(ids)} labels")
        rows = _read(w, ids.reshape(-1), x).reshape(*ids.shape, x.shape[1])
        scores = np.einsum("nsd,nd->ns", rows, x)
        return scores if bias is None else scores + _read(bias, ids.reshape(-1), x).reshape(ids.shape), rows

    def grad(self, b: Builder, x: Var, w: Var, bias: Var | None, *others: Var) -> tuple[Var | None, ...]:
        _, ids, rows, slopes, d_out, *_ = others[len(self.inputs) - 3 :]
        gradients = b.emit("row_loss_grad", x, w, ids, rows, slopes, d_out, is_sparse=self.is_sparse)
        return *gradients, *[None] * (len(self.inputs) - 3)


@operator("row_loss_grad", ("X", "W", "Ids", "Rows", "Slopes", "DOut"), ("DX", "DW", "DBias"))
class RowLossGrad(Op):
    """The gradients of `nce` and `hierarchical_sigmoid`. With `is_sparse`, the tables' are just the rows read."""

    raw = ("W",)
    looks_up: ClassVar = {"W": "Ids"}
    is_sparse: bool = False

    def infer(self, x: VarType, w: VarType, *_: VarType) -> tuple[VarType, VarType, VarType]:
        kind = Kind.ROWS if self.is_sparse or w.kind is Kind.TABLE else Kind.TENSOR
        d_w = VarType(w.shape, w.dtype, kind=kind)
        return VarType(x.shape, x.dtype), d_w, shaped(d_w, (w.shape[0], 1))

    def kernel(
        self, x: Array, w: Array | Table, ids: Array, rows: Array, slopes: Array, d_out: Array, *, needs: tuple
    ) -> tuple[Any, ...]:
        flat, height, d_scores = to_host(ids).reshape(-1), _height(w), slopes * d_out
        real = np.flatnonzero(flat >= 0)
        d_bias = take_rows(d_scores.reshape(-1, 1), real)
        d_rows = take_rows(x, real // max(ids.shape[1], 1))
        d_rows *= d_bias
        tables = [SelectedRows(flat[real], values, height) for values in (d_rows, d_bias)]
        d_x = np.einsum("ns,nsd->nd", d_scores, rows) if needs[0] else None
        return d_x, *(tables if self.is_sparse or height is None else map(densified, tables))

    def grad(self, *_: Any) -> None:
        raise NotImplementedError("psfluid has no second derivative of nce or hierarchical_sigmoid")


_NCE_DATA = ("Label", "SampleWeight?", "CustomDistProbs?", "CustomDistAlias?", "CustomDistAliasProbs?")


@operator("nce", ("X", "W", "Bias?", *_NCE_DATA), _OUTPUTS)
class NoiseContrastive(RowLoss):
    """The cost of telling each example's labels from `num_neg_samples` random classes: Gutmann and Hyvärinen, 2010.

    A class's weight is `sigmoid(score)`, against the number of times that the noise is expected to draw it. `sampler`
    indexes SAMPLERS, and a custom distribution comes with its `alias_table`.
    """

    no_grad = (*(slot.rstrip("?") for slot in _NCE_DATA), *_OUTPUTS[1:])
    num_total_classes: int
    num_neg_samples: int = 10
    sampler: int = 0
    seed: int = 0

    def infer(
        self, x: VarType, w: VarType, bias: VarType | None, label: VarType, weight: VarType | None, *custom: VarType
    ) -> tuple[VarType, ...]:
        require(self.num_neg_samples > 0 and self.num_total_classes > 0, "it needs classes, and samples of them")
        require(SAMPLERS[self.sampler] != "custom_dist" or all(custom), "a custom distribution needs its alias table")
        same_dtype(x, weight)
        labels = product(integral(label, "Label").shape[1:])
        return self.types(x, w, bias, labels and labels + self.num_neg_samples)

    def noise(self, fractions: np.ndarray, alias: Array, cutoffs: Array) -> np.ndarray:
        """A class for each number in [0, 1)."""
        count = self.num_total_classes
        if SAMPLERS[self.sampler] == "log_uniform":
            return np.minimum(np.expm1(fractions * math.log1p(count)).astype(np.int64), count - 1)
        classes = (fractions * count).astype(np.int64)
        if SAMPLERS[self.sampler] == "uniform":
            return classes
        index = to_device(classes, alias)
        return np.where(fractions * count - classes < to_host(cutoffs[index]), classes, to_host(alias[index]))

    def chances(self, ids: Array, custom: Array, dtype: np.dtype) -> Array | float:
        """How likely the noise is to draw each class."""
        if SAMPLERS[self.sampler] == "log_uniform":
            return np.log1p(1 / (ids + 1).astype(dtype)) / math.log1p(self.num_total_classes)
        return 1 / self.num_total_classes if SAMPLERS[self.sampler] == "uniform" else custom[ids].astype(dtype)

    def kernel(
        self, x: Array, w: Any, bias: Any, label: Array, weight: Array | None, *custom: Array, key: int
    ) -> tuple[Array, ...]:
        labels = math.prod(label.shape[1:])
        drawn = self.noise(random_fractions(key, (len(label), self.num_neg_samples)), *custom[1:])
        picked = np.hstack([to_host(label).reshape(len(label), labels), drawn], dtype=np.int64)
        (scores, rows), ids = self.scores(x, w, bias, picked), to_device(picked, x)
        expected = np.maximum(self.chances(ids, custom[0], x.dtype) * self.num_neg_samples, np.finfo(x.dtype).tiny)
        # The log of the odds that a class is noise and not a label, negated for the noise: each should be low.
        against = np.log(expected).astype(x.dtype) + log1p_exp(-scores)
        against[:, labels:] *= -1
        costs, slopes = log1p_exp(against).sum(1, keepdims=True), sigmoid(against) * sigmoid(-scores)
        slopes[:, :labels] *= -1
        if weight is not None:
            costs, slopes = costs * weight.reshape(len(x), 1), slopes * weight.reshape(len(x), 1)
        return costs, ids, rows, slopes


def alias_table(chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Walker's table: draw a class i uniformly, keep it with chance `cutoffs[i]`, and otherwise take `alias[i]`."""
    mass = chances * len(chances)
    light, heavy = np.flatnonzero(mass < 1), np.flatnonzero(mass >= 1)
    alias, cutoffs = np.arange(len(mass)), np.ones(len(mass))
    if len(light) and len(heavy):
        # Lay what the light classes lack along what the heavy ones can spare. A lack is met whole by the class in
        # whose stretch it starts, and what that class overspends is made up by the next.
        lacks, spares = np.append(0, np.cumsum(1 - mass[light])), np.cumsum(mass[heavy] - 1)
        alias[light] = heavy[np.searchsorted(spares, lacks[:-1], "right").clip(max=len(heavy) - 1)]
        alias[heavy[:-1]], cutoffs[light] = heavy[1:], mass[light]
        cutoffs[heavy[:-1]] = 1 - (lacks[np.searchsorted(lacks, spares[:-1]).clip(max=len(light))] - spares[:-1])
    return alias.astype(np.int32), cutoffs.astype(np.float32)


@operator("hierarchical_sigmoid", ("X", "W", "Bias?", "Label", "PathTable?", "PathCode?"), _OUTPUTS)
class HierarchicalSigmoid(RowLoss):
    """The cost of each turn on the way to a class in a binary tree: Morin and Bengio, 2005.

    The tree is a complete one, unless PathTable lists each example's nodes, ending at any -1, and PathCode its turns.
    Scores are clipped to 40 either way. Each step by which a path is short of the longest costs a constant log(2).
    """

    no_grad = ("Label", "PathTable", "PathCode", *_OUTPUTS[1:])
    num_classes: int = 2

    def infer(
        self, x: VarType, w: VarType, bias: VarType | None, label: VarType, nodes: VarType | None, turns: VarType | None
    ) -> tuple[VarType, ...]:
        integral(label, "Label")
        if nodes and turns:
            require(integral(nodes, "PathTable").rank == turns.rank == 2, "PathTable and PathCode must be matrices")
            return self.types(x, w, bias, nodes.shape[1])
        require(not nodes and not turns, "PathTable and PathCode go together")
        require(self.num_classes >= 2, "a tree needs at least two classes")
        return self.types(x, w, bias, (self.num_classes - 1).bit_length())

    def path(self, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Nodes and turns, from the leaf up. Counted from 1, node i has the children 2i and 2i + 1."""
        if len(wrong := label[(label < 0) | (label >= self.num_classes)]):
            raise ValueError(f"the label {wrong[0]} is outside the {self.num_classes} classes")
        ancestors = (label[:, None] + self.num_classes) >> np.arange((self.num_classes - 1).bit_length())
        return (ancestors >> 1) - 1, ancestors & 1

    def kernel(
        self, x: Array, w: Any, bias: Any, label: Array, table: Array | None, code: Array | None
    ) -> tuple[Array, ...]:
        if table is None:
            nodes, turns = self.path(to_host(label).reshape(-1).astype(np.int64))
        else:
            nodes, turns = to_host(table).astype(np.int64), to_host(code) != 0
            require(nodes.shape == turns.shape, "PathTable and PathCode must have the same shape")
        on_path = np.logical_and.accumulate(nodes >= 0, 1)
        scores, rows = self.scores(x, w, bias, nodes * on_path)
        # 1 where a score should be low, -1 where it should be high, and 0 past the end of a path.
        signs = to_device((on_path * (1 - 2 * turns)).astype(x.dtype), x)
        against = np.clip(scores * signs, -40, 40)
        ids = to_device(np.where(on_path, nodes, -1), x)
        return log1p_exp(against).sum(1, keepdims=True), ids, rows, sigmoid(against) * signs
