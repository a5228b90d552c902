"""Recurrent networks whose step is written as a block."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from psfluid.api.layer import emit
from psfluid.api.program import Block
from psfluid.api.sub_blocks import adding_to, new_block, parent_of, variable
from psfluid.api.variable import Variable
from psfluid.ir.types import INT64
from psfluid.ops.shapes import shaped
from psfluid.passes.blocks import close_recurrent, close_steps

__all__ = ["DynamicRNN", "StaticRNN"]


class _Recurrence:
    """A block that runs once for each time step, with memories that pass from one step to the next."""

    def __init__(self, name: str | None = None) -> None:
        self._body: Block | None = None  # set while it is being written
        self._memories: dict[str, tuple[Variable, Variable]] = {}  # the variable outside, and the step's
        self._updates: dict[str, Variable] = {}
        self._outputs: list[Variable] = []
        self._results: list[Variable] | None = None

    @contextlib.contextmanager
    def _block(self) -> Iterator[None]:
        if self._body is not None or self._results is not None:
            raise ValueError(f"a {type(self).__name__} has only one block")
        with adding_to(new_block()) as body:
            self._body = body
            try:
                yield
            finally:
                self._body = None
        self._results = self._close(body)

    def _close(self, body: Block) -> list[Variable]:
        raise NotImplementedError

    def _inside(self, method: str) -> Block:
        if self._body is None:
            raise ValueError(f"{type(self).__name__}.{method} must be called inside its block")
        return self._body

    def _outside(self, method: str) -> AbstractContextManager[Block]:
        return adding_to(parent_of(self._inside(method)))

    def _update(self, memory: Variable, value: Variable) -> None:
        self._inside("update_memory")
        if variable(memory, "the memory").name not in self._memories:
            raise ValueError(f"{memory.name!r} is not a memory of this {type(self).__name__}")
        self._updates[memory.name] = emit("assign", value)

    def output(self, *outputs: Variable) -> None:
        """Collect these variables over the steps."""
        self._inside("output")
        self._outputs += [emit("assign", output) for output in outputs]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What was collected: a Variable, or a list if there are several outputs."""
        if self._results is None:
            raise ValueError(f"a {type(self).__name__} must be called after its block")
        if not self._results:
            raise ValueError(f"the {type(self).__name__} has no output")
        return self._results[0] if len(self._results) == 1 else list(self._results)


class StaticRNN(_Recurrence):
    """Steps through the first axis of its inputs, and stacks its outputs along theirs."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self._inputs: dict[str, tuple[Variable, Variable]] = {}  # the whole tensor, and the step's slice
        self.last_memories: list[Variable] = []  # their values after the last step

    def step(self) -> AbstractContextManager[None]:
        """The block of one step."""
        return self._block()

    def step_input(self, x: Variable) -> Variable:
        """This step's slice of `x`."""
        body, whole = self._inside("step_input"), variable(x, "the step input").desc.type
        lengths = {whole.shape[0], *(other.desc.type.shape[0] for other, _ in self._inputs.values())} - {None}
        if len(lengths) > 1:
            raise ValueError(f"the step inputs must be equally long, not {' and '.join(map(str, lengths))}")
        part = body.var(body.builder("step_input").temporary(shaped(whole, whole.shape[1:], lod_level=0)).name)
        self._inputs[part.name] = x, part
        return part

    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        batch_ref: Variable | None = None,
        init_value: float = 0.0,
        init_batch_dim_idx: int = 0,
        ref_batch_dim_idx: int = 1,
    ) -> Variable:
        """What the last step left, starting with `init` or a constant. A step input as `batch_ref` means all of it."""
        body = self._inside("memory")
        if init is None:
            if shape is None or batch_ref is None:
                raise ValueError("a memory needs init, or else shape and batch_ref")
            like = self._inputs.get(variable(batch_ref, "batch_ref").name, [batch_ref])[0]
            axes: dict[str, Any] = {"input_dim_idx": ref_batch_dim_idx, "output_dim_idx": init_batch_dim_idx}
            with self._outside("memory"):
                init = emit(
                    "fill_constant_batch_size_like", like, shape=shape, dtype=like.dtype, value=init_value, **axes
                )
        first = variable(init, "init")
        memory = body.var(body.builder("memory").temporary(first.desc.type).name)
        self._memories[memory.name] = first, memory
        return memory

    def update_memory(self, mem: Variable, var: Variable) -> None:
        """The next step sees `var` as `mem`."""
        self._update(mem, var)

    def step_output(self, o: Variable) -> None:
        """Collect `o` over the steps."""
        self.output(o)

    def _close(self, body: Block) -> list[Variable]:
        if not self._inputs:
            raise ValueError("a StaticRNN needs a step_input")
        inputs = [(whole.desc, part.desc) for whole, part in self._inputs.values()]
        memories = [
            (first.desc, own.desc, self._updates.get(own.name, own).desc) for first, own in self._memories.values()
        ]
        outer, outputs = parent_of(body), [output.desc for output in self._outputs]
        stacked, last = close_recurrent(outer.builder("static_rnn"), body.desc, inputs, memories, outputs)
        self.last_memories = [emit("assign", outer.var(var.name)) for var in last]
        return [outer.var(var.name) for var in stacked]


class DynamicRNN(_Recurrence):
    """Steps through sequences of different lengths. A step's batch has those that are still going, longest first."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.lod_rank_table: Variable | None = None

    def block(self) -> AbstractContextManager[None]:
        """The block of one step."""
        self.step_idx: Variable = emit("fill_constant", dtype=INT64)
        return self._block()

    def step_input(self, x: Variable, level: int = 0) -> Variable:
        """This step's item of each sequence at `level` of `x`."""
        with self._outside("step_input"):
            if self.lod_rank_table is None:
                self.lod_rank_table = emit("lod_rank_table", x, level=level)
            steps = emit("lod_tensor_to_array", x, self.lod_rank_table)
        return emit("read_from_array", steps, self.step_idx)

    def static_input(self, x: Variable) -> Variable:
        """The row or sequence of `x` that belongs to each sequence in this step's batch."""
        with self._outside("static_input"):
            ordered = emit("reorder_lod_tensor_by_rank", x, self._table("static_input"))
        return emit("shrink_rnn_memory", ordered, self.lod_rank_table, self.step_idx)

    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        value: float = 0.0,
        need_reorder: bool = False,
        dtype: Any = "float32",
    ) -> Variable:
        """What the last step left, starting with `init` or with rows of `shape` that hold `value`.

        The rows of `init` are taken as sorted by length, unless `need_reorder` says that they are in the input's order.
        """
        with self._outside("memory"):
            table = self._table("memory")
            if init is not None:
                state = emit("reorder_lod_tensor_by_rank", init, table) if need_reorder else emit("assign", init)
            elif shape is not None:
                batch = emit("rank_table_order", table)
                state = emit("fill_constant_batch_size_like", batch, shape=[-1, *shape], dtype=dtype, value=value)
            else:
                raise ValueError("a memory needs init or shape")
        memory = emit("shrink_rnn_memory", state, table, self.step_idx)
        self._memories[memory.name] = state, memory
        return memory

    def update_memory(self, ex_mem: Variable, new_mem: Variable) -> None:
        """The next step sees `new_mem` as `ex_mem`."""
        self._update(ex_mem, new_mem)

    def _table(self, purpose: str) -> Variable:
        if self.lod_rank_table is None:
            raise ValueError(f"DynamicRNN.step_input must come before {purpose}")
        return self.lod_rank_table

    def _close(self, body: Block) -> list[Variable]:
        outer, table = parent_of(body), self._table("the end of the block")
        memories = [(self._memories[name][0].desc, update.desc) for name, update in self._updates.items()]
        steps, outputs = emit("max_sequence_len", table).desc, [output.desc for output in self._outputs]
        arrays = close_steps(outer.builder("dynamic_rnn"), body.desc, self.step_idx.desc, steps, memories, outputs)
        return [
            emit(
                "array_to_lod_tensor",
                outer.var(array.name),
                table,
                row_shape=[dim or 0 for dim in array.type.shape[1:]],
                dtype=array.type.dtype,
                lod_level=array.type.lod_level,
            )
            for array in arrays
        ]
