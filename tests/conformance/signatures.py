"""The signatures of Fluid's API. Run under Fluid 1.8.5, this records them in signatures.json.

The names are those that API.md lists and any others that the record already holds, so to add one, add its key.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

HERE = Path(__file__).parent
RECORD = HERE / "signatures.json"
GPU_ONLY = ["core.get_cuda_device_count"]  # Fluid's build for the CPU lacks it


def listed():
    """The names of API.md, from `fluid` on."""
    text = (HERE / "API.md").read_text().split("## Names")[1].split("Members:")[0]
    for module, names in re.findall(r"^- \*\*`(\w+)`[^:]*:(.*(?:\n  .*)*)", text, re.MULTILINE):
        for name in names.split():
            yield name if module == "fluid" else f"{module}.{name}"


def resolve(package, name):
    """What `name` is in `package`. Fluid leaves some of its modules to be imported."""
    found = importlib.import_module(package)
    for part in name.split("."):
        found = getattr(found, part) if hasattr(found, part) else importlib.import_module(f"{package}.{part}")
        package += f".{part}"
    return found


def parameter(p):
    """`name`, `name=default`, `*` or `**`. A default that is not a literal is `...`."""
    if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
        return "*" if p.kind is p.VAR_POSITIONAL else "**"
    if p.default is p.empty:
        return p.name
    default = list(p.default) if isinstance(p.default, tuple) else p.default
    return (
        f"{p.name}={default!r}" if isinstance(default, (bool, int, float, str, list, type(None))) else f"{p.name}=..."
    )


def signature(value):
    """The parameters of a function or class, or None if it is neither or was not written in Python."""
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(function):
        return None
    return [parameter(p) for p in inspect.signature(function).parameters.values() if p.name != "self"]


def record():
    names = {*listed(), *GPU_ONLY, *(name for name in json.loads(RECORD.read_text()) if ":" not in name)}
    found = {}
    for name in sorted(names):
        if name in GPU_ONLY:
            found[name] = None
            continue
        value = resolve("paddle", name.split(".", 1)[1] if name.startswith("paddle.") else f"fluid.{name}")
        found[name] = signature(value)
        for member, method in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
            if not member.startswith("_"):
                found[f"{name}:{member}"] = signature(method)
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in found.items())
    RECORD.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    record()
