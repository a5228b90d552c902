"""Saves the model of every conformance probe, or runs those that the other side saved. Fluid's Python runs it too.

    exchange.py MODULE save|run FOLDER [NAME...]

Each line of output is JSON: a probe's name, and its fault or "".
"""

import importlib
import json
import os
import runpy
import sys

import numpy as np

SUITE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "conformance")
sys.path[0] = SUITE
kit = importlib.import_module("kit")


def probes():
    """(build, inputs) of every probe in the suite, by name."""
    found = {}
    kit.layer = lambda name, build, backward=None, static=None, **inputs: found.update({name: (build, inputs)})
    for file in sorted(os.listdir(os.path.join(SUITE, "cases"))):
        if file.endswith(".py"):
            kit.CASES.clear()
            runpy.run_path(os.path.join(SUITE, "cases", file))
    return found


def outputs(fluid, exe, program, targets, name, inputs):
    feed = {key: kit.lod_tensor(fluid, spec.make(name + key), spec.lod) for key, spec in inputs.items()}
    found = {}
    for index, tensor in enumerate(exe.run(program, feed=feed, fetch_list=targets, return_numpy=False)):
        found[f"out{index}"] = np.array(tensor)
        found[f"lod{index}"] = np.array([offset for level in tensor.lod() for offset in level], "int64")
    return found


def save(fluid, folder, name, build, inputs):
    variables = {}
    for key, spec in inputs.items():
        array = spec.make(name + key)
        shape = list(array.shape) if spec.fixed else [-1, *array.shape[1:]]
        variables[key] = fluid.data(key, shape, array.dtype.name, lod_level=len(spec.lod or []))
    targets = build(fluid if build.__code__.co_varnames[0] == "fluid" else fluid.layers, **variables)
    targets = list(targets) if isinstance(targets, (list, tuple)) else [targets]
    exe, program = kit.start(fluid), fluid.default_main_program().clone(for_test=True)
    if fluid.__name__ != "psfluid":
        # Fluid passes each target through `scale`, which takes no booleans, and drops the feeds that are not used.
        targets = [fluid.layers.cast(v, "int32") if v.dtype == fluid.core.VarDesc.VarType.BOOL else v for v in targets]
        program = fluid.default_main_program().clone(for_test=True)
        used = {key for block in program.blocks for op in block.ops for key in op.input_arg_names}
        inputs = {key: spec for key, spec in inputs.items() if key in used}
    fluid.io.save_inference_model(folder, list(inputs), targets, exe)
    np.savez(folder + ".npz", **outputs(fluid, exe, program, [v.name for v in targets], name, inputs))


def run(fluid, folder, name, build, inputs):
    exe = fluid.Executor(fluid.CPUPlace())
    program, feeds, targets = fluid.io.load_inference_model(folder, exe)
    got = outputs(fluid, exe, program, targets, name, {key: inputs[key] for key in feeds})
    for key, wanted in np.load(folder + ".npz").items():
        assert (got[key].shape, got[key].dtype) == (wanted.shape, wanted.dtype), (key, got[key], wanted)
        np.testing.assert_allclose(got[key] * 1, wanted * 1, rtol=1e-4, atol=1e-5, err_msg=key)


def main(module, action, root, *names):
    fluid, report = importlib.import_module(module), os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)
    found = probes()
    for name in names or found:
        try:
            with kit.fresh(fluid):
                {"save": save, "run": run}[action](fluid, os.path.join(root, name), name, *found[name])
            fault = ""
        except Exception as error:
            fault = f"{type(error).__name__}: " + " ".join(str(error).split("Error Message Summary")[-1].split())
        print(json.dumps([name, fault]), file=report)


if __name__ == "__main__":
    main(*sys.argv[1:])
