"""Dividing a test Program so that what it computes over many batches is what it would compute over all at once."""

from collections.abc import Iterable
from dataclasses import dataclass

from psfluid.ir.program import OpDesc, ProgramDesc
from psfluid.passes.prune import needed, with_ops
from psfluid.passes.split.batch import mean_weight, removes_batch
from psfluid.passes.split.flat import Flat, downstream
from psfluid.passes.split.joins import unjoined
from psfluid.passes.split.sides import count_examples


@dataclass(frozen=True)
class Totals:
    """`batch` runs on each batch, and its totals are merged. `tail` then turns them into the results."""

    batch: ProgramDesc
    weights: dict[str, str]  # for each total, the variable that weights a mean, or "" for a sum
    tail: ProgramDesc
    # The value that stands for each variable that was asked for, which may be both.
    columns: dict[str, str]
    numbers: dict[str, str]


def split_totals(program: ProgramDesc, numbers: Iterable[str], columns: Iterable[str]) -> Totals:
    """`numbers` are to be merged; one that has a value for each example, by its mean. `columns` are only computed.

    A number that is not a function of sums and means alone, such as an accuracy, is averaged over the examples.
    """
    flat = Flat(program)
    ops, values = list(flat.ops), {name: flat.latest.get(name, name) for name in columns}
    b, kept = flat.builder(ops), list(values.values())
    results = {name: flat.latest.get(name, name) for name in numbers}
    for name, value in results.items():
        if flat.vars[value].type.size != 1:
            results[name] = b.emit("mean", b.emit("cast", value, out_dtype="float64")).name
    own = unjoined(flat, ops).own
    weights: dict[str, str] = {}
    tail: set[OpDesc] = set()
    for value in results.values():
        ancestors = needed(ops, [value])
        totals = [op for op in ancestors if removes_batch(flat, op, own)]
        merged = [name for op in totals for name in op.writes]
        rest = needed([op for op in ancestors if op not in totals], [value])
        nested = not downstream(ancestors, merged).isdisjoint(name for op in totals for name in op.reads)
        if nested or value in unjoined(flat, rest).own:
            weights[value] = count_examples(flat, ops, among=needed(ops, [value]))
            continue
        tail.update(rest)
        for op in totals:
            weights[op.writes[0]] = mean_weight(flat, b, op)
    wanted = [*kept, *weights, *filter(None, weights.values())]
    return Totals(
        with_ops(flat.program, needed(ops, wanted), wanted),
        weights,
        with_ops(flat.program, [op for op in ops if op in tail], [*weights, *results.values()]),
        values,
        results,
    )
