"""Holds each kernel, as it runs, to what its definition declares."""

import numpy as np

from psfluid.ir.types import Kind, fits
from psfluid.ops.builder import infer
from psfluid.ops.definition import instantiate, unpack
from psfluid.ops.values import map_arrays, type_of
from support.device import DeviceArray


def arrays_in(value):
    found = []
    map_arrays(lambda array: found.append(array.hidden if isinstance(array, DeviceArray) else array), value)
    return found


def enforce(op, kernel):
    """A `watch` for an Executor."""
    instance = instantiate(op.type, op.attrs)

    def checked(*arguments, **extras):
        given = dict(zip(instance.inputs, arguments, strict=True))
        spared = [value for slot, value in given.items() if slot.name not in instance.consumes]
        inputs = arrays_in(spared[1:] if extras.get("into") is not None else spared)
        before = [array.copy() for array in inputs]
        types = {
            name: type_of(value)
            for slot, group in given.items()
            for name, value in zip(op.inputs.get(slot.name, ()), group if slot.many else [group], strict=False)
        }
        results = kernel(*arguments, **extras)
        for array, old in zip(inputs, before, strict=True):
            assert array.tobytes() == old.tobytes(), f"{op.type} changed an input"
        outputs = arrays_in(results)
        for i, array in enumerate(outputs):
            assert isinstance(array, np.ndarray) and array.ndim, f"{op.type} returned a 0-d tensor"
            if not instance.aliases:
                shared = any(np.shares_memory(array, other) for other in inputs + outputs[:i])
                assert not shared and array.flags.writeable, f"{op.type} must declare that it aliases"
        if all(types.values()) and not op.blocks:
            check_types(op, instance, types, results)
        return results

    return checked


def check_types(op, instance, types, results):
    promised = infer(op, instance, types.__getitem__)
    for slot, values in unpack(instance.outputs, results):
        for value, want in zip(values, promised[slot.name], strict=False):
            if (got := type_of(value)) and want.kind in (Kind.TENSOR, Kind.ROWS):
                assert got.dtype == want.dtype and fits(got.shape, want.shape), f"{op.type} gave {got}, not {want}"
