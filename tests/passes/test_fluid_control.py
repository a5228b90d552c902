"""Models with control flow that Fluid saved give the results that Fluid recorded."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ir import serialize
from psfluid.ops.definition import definition
from psfluid.passes.fluid_control import FLUID_OPERATORS, from_fluid
from support.programs import tensor

FOLDER = Path(__file__).with_name("fluid_models")
RECORDED = json.loads((FOLDER / "recorded.json").read_text())


def parsed(name):
    """The model with every other operator made ours, which here takes only dropping attributes, and its targets."""
    program = serialize.parse((FOLDER / f"{name}.pb").read_bytes())
    targets = [op.reads[0] for op in program.main.ops if op.type == "fetch"]
    for feed in RECORDED[name]["feeds"]:
        program.main.vars[feed].is_data = True

    def ours(op):
        if op.type in FLUID_OPERATORS:
            return op
        return replace(op, attrs={key: op.attrs[key] for key in op.attrs.keys() & definition(op.type).attributes})

    for block in program.blocks:
        block.ops = [ours(op) for op in block.ops if op.type not in ("feed", "fetch")]
    return program, targets


@pytest.mark.parametrize("name", RECORDED)
def test_a_saved_model_gives_fluids_results(name):
    program, targets = parsed(name)
    before = serialize.serialize(program)
    loaded = fluid.Program.parse_from_string(serialize.serialize(from_fluid(program)))
    assert serialize.serialize(program) == before
    feed = {key: tensor(np.array(rows, "float32"), lod) for key, (rows, lod) in RECORDED[name]["feeds"].items()}
    results = fluid.Executor().run(loaded, feed, targets, return_numpy=False)
    for got, (want, lod) in zip(results, RECORDED[name]["results"], strict=True):
        np.testing.assert_allclose(np.array(got), np.array(want, "float32"), rtol=1e-4, atol=1e-5, strict=True)
        assert got.recursive_sequence_lengths() == lod
