"""How parameters start. Each initializer adds the operators that fill one to the startup Program."""

import math
from typing import Any

import numpy as np

from psfluid.api.program import Block
from psfluid.api.variable import Variable


class Initializer:
    """A subclass says which operator fills a variable."""

    def operator(self, var: Variable) -> tuple[str, dict[str, Any]]:
        """The type of the operator, and its attributes other than shape and dtype."""
        raise NotImplementedError

    def __call__(self, var: Variable, block: Block, beside: Variable | None = None) -> None:
        type, attrs = self.operator(var)
        block.append_op(type, {"Beside": beside}, {"Out": var}, {"shape": var.shape, "dtype": var.dtype, **attrs})


class Constant(Initializer):
    """One value everywhere."""

    def __init__(self, value: float = 0.0, force_cpu: bool = False) -> None:
        self.value = value

    def operator(self, var: Variable) -> tuple[str, dict[str, Any]]:
        return "fill_constant", {"value": self.value}


class Uniform(Initializer):
    """Uniform between `low` and `high`, but for `diag_num` elements that are `diag_val`, with `diag_step` between."""

    def __init__(
        self,
        low: float = -1.0,
        high: float = 1.0,
        seed: int = 0,
        diag_num: int = 0,
        diag_step: int = 0,
        diag_val: float = 1.0,
    ) -> None:
        if min(diag_num, diag_step) < 0:
            raise ValueError(f"diag_num ({diag_num}) and diag_step ({diag_step}) cannot be negative")
        if high < low:
            raise ValueError(f"low ({low}) is above high ({high})")
        self.low, self.high, self.seed = low, high, seed
        self.diagonal, self.diag_val = np.arange(diag_num) * (diag_step + 1), diag_val

    def __call__(self, var: Variable, block: Block, beside: Variable | None = None) -> None:
        super().__call__(var, block, beside)
        if len(self.diagonal):
            if self.diagonal[-1] >= (var.desc.type.size or 0):
                raise ValueError(f"the diagonal does not fit in {var.name!r}, which is {var.desc.type}")
            b = block.builder(var.name)
            values = b.emit("fill_constant", shape=self.diagonal.shape, dtype=var.dtype, value=self.diag_val)
            flat = b.emit("reshape", var, shape=[-1])
            flat = b.emit("scatter", flat, b.emit("assign_value", values=self.diagonal), values)
            b.append("reshape", {"X": flat}, {"Out": var}, {"shape": var.shape})

    def operator(self, var: Variable) -> tuple[str, dict[str, Any]]:
        return "uniform_random", {"min": float(self.low), "max": float(self.high), "seed": self.seed}


class Normal(Initializer):
    """Normal, with mean `loc` and deviation `scale`."""

    type = "gaussian_random"

    def __init__(self, loc: float = 0.0, scale: float = 1.0, seed: int = 0) -> None:
        self.loc, self.scale, self.seed = loc, scale, seed

    def operator(self, var: Variable) -> tuple[str, dict[str, Any]]:
        return self.type, {"mean": float(self.loc), "std": float(self.scale), "seed": self.seed}


class TruncatedNormal(Normal):
    """Normal, but never more than two deviations from the mean."""

    type = "truncated_gaussian_random"


class Xavier(Initializer):
    """Variance 2 / (fan_in + fan_out): Glorot and Bengio, 2010."""

    def __init__(self, uniform: bool = True, fan_in: int | None = None, fan_out: int | None = None, seed: int = 0):
        self.uniform, self.fan_in, self.fan_out, self.seed = uniform, fan_in, fan_out, seed

    def operator(self, var: Variable) -> tuple[str, dict[str, Any]]:
        if len(var.shape) <= 2:
            fan_in, fan_out = var.shape[0], var.shape[-1]
        else:  # a filter: [out, in, *window]
            fan_in, fan_out = (channels * math.prod(var.shape[2:]) for channels in var.shape[1::-1])
        fan_in = fan_in if self.fan_in is None else self.fan_in
        fan_out = fan_out if self.fan_out is None else self.fan_out
        if fan_in < 0:
            raise ValueError(f"the hash table {var.name!r} has no fan-in: give fan_in, or use Uniform or Normal")
        std = math.sqrt(2 / (fan_in + fan_out))
        limit = std * math.sqrt(3)
        return (Uniform(-limit, limit, self.seed) if self.uniform else Normal(0, std, self.seed)).operator(var)


class MSRA(Xavier):
    """Variance 2 / fan_in: He and others, 2015."""

    def __init__(self, uniform: bool = True, fan_in: int | None = None, seed: int = 0) -> None:
        super().__init__(uniform, fan_in, 0, seed)


class NumpyArrayInitializer(Initializer):
    """The values of an array."""

    def __init__(self, value: np.ndarray) -> None:
        self.value = np.asarray(value)

    def __call__(self, var: Variable, block: Block, beside: Variable | None = None) -> None:
        if self.value.size != var.desc.type.size:
            raise ValueError(f"{var.name!r} is {var.desc.type}, but its initializer has shape {list(self.value.shape)}")
        values = self.value.astype(var.dtype, order="C").reshape(var.shape)
        block.append_op("assign_value", {}, {"Out": var}, {"values": values})


ConstantInitializer, UniformInitializer, NormalInitializer = Constant, Uniform, Normal
TruncatedNormalInitializer, XavierInitializer, MSRAInitializer = TruncatedNormal, Xavier, MSRA
