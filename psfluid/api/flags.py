"""Fluid's flags for memory and threads. They cannot change a result, so psfluid only remembers them."""

from collections.abc import Mapping, Sequence
from typing import Any

_CHECK = "FLAGS_check_nan_inf"
_values: dict[str, Any] = {
    _CHECK: False,
    "FLAGS_allocator_strategy": "auto_growth",
    "FLAGS_benchmark": False,
    "FLAGS_cpu_deterministic": False,
    "FLAGS_eager_delete_tensor_gb": 0.0,
    "FLAGS_enable_parallel_graph": False,
    "FLAGS_fraction_of_cpu_memory_to_use": 1.0,
    "FLAGS_fraction_of_gpu_memory_to_use": 0.92,
    "FLAGS_fuse_parameter_groups_size": 1,
    "FLAGS_fuse_parameter_memory_size": -1.0,
    "FLAGS_initial_cpu_memory_in_mb": 500,
    "FLAGS_inner_op_parallelism": 0,
    "FLAGS_memory_fraction_of_eager_deletion": 1.0,
    "FLAGS_paddle_num_threads": 1,
    "FLAGS_use_pinned_memory": True,
    "FLAGS_use_system_allocator": False,
}


def set_flags(flags: Mapping[str, Any]) -> None:
    """Remember these values for `get_flags`, or none of them if one is refused."""
    if not isinstance(flags, Mapping):
        raise TypeError(f"set_flags takes a dict, not a {type(flags).__name__}")
    get_flags(list(flags))
    if flags.get(_CHECK):
        raise NotImplementedError(f"{_CHECK} is not supported: use Executor(check_nan_inf=True)")
    _values.update(flags)


def get_flags(flags: str | Sequence[str]) -> dict[str, Any]:
    """The value of a flag, or of several, by name."""
    names = [flags] if isinstance(flags, str) else flags
    for name in names:
        if name not in _values:
            raise ValueError(f"the flag {name!r} is not supported by psfluid")
    return {name: _values[name] for name in names}
