"""The second derivatives of operators that are linear in each of their inputs."""

from typing import Any

from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, instantiate


class Multilinear(Op):
    """Out is linear in its one input, or in each of its two. `backward` takes those, and then `d_out`."""

    def grad_of_backward(self, b: Builder, *values: Any) -> tuple[Var | None, ...]:
        forward = instantiate(self.type.removesuffix("_grad"), self.attrs)
        count = len(forward.inputs)
        inputs, d_out, pushes = values[:count], values[count], values[-count:]
        d_inputs: list[Var | None] = [None] * count
        terms = []
        # What flows back through one input's gradient is <d_out, Out>, with the push in that input's place.
        for i, push in enumerate(pushes):
            if push is not None:
                swapped = (*inputs[:i], push, *inputs[i + 1 :])
                terms.append(b.emit(forward.type, *swapped, **self.attrs))
                if count == 2:
                    d_inputs[1 - i] = forward.grad(b, *swapped, terms[-1], d_out)[1 - i]
        return *d_inputs, terms[0] if len(terms) == 1 else b.emit("sum", terms)
