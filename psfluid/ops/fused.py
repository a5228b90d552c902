"""The operator that stands for a chain of elementwise ones on a GPU."""

from collections.abc import Callable
from typing import Any

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import VarType
from psfluid.kernels.cuda_fusion import Kernel
from psfluid.ops.definition import Op, operator
from psfluid.ops.values import copied, with_lod_of


@operator("fused", ("X*",), ("Out*",))
class Fused(Op):
    """Several operators in one launch. `psfluid.passes.fusion` makes it, as a block is compiled.

    The kernel assumes that the inputs' open lengths agree. Where they do not, the operators run one by one: then they
    broadcast, or the one that cannot says so.
    """

    sequences = ("X",)
    differentiable = False
    together: Kernel
    one_by_one: Callable[..., list[Any]]
    types: tuple[VarType, ...]
    lod_sources: tuple[int | None, ...]  # for each output, the input whose LoD it keeps

    def infer(self, x: list[VarType]) -> tuple[VarType, ...]:
        return self.types

    def kernel(self, x: list[LoDTensor], *, like: Array) -> list[Any]:
        arrays = [tensor.data for tensor in x]
        results = self.together(arrays, like) or copied(self.one_by_one(*arrays))  # some of which may be views
        pairs = zip(results, self.lod_sources, strict=True)
        return [result if source is None else with_lod_of(x[source], result) for result, source in pairs]
