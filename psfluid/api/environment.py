"""What scripts ask about their surroundings: devices and versions."""

import os
import re
from typing import Any, NoReturn

from psfluid.runtime.place import CPUPlace, Place

FLUID_VERSION = "1.8.5"
"""The release of Fluid that psfluid stands in for."""

_NO_CUDA = "CUDA is not supported yet: use fluid.CPUPlace() or fluid.cpu_places()"


def cpu_places(device_count: int | None = None) -> list[Place]:
    """That many CPU places: by default `CPU_NUM` from the environment, or one."""
    count = os.environ.get("CPU_NUM", "1").strip() if device_count is None else str(device_count)
    if not count.isdecimal() or not int(count):
        source = "CPU_NUM" if device_count is None else "device_count"
        raise ValueError(f"{source} must be a positive whole number, not {count!r}")
    return [CPUPlace()] * int(count)


def is_compiled_with_cuda() -> bool:
    """Whether Programs can run on a GPU."""
    return False


def get_cuda_device_count() -> int:
    """How many GPUs Programs can run on."""
    return 0


def cuda_places(device_ids: Any = None) -> NoReturn:
    """Not supported."""
    raise NotImplementedError(_NO_CUDA)


class CUDAPlace(Place):
    """Not supported. It is a class, since scripts ask `isinstance(place, fluid.CUDAPlace)`."""

    def __init__(self, device_id: int = 0) -> None:
        raise NotImplementedError(_NO_CUDA)


def require_version(min_version: str, max_version: str | None = None) -> None:
    """Fail unless these bounds admit the release of Fluid that psfluid stands in for."""
    lowest, highest = _version(min_version), _version(FLUID_VERSION if max_version is None else max_version)
    if not lowest <= _version(FLUID_VERSION) <= highest:
        bounds = f"{min_version} or later" if max_version is None else f"{min_version} to {max_version}"
        raise RuntimeError(f"this script needs Fluid {bounds}, and psfluid stands in for {FLUID_VERSION}")


def _version(text: str) -> list[int]:
    if not isinstance(text, str):
        raise TypeError(f"a version is a string such as '1.6.0', not {text!r}")
    if not re.fullmatch(r"\d+(\.\d+){0,3}", text):
        raise ValueError(f"a version is up to four numbers, such as '1.6.0', not {text!r}")
    return [*map(int, text.split(".")), 0, 0, 0][:4]
