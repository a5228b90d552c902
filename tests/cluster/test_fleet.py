"""Fleet scripts, with each role a process that is started by hand."""

import re
import time
from pathlib import Path

import numpy as np
import pytest
from psfluid.incubate.fleet import collective
from psfluid.incubate.fleet.base import role_maker
from psfluid.incubate.fleet.parameter_server import pslib
from psfluid.incubate.fleet.parameter_server.distribute_transpiler import DistributedTranspiler, StrategyFactory
from psfluid.incubate.fleet.utils.hdfs import HDFSClient

import psfluid as fluid
from support.roles import Roles, output

SCRIPT = """
import sys
import numpy as np
import paddle.fluid as fluid
from paddle.fluid.incubate.fleet.base import role_maker
from paddle.fluid.incubate.fleet.parameter_server.distribute_transpiler import fleet

fleet.init(role_maker.PaddleCloudRoleMaker())
ids = fluid.data("ids", [None, 1], "int64")
attr = fluid.ParamAttr("table", fluid.initializer.Constant(0))
loss = fluid.layers.mean(fluid.layers.embedding(ids, [None if "hashed" in sys.argv else 4, 1], True, param_attr=attr))
fleet.distributed_optimizer(fluid.optimizer.SGD(1.0)).minimize(loss)
if fleet.is_server():
    fleet.init_server("saved" if "resume" in sys.argv else None)
    fleet.run_server()
else:
    exe = fluid.Executor(fluid.CPUPlace())
    print("connecting", flush=True)
    fleet.init_worker()
    exe.run(fleet.startup_program)
    if "fail" in sys.argv:
        raise KeyError("the reader broke")
    with open("rows%d" % fleet.worker_index(), "w") as file:
        file.write("1 3\\n" * (7, 3, 0)[fleet.worker_index()])
    dataset = fluid.DatasetFactory().create_dataset("InMemoryDataset")
    dataset.set_use_var([ids])
    dataset.set_batch_size(1)
    dataset.set_filelist(fleet.split_files(["rows0", "rows1"]))
    dataset.load_into_memory()
    print("rows", dataset.get_memory_data_size(fleet))
    for epoch in range(2):
        exe.train_from_dataset(fleet.main_program, dataset)
    if fleet.is_first_worker():
        fleet.save_persistables(exe, "saved")
    fleet.barrier_worker()
    print("value", exe.run(fleet.main_program.clone(for_test=True), {"ids": np.array([[3]])}, [loss])[0].item())
    if fleet.is_first_worker():  # the others just end
        fleet.stop_worker()
assert "ray" not in sys.modules
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path / "script.py"


@pytest.mark.parametrize("delay", [0.5, pytest.param(20, marks=pytest.mark.slow)])
def test_any_start_order_trains_and_all_end_with_status_0(tmp_path, script, delay):
    with Roles(tmp_path, script, trainers=3, servers=2) as roles:
        early = roles.trainer(0)
        assert early.stdout.readline() == "connecting\n"
        time.sleep(delay)
        servers, without_data = [roles.server(1), roles.server(0)], roles.trainer(2)
        assert without_data.stdout.readline() == "connecting\n"
        time.sleep(delay)
        for trainer in (roles.trainer(1), early, without_data):
            assert {"rows 10", "value -14.0"} <= set(output(trainer).splitlines())
        assert [output(server) for server in servers] == ["", ""]
    np.testing.assert_array_equal(fluid.load_program_state(tmp_path / "saved")["table"], [[0], [0], [0], [-14]])


@pytest.mark.parametrize("table", ["hashed", pytest.param("sized", marks=pytest.mark.slow)])
def test_servers_resume_from_a_saved_model(tmp_path, script, table):
    (tmp_path / "rows1").touch()
    for count, start, value in [(1, "afresh", -14), (2, "resume", -28)]:
        with Roles(tmp_path, script, trainers=1, servers=count) as roles:
            servers = [roles.server(index, table, start) for index in range(count)]
            assert f"value {value}.0" in output(roles.trainer(0, table))
            assert not any(map(output, servers))


METRICS_SCRIPT = """
import numpy as np
import paddle.fluid as fluid
from paddle.fluid.incubate.fleet.parameter_server.distribute_transpiler import fleet
from paddle.fluid.incubate.fleet.utils.fleet_util import FleetUtil

fleet.init()
score, label = fluid.data("score", [None, 1]), fluid.data("label", [None, 1], "int64")
prediction = fluid.layers.fc(score, 1)
loss = fluid.layers.mean(prediction)
loss.persistable = prediction.persistable = True
*_, positives, negatives = fluid.layers.auc(score, label)[2]
fleet.distributed_optimizer(fluid.optimizer.SGD(0.1)).minimize(loss)
if fleet.is_server():
    fleet.init_server()
    fleet.run_server()
else:
    exe, util = fluid.Executor(fluid.CPUPlace()), FleetUtil()
    exe.run(fleet.startup_program)
    scores = np.array([[[0.1], [0.2]], [[0.3], [0.4]]], "float32")[fleet.worker_index()]
    (value,) = exe.run(fleet.main_program, {"score": scores, "label": np.array([[0], [1]])}, [loss])
    assert np.array(fluid.global_scope().find_var(loss.name).get_tensor()) == value
    fleet.save_persistables(exe, "saved%d" % fleet.worker_index())
    util.print_global_auc(stat_pos=positives.name, stat_neg=negatives.name, print_prefix="before")
    util.set_zero(positives.name)
    util.print_global_auc(stat_pos=positives.name, stat_neg=negatives.name, print_prefix="after")
"""


def test_the_global_auc_of_a_script_whose_loss_is_persistable(tmp_path):
    (tmp_path / "script.py").write_text(METRICS_SCRIPT)
    with Roles(tmp_path, tmp_path / "script.py") as roles:
        started = roles.trainer(0), roles.trainer(1), roles.server(0)
        assert list(map(output, started)) == ["before global auc = 0.75\nafter global auc = 0.5\n", "", ""]


def test_a_failing_trainer_stops_every_role(tmp_path, script):
    with Roles(tmp_path, script) as roles:
        server, other, failing = roles.server(0), roles.trainer(0), roles.trainer(1, "fail")
        assert "the reader broke" in output(failing, 1)
        assert "trainer 1 is gone" in output(server, 1)
        assert "trainer 1 is gone" in output(other, 1)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "half_async", "async", "geo"])
def test_the_example_learns(tmp_path, mode):
    with Roles(tmp_path, Path(__file__).parents[2] / "examples/fleet_ctr.py") as roles:
        started = [roles.trainer(0, "--mode", mode), roles.trainer(1, "--mode", mode), roles.server(0, "--mode", mode)]
        first, *_ = map(output, started)
    assert float(re.search(r"test AUC (\S+)", first)[1]) > 0.84


def worker(rank, count):
    fleet = DistributedTranspiler()
    fleet.init(role_maker.UserDefinedRoleMaker(rank, role_maker.Role.WORKER, count, ["127.0.0.1:6174"]))
    return fleet


def test_split_files():
    assert [worker(rank, 3).split_files(list("abcde")) for rank in range(3)] == [["a", "b"], ["c", "d"], ["e"]]
    assert [worker(rank, 3).split_files(["a"]) for rank in range(3)] == [["a"], [], []]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (None, ("sync", None)),
        (StrategyFactory.create_sync_strategy(), ("sync", None)),
        (StrategyFactory.create_async_strategy(), ("async", None)),
        (StrategyFactory.create_half_async_strategy(), ("async", 0)),
        (StrategyFactory.create_geo_strategy(400), ("geo", None)),
        (fluid.DistributeTranspilerConfig(), ("sync", None)),
        (fluid.DistributeTranspilerConfig(sync_mode=False), ("async", 0)),
        (fluid.DistributeTranspilerConfig(sync_mode=False, runtime_split_send_recv=True), ("async", None)),
    ],
)
def test_strategies_choose_modes(strategy, expected):
    fleet, loss = worker(0, 2), fluid.layers.mean(fluid.layers.fc(fluid.data("x", [None, 2]), 1))
    fleet.distributed_optimizer(fluid.optimizer.SGD(0.1), strategy).minimize(loss)
    shape = fleet._transpiler._script.shape
    assert (shape.mode, shape.staleness) == expected


def test_a_missing_variable_is_named(monkeypatch):
    monkeypatch.delenv("PADDLE_PSERVERS_IP_PORT_LIST", raising=False)
    with pytest.raises(ValueError, match="PADDLE_PSERVERS_IP_PORT_LIST is not set"):
        DistributedTranspiler().init(role_maker.PaddleCloudRoleMaker())


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: pslib.fleet.init(), "PSLib"),
        (lambda: collective.fleet.init(None), "collective"),
        (lambda: role_maker.PaddleCloudRoleMaker(is_collective=True), "collective"),
        (lambda: role_maker.MPISymetricRoleMaker(), "MPI"),
        (lambda: fluid.DistributeTranspiler(fluid.DistributeTranspilerConfig(mode="nccl2")).transpile(0), "collective"),
    ],
)
def test_other_modes_say_that_they_are_not_supported(use, name):
    with pytest.raises(NotImplementedError, match=name):
        use()


def test_hdfs_client_reads_listings_and_reports_failures(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/hadoop").write_text(
        '#!/bin/sh\ncase "$2 $3" in\n"-Da=b -test") ;;\n'
        '"-Da=b -ls") echo "Found 1 items"; echo "-rw-r--r-- 3 me us 5 2020-01-01 10:00 $4/part 0";;\n'
        "*) echo denied >&2; exit 1;;\nesac\n"
    )
    (tmp_path / "bin/hadoop").chmod(0o755)
    client = HDFSClient(str(tmp_path), {"a": "b"})
    assert client.ls("/data") == ["/data/part 0"]
    with pytest.raises(OSError, match="-mkdir -p /data failed: denied"):
        client.makedirs("/data")
