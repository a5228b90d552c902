"""What scripts ask about their surroundings: devices and versions."""

import os
import re
from collections.abc import Iterable

from psfluid.runtime import cuda
from psfluid.runtime.place import CPUPlace, CUDAPlace, Place

FLUID_VERSION = "1.8.5"
"""The release of Fluid that psfluid stands in for."""


def cpu_places(device_count: int | None = None) -> list[Place]:
    """That many CPU places: by default `CPU_NUM` from the environment, or one."""
    count = os.environ.get("CPU_NUM", "1").strip() if device_count is None else str(device_count)
    if not count.isdecimal() or not int(count):
        source = "CPU_NUM" if device_count is None else "device_count"
        raise ValueError(f"{source} must be a positive whole number, not {count!r}")
    return [CPUPlace()] * int(count)


def is_compiled_with_cuda() -> bool:
    """Whether Programs can run on a GPU: scripts ask this to choose their place."""
    return cuda.device_count() > 0


def get_cuda_device_count() -> int:
    """How many GPUs Programs can run on."""
    return cuda.device_count()


def cuda_places(device_ids: int | Iterable[int] | None = None) -> list[Place]:
    """The GPUs with these numbers: by default those in `FLAGS_selected_gpus`, or all, of which there must be one."""
    if device_ids is None:
        selected = os.environ.get("FLAGS_selected_gpus")  # noqa: SIM112
        device_ids = map(int, selected.split(",")) if selected else range(max(cuda.device_count(), 1))
    places: list[Place] = list(map(CUDAPlace, device_ids if isinstance(device_ids, Iterable) else [device_ids]))
    for place in places:
        _ = place.like
    return places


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
