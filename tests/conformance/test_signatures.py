"""Every call that Fluid's signature takes means the same here."""

import json
import runpy
from pathlib import Path

import pytest

audit = runpy.run_path(str(Path(__file__).with_name("signatures.py")))
RECORDED = json.loads(audit["RECORD"].read_text())

NOT_OFFERED = {
    # These work only in Fluid's imperative mode.
    *("Variable:backward", "Parameter:backward", "clear_gradient", "clear_gradients", "current_step_lr", "detach"),
    *("gradient", "numpy", "set_dict", "set_value", "state_dict", "to_variable"),
    # Fluid's own workings, and constructors that only it calls.
    *("Block", "Operator", "Parameter", "Variable", "Block:create_parameter", "attr_type", "desc", "trapezoid_area"),
    # The datasets' methods for PSLib and BoxPS.
    *("generate_local_tables_unlock", "get_pv_data_size", "postprocess_instance", "preprocess_instance"),
    *("set_current_phase", "set_feed_type", "set_generate_unique_feasigns"),
}
OFFERED = [key for key in RECORDED if NOT_OFFERED.isdisjoint([key.split(".")[-1], key.partition(":")[2]])]


def find(key):
    name, _, member = key.partition(":")
    name = name.replace("paddle.reader.", "io.").replace("paddle.", "io.")  # the same functions, under `psfluid run`
    found = audit["resolve"]("psfluid", name)
    return getattr(found, member) if member else found


def test_the_record_has_every_listed_name():
    listed = set(audit["listed"]())
    assert len(listed) > 250 and listed <= RECORDED.keys()


@pytest.mark.parametrize("key", OFFERED)
def test_a_name_has_fluids_parameters(key):
    """It may have further optional ones at the end, and defaults where Fluid has none."""
    theirs, ours = RECORDED[key], audit["signature"](find(key)) or []
    if theirs in (None, ["*", "**"]):  # Fluid's has no names to compare
        return
    if ours[-2:] == ["*", "**"]:  # it passes the rest on, or refuses any call
        theirs = theirs[: len(ours) - 2]
    theirs, ours = ([p for p in side if p not in ("*", "**")] for side in (theirs, ours))
    assert [p if "=" in want else p.partition("=")[0] for p, want in zip(ours, theirs, strict=False)] == theirs
    assert all("=" in p for p in ours[len(theirs) :])
