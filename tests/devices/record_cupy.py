"""Record what NumPy's dispatch can reach in CuPy, for the test device. It needs CuPy, but no GPU.

Run `python tests/devices/record_cupy.py > tests/support/cupy_api.json`.
"""

import inspect
import json
import re

import numpy as np


def parameters(function):
    """A function's parameters, with `*` after the last that can be given by position."""
    try:
        found = inspect.signature(function).parameters.values()
        text = ", ".join(str(item.replace(default=item.empty, annotation=item.empty)) for item in found)
        if any(item.kind is item.KEYWORD_ONLY for item in found) and "*" not in text.replace("**", ""):
            first = next(item.name for item in found if item.kind is item.KEYWORD_ONLY)
            text = re.sub(rf"\b{first}\b", f"*, {first}", text)
    except ValueError:  # Cython puts the signature in the first line of the docstring
        match = re.match(r"[\w.]+\((.*)\)", (function.__doc__ or "").strip())
        if not match:
            return None
        text = match[1]
    names = [item.split("=")[0].split(":")[0].split()[-1] for item in text.split(", ") if item]
    names = [name for name in names if name != "self"]
    return " ".join(names if any(re.match(r"\*(?!\*)", name) for name in names) else [*names, "*"])


def has_method(ufunc, method, array):
    """CuPy refuses a method by the ufunc's name, before it looks at its operands."""
    try:
        getattr(ufunc, method)(*[array] * {"at": 3, "reduceat": 2}.get(method, 1))
    except NotImplementedError:
        return False
    except Exception:
        pass
    return True


def recorded():
    import cupy

    hollow = cupy.ndarray.__base__.__new__(cupy.ndarray)  # it has no memory, and so needs no device
    shared = {name: item for name, item in sorted(vars(np).items()) if name[0] != "_" and name in vars(cupy)}
    ufuncs = {item.__name__: item for item in shared.values() if isinstance(item, np.ufunc)}
    functions = {
        name: parameters(getattr(cupy, name))
        for name, item in shared.items()
        if callable(item) and not isinstance(item, type | np.ufunc) and getattr(cupy, name) is not item
    }
    members = {name: getattr(cupy.ndarray, name) for name in dir(cupy.ndarray) if hasattr(np.ndarray, name)}
    methods = {name: parameters(item) for name, item in members.items() if name[0] != "_" and callable(item)}
    binary = {name: item for name, item in ufuncs.items() if (item.nin, item.nout, item.signature) == (2, 1, None)}
    elementwise = {name: item for name, item in binary.items() if isinstance(vars(cupy).get(name), cupy.ufunc)}
    return {
        "version": cupy.__version__,
        "functions": {name: found for name, found in functions.items() if found},
        "methods": {name: found for name, found in methods.items() if found},
        "ufuncs": {
            "__call__": " ".join(name for name in sorted(ufuncs) if name in vars(cupy)),
            **{
                method: " ".join(name for name, item in elementwise.items() if has_method(item, method, hollow))
                for method in ("reduce", "accumulate", "reduceat")
            },
            "at": " ".join(name for name in elementwise if getattr(cupy, name)._scatter_op),
        },
    }


if __name__ == "__main__":
    print(json.dumps(recorded(), indent=1))
