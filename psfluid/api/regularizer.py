"""Weight decay, which an optimizer adds to a gradient after clipping it."""

from typing import ClassVar

from psfluid.api.variable import Variable


class WeightDecayRegularizer:
    """A penalty on the size of the weights. On a hash table or with `lazy_mode`, it reaches only the touched rows."""

    l1: ClassVar[bool]

    def __init__(self, regularization_coeff: float = 0.0) -> None:
        self._regularization_coeff = float(regularization_coeff)

    def added_to(self, gradient: Variable, parameter: Variable, lazy_mode: bool) -> Variable:
        """`gradient`, plus that of the penalty on `parameter`."""
        if not self._regularization_coeff:
            return gradient
        attrs = {"coeff": self._regularization_coeff, "l1": self.l1, "lazy_mode": lazy_mode}
        block = gradient.block.program.current_block()
        return block.var(block.builder("weight_decay").emit("weight_decay", gradient, parameter, **attrs).name)


class L1Decay(WeightDecayRegularizer):
    """The penalty `regularization_coeff * |w|`."""

    l1 = True


class L2Decay(WeightDecayRegularizer):
    """The penalty `regularization_coeff * w**2 / 2`."""

    l1 = False


L1DecayRegularizer, L2DecayRegularizer = L1Decay, L2Decay
