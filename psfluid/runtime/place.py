"""Where tensors live and operators run."""

from dataclasses import dataclass

import numpy as np

from psfluid.ir.devices import HOST
from psfluid.ir.tensors import Array
from psfluid.runtime import cuda


@dataclass(frozen=True)
class Place:
    """A device. All that psfluid needs of one is an array on it, since NumPy dispatches on arguments."""

    @property
    def name(self) -> str:
        """What `device_guard` calls it."""
        raise NotImplementedError

    @property
    def like(self) -> Array:
        """An empty array on this device, or an error if there is no such device."""
        raise NotImplementedError

    def gpu(self, index: int | None) -> "Place":
        """The GPU that a Program which runs here means by "gpu:N", or by "gpu"."""
        return CUDAPlace(index or 0)

    def named(self, device: str) -> "Place":
        """The place that a Program which runs here means by `device`."""
        index = device.partition(":")[2]
        return self if not device else CPUPlace() if device == HOST else self.gpu(int(index) if index else None)


@dataclass(frozen=True)
class CPUPlace(Place):
    """The host's processors and memory."""

    @property
    def name(self) -> str:
        return HOST

    @property
    def like(self) -> Array:
        return np.empty(0)


@dataclass(frozen=True)
class HostOnly(CPUPlace):
    """The host, whatever device a Program names. Servers run here."""

    def gpu(self, index: int | None) -> Place:
        return self


@dataclass(frozen=True)
class CUDAPlace(Place):
    """A GPU, by its number among those that the process which computes can see. That may be a trainer elsewhere."""

    device_id: int = 0

    def __post_init__(self) -> None:
        if not np.issubdtype(type(self.device_id), np.integer) or self.device_id < 0:
            raise ValueError(f"a GPU's number is a whole number, not {self.device_id!r}")
        object.__setattr__(self, "device_id", int(self.device_id))

    @property
    def name(self) -> str:
        return f"gpu:{self.device_id}"

    @property
    def like(self) -> Array:
        return cuda.empty_on(self.device_id)

    def gpu(self, index: int | None) -> Place:
        return self if index is None else type(self)(index)
