"""The split for geo mode: trainers run the whole Program on their own copies, and servers average the changes."""

from psfluid.ir.program import OpDesc, ProgramDesc, Role, VarDesc
from psfluid.ir.types import Kind, VarType
from psfluid.ops.definition import definition
from psfluid.passes.split.flat import Flat
from psfluid.passes.split.layout import is_sparse_lookup, uses
from psfluid.passes.split.plan import Merge, Split, declared_merge, refusal
from psfluid.passes.split.sides import count_examples

CHANGE = "@CHANGE"


def split_geo(program: ProgramDesc, loss: str) -> Split:
    """Divide a training Program for geo mode. The change to the state `name` is pushed as `name + CHANGE`."""
    flat = Flat(program)
    ops = list(program.main.ops)
    if not any(op.role is Role.OPTIMIZE for op in ops):
        raise ValueError("the Program trains nothing: call an optimizer's minimize(loss) first")
    examples = count_examples(flat, ops)
    state = {name: flat.vars[name] for op in ops for name in op.reads + op.writes if flat.vars[name].persistable}
    read = uses(program, ops)
    families = tuple(family for name in state if (family := _family(name, state, read)))
    by_row = {name for family in families for name in family}
    writers = flat.made_by
    server_ops: list[OpDesc] = []
    b, pushed = flat.builder(server_ops), {}
    for name, final in flat.finals.items():
        type, change = state[name].type, name + CHANGE
        if type.dtype.kind == "b" or type.lod_level or type.kind not in (Kind.TENSOR, Kind.TABLE):
            raise refusal(flat.program, writers[final], f"it writes {name}, and only numbers can be merged")
        flat.vars[change] = VarDesc(
            change, VarType(type.shape, type.dtype, kind=Kind.ROWS if name in by_row else Kind.TENSOR)
        )
        # A step of gradient descent at a rate of -1 adds rows to any kind of table.
        if name in by_row:
            b.append(
                "sgd",
                {"Param": name, "Grad": change, "LearningRate": b.emit("fill_constant", value=-1.0)},
                {"Out": name},
                {},
            )
        else:
            b.append("elementwise_add", {"X": name, "Y": change}, {"Out": name}, {})
        counts = not type.is_float and writers[final].role is not Role.OPTIMIZE
        merge = declared_merge(flat.program, writers[final], final) or (Merge.SUM if counts else Merge.MEAN)
        if counts and definition(writers[final].type).ages:  # each trainer has replaced the same counts in a window
            merge = Merge.MEAN
        pushed[change] = Merge.ROW_MEAN if name in by_row else merge
    return Split(
        trainer=flat.with_ops(ops),
        server=flat.with_ops(server_ops),
        pushed=pushed,
        loss=loss,
        loss_merge=Merge.MEAN,
        weight="",
        examples=examples,
        state=state,
        changing=frozenset(flat.finals),
        served=tuple(name for name in state if name not in by_row),
        tables=tuple(name for name in state if name in by_row),
        by_row=frozenset(by_row | {name + CHANGE for name in by_row}),
        families=families,
    )


def _family(name: str, state: dict[str, VarDesc], read: dict[str, list[tuple[OpDesc, str]]]) -> tuple[str, ...]:
    """A table and its optimizer state, if everything that uses them can make do with some of their rows."""
    if state[name].type.size == 1 or not any(is_sparse_lookup(*use) for use in read[name]):
        return ()
    updates = [op for op, slot in read[name] if slot in definition(op.type).consumes]
    columns = [column for op in updates for slot in definition(op.type).consumes for column in op.inputs.get(slot, ())]
    family = tuple(dict.fromkeys([name, *columns]))
    by_row = all(_takes_rows(op, slot) for column in family for op, slot in read[column])
    return family if by_row or state[name].type.kind is Kind.TABLE else ()


def _takes_rows(op: OpDesc, slot: str) -> bool:
    return slot in definition(op.type).consumes or is_sparse_lookup(op, slot)
