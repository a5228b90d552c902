"""Making one read of the lookups that a line makes in a table, as a model does that has a variable for each slot."""

from collections.abc import Sequence
from dataclasses import replace

from psfluid.ir.program import OpDesc
from psfluid.ops.definition import definition
from psfluid.ops.lookup import Lookup

_FEWEST = 3  # joining the ids and parting the rows costs about as much as two lookups


def merged_lookups(ops: Sequence[OpDesc]) -> list[OpDesc]:
    """Single-assignment `ops`, in which a lookup has joined an earlier one like it, if its ids are known by then."""
    groups: list[list[OpDesc]] = []
    made_in: dict[str, int] = {}
    latest: dict[tuple, int] = {}
    for op in ops:
        at = len(groups)
        if issubclass(definition(op.type), Lookup):
            kind = op.type, op.inputs["W"], op.attrs.get("padding_idx"), op.device, op.origin
            if kind not in latest or made_in.get(op.inputs["Ids"][0], -1) >= latest[kind]:
                latest[kind] = at
            at = latest[kind]
        if at == len(groups):
            groups.append([])
        groups[at].append(op)
        made_in.update(dict.fromkeys(op.writes, at))
    return [op for group in groups for op in (group if len(group) < _FEWEST else [_as_one(group)])]


def _as_one(group: list[OpDesc]) -> OpDesc:
    first = group[0]
    return replace(
        first,
        type="lookups",
        inputs={"Ids": tuple(op.inputs["Ids"][0] for op in group), "W": first.inputs["W"]},
        outputs={"Out": tuple(op.writes[0] for op in group)},
        attrs={"each": first.type, "padding_idx": first.attrs.get("padding_idx", -1)},
    )
