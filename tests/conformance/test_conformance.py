"""The conformance cases, on the host with finite differences and on the strict test device."""

import json
import runpy
import sys
from pathlib import Path

import pytest

import psfluid as fluid
from psfluid.api import executor
from support.contract import enforce
from support.device import StrictPlace

HERE = Path(__file__).parent
sys.path.append(str(HERE))
suite = runpy.run_path(str(HERE / "run.py"))
GROUPS = {path.stem: suite["load_group"](HERE, path.stem) for path in sorted(HERE.glob("cases/*.py"))}
EXPECTED = {group: json.loads((HERE / "expected" / f"{group}.json").read_text()) for group in GROUPS}


@pytest.fixture(params=["host", "device"])
def place(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CPU_NUM", "1")
    monkeypatch.setattr(suite["kit"], "FINITE_DIFFERENCES", request.param == "host")
    if request.param == "device":
        start = executor.Executor.__init__
        monkeypatch.setattr(
            executor.Executor, "__init__", lambda self, *_, **__: start(self, StrictPlace(), watch=enforce)
        )


@pytest.mark.parametrize(("group", "name"), [(group, name) for group, cases in GROUPS.items() for name in cases])
def test_case(group, name, place):
    case = GROUPS[group][name]
    values = {key: suite["encode"](value) for key, value in case(fluid).items()}
    assert suite["compare"](EXPECTED[group][name], values, case.tol) is None
