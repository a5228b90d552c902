"""`fluid.average`: running means of fetched values."""

from typing import Any

import numpy as np

__all__ = ["WeightedAverage"]


class WeightedAverage:
    """The weighted mean of the numbers or arrays that were added since the last `reset`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.numerator: Any = None
        self.denominator: Any = None

    def add(self, value: Any, weight: Any) -> None:
        numeric = int | float | np.number | np.ndarray
        if not isinstance(value, numeric) or not isinstance(weight, numeric) or np.size(weight) != 1:
            raise ValueError(f"add takes a number or an array, and a number as its weight, not {value!r}, {weight!r}")
        total, weights = (0, 0) if self.denominator is None else (self.numerator, self.denominator)
        self.numerator, self.denominator = total + value * weight, weights + weight

    def eval(self) -> Any:
        if self.denominator is None:
            raise ValueError("there is nothing to average: call add first")
        return self.numerator / self.denominator
