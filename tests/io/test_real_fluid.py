"""Models pass between psfluid and Fluid 1.8.5 itself, which `benchmarks/python fluid18` installs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ops.definition import REGISTRY
from psfluid.passes import fluid_control, models
from psfluid.passes.fluid_names import ROWS, Row
from support.programs import fresh, read, started

TESTS = Path(__file__).parents[1]
FLUID = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "psfluid-peers/fluid18/bin/python")
SIDES = {"psfluid": sys.executable, "paddle.fluid": FLUID}
needs_fluid = pytest.mark.skipif(not FLUID.exists(), reason=f"needs Fluid 1.8.5 in {FLUID}")


def exchange(side, action, folder):
    """Each probe's fault, or ""."""
    names = [path.stem for path in sorted(folder.glob("*.npz"))] if action == "run" else []
    command = [SIDES[side], TESTS / "support/exchange.py", side, action, folder, *names]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "CPU_NUM": "1"}, timeout=600)
    assert done.returncode == 0, done.stderr[-2000:]
    return dict(map(json.loads, done.stdout.splitlines()))


def faults(results):
    return {name: fault for name, fault in results.items() if fault}


def in_fluid(script, cwd):
    preamble = "import json, numpy as np, paddle.fluid as fluid\n"
    done = subprocess.run([FLUID, "-c", preamble + script], capture_output=True, text=True, cwd=cwd, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def test_models_that_fluid_saved_give_its_outputs():
    results = exchange("psfluid", "run", TESTS / "io/fixtures")
    assert len(results) >= 5 and not faults(results)


@pytest.mark.slow
@needs_fluid
def test_every_layer_saved_by_fluid_runs_here(tmp_path):
    assert not faults(exchange("paddle.fluid", "save", tmp_path))
    results = exchange("psfluid", "run", tmp_path)
    assert len(results) > 250 and not faults(results)


@pytest.mark.slow
@needs_fluid
def test_every_layer_saved_here_runs_here_and_unless_it_has_control_flow_in_fluid(tmp_path):
    assert not faults(exchange("psfluid", "save", tmp_path))
    assert not faults(exchange("psfluid", "run", tmp_path))
    results = exchange("paddle.fluid", "run", tmp_path)
    for name, fault in faults(results).items():
        ops = models.parse((tmp_path / name / "__model__").read_bytes()).program.main.ops
        assert any(op.type in fluid_control.FLUID_OPERATORS for op in ops), (name, fault)
        assert "has not been registered" in fault
    assert len(results) - len(faults(results)) > 220


@pytest.mark.slow
@needs_fluid
def test_fluid_knows_every_input_and_attribute_that_it_is_given(tmp_path):
    """Fluid ignores those that it does not know, so one that the table missed would silently change a result."""
    script = (
        "protos = fluid.framework.get_all_op_protos()\n"
        "print(json.dumps({p.type: [x.name for part in (p.inputs, p.attrs) for x in part] for p in protos}))"
    )
    known, unknown = in_fluid(script, tmp_path), {}
    rewritten = {"assign_value": {"values"}, "data_norm": {"is_test"}, "print": {"name"}}
    for type, op in REGISTRY.items():
        row = ROWS.get(type, Row())
        theirs = known.get(row.types[0] if row.types else type)
        ours = {*(slot.name for slot in op.inputs), *op.attributes} - {*row.own, *rewritten.get(type, ())}
        if theirs and "Param" not in ours and type not in {*fluid_control.FLUID_OPERATORS, "py_func"}:
            unknown[type] = {row.names.get(name, name) for name in ours} - set(theirs)
    assert len(unknown) > 150 and not faults(unknown)


@pytest.mark.slow
@needs_fluid
def test_checkpoints_pass_both_ways(tmp_path):
    build = (
        "loss = fluid.layers.mean(fluid.layers.fc(fluid.data('x', [None, 3]), 2, act='tanh'))\n"
        "fluid.optimizer.Adam(0.1).minimize(loss)\n"
        "main, feed = fluid.default_main_program(), {'x': np.ones((2, 3), 'float32')}\n"
    )
    names = {"fluid": fluid, "np": np}
    exec(build, names)
    exe = started()
    exe.run(feed=names["feed"])
    fluid.save(names["main"], tmp_path / "ours")
    fluid.io.save_persistables(exe, tmp_path, filename="all")
    exe.run(feed=names["feed"])
    script = build + (
        "exe, found = fluid.Executor(fluid.CPUPlace()), []\n"
        "for load in (lambda: fluid.load(main, 'ours'), lambda: fluid.io.load_persistables(exe, '.', main, 'all')):\n"
        "    exe.run(fluid.default_startup_program()); load(); exe.run(feed=feed)\n"
        "    found.append(np.array(fluid.global_scope().find_var('fc_0.w_0').get_tensor()).tolist())\n"
        "fluid.save(main, 'theirs'); print(json.dumps(found))"
    )
    wanted = read("fc_0.w_0")
    np.testing.assert_allclose(in_fluid(script, tmp_path), [wanted] * 2, atol=1e-6)
    with fresh():
        fluid.load(names["main"], tmp_path / "theirs")
        np.testing.assert_allclose(read("fc_0.w_0"), wanted, atol=1e-6)
    with pytest.raises(ValueError, match="training operators"):
        fluid.Program.parse_from_string((tmp_path / "theirs.pdmodel").read_bytes())
