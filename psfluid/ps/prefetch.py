"""Finding out which rows a batch will read, before its step."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from psfluid.ir.program import ProgramDesc
from psfluid.kernels.device import to_host
from psfluid.kernels.index import IdSet, flat_ids
from psfluid.ops.definition import definition
from psfluid.ops.values import plain
from psfluid.passes.lower import lower
from psfluid.passes.prune import has_effects, needed, with_ops
from psfluid.passes.split.flat import Flat, downstream
from psfluid.passes.split.joins import is_random
from psfluid.runtime.keys import Keys
from psfluid.runtime.place import HostOnly
from psfluid.runtime.runner import Runner
from psfluid.runtime.scope import Scope


class Prefetch:
    """Runs the part of a Program that computes ids from the feeds alone. Any other ids need a pull of their own."""

    def __init__(self, program: ProgramDesc, tables: Collection[str]) -> None:
        flat = Flat(program)
        state = [name for name, var in flat.vars.items() if var.persistable]
        unknown = downstream(flat.ops, state, lambda op: is_random(flat, op) or has_effects(program, op))
        self._ids: dict[str, dict[str, None]] = defaultdict(dict)
        for op in flat.ops:
            for table_slot, ids_slot in definition(op.type).looks_up.items():
                (table,), (ids,) = op.inputs.get(table_slot, ("",)), op.inputs.get(ids_slot, ("",))
                if table in tables and ids and ids not in unknown and flat.vars[ids].type.dtype.kind in "iu":
                    self._ids[table][ids] = None
        self._heights = {table: flat.vars[table].type.shape[0] for table in self._ids}
        self._names = list({name: None for names in self._ids.values() for name in names})
        ops = needed(flat.ops, self._names)
        self._feeds = [name for name in [*lower(ops).inputs, *self._names] if flat.vars[name] in flat.feeds]
        self._feeds = list(dict.fromkeys(self._feeds))
        self._runner = Runner(with_ops(flat.program, ops, self._names), self._feeds, self._names, HostOnly())

    def __call__(self, feeds: Sequence[Mapping[str, Any]]) -> dict[str, IdSet]:
        """The distinct ids that these batches read of each table."""
        # A batch that lacks a feed is left for its step to refuse.
        batches = [self._run(feed) for feed in feeds if self._ids and all(name in feed for name in self._feeds)]
        wanted = {}
        for table, names in self._ids.items() if batches else ():
            parts = [batch[name] for batch in batches for name in names]
            ids, height = parts[0] if len(parts) == 1 else np.concatenate(parts), self._heights[table]
            # So is an id beyond the table, since the lookup's error names the user's line.
            if height is not None and len(ids) and ids.view(np.uint64).max() >= height:
                ids = ids[ids.view(np.uint64) < height]
            wanted[table] = IdSet.of(ids)
        return wanted

    def _run(self, feed: Mapping[str, Any]) -> dict[str, np.ndarray]:
        values = self._runner(feed, Scope(), Keys())
        return {name: flat_ids(to_host(plain(value))) for name, value in zip(self._names, values, strict=True)}
