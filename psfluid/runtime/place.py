"""Where tensors live and operators run."""

from dataclasses import dataclass

import numpy as np

from psfluid.ir.tensors import Array


@dataclass(frozen=True)
class Place:
    """A device. All that psfluid needs of one is an array on it, since NumPy dispatches on arguments."""

    @property
    def like(self) -> Array:
        """An empty array on this device."""
        raise NotImplementedError


@dataclass(frozen=True)
class CPUPlace(Place):
    """The host's processors and memory."""

    @property
    def like(self) -> Array:
        return np.empty(0)
