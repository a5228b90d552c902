"""Saving and loading: damaged files, failures half way, and hash tables."""

import os
import pickle
import struct
import tracemalloc

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ir.serialize import tensor_message
from psfluid.proto import framework_pb2 as pb
from psfluid.ps.store import StoreError
from psfluid.tables.mapped import MappedTable
from psfluid.tables.table import Table
from support.programs import fresh, read, started, tensor

L, io = fluid.layers, fluid.io
X = {"x": np.ones((2, 3), "float32")}
WAYS = {
    "files": (lambda p: io.save_persistables(None, p), lambda p: io.load_persistables(None, p)),
    "combined": (
        lambda p: io.save_persistables(None, p, filename="all"),
        lambda p: io.load_persistables(None, p, filename="all"),
    ),
    "pickles": (lambda p: fluid.save(None, p / "m"), lambda p: fluid.load(None, p / "m.pdparams")),
    "state": (
        lambda p: fluid.save(None, p / "m"),
        lambda p: io.set_program_state(None, io.load_program_state(p / "m")),
    ),
    "folder state": (
        lambda p: io.save_persistables(None, p),
        lambda p: io.set_program_state(None, io.load_program_state(p)),
    ),
    "load a folder": (lambda p: io.save_persistables(None, p), lambda p: fluid.load(None, p)),
}


def dense():
    return L.fc(fluid.data("x", [None, 3]), 2), started()


def hashed():
    rows = fluid.embedding(fluid.data("ids", [None], "int64"), [None, 4], is_sparse=True, param_attr="table")
    loss = L.mean(L.square(L.fc(rows, 1)))
    fluid.optimizer.Adam(0.1).minimize(loss)
    fluid.default_startup_program().random_seed = 1
    exe = started()
    return rows, lambda *ids: exe.run(feed={"ids": np.array(ids)}, fetch_list=[loss])[0]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_model(folder, change):
    message = pb.ProgramDesc.FromString((folder / "__model__").read_bytes())
    change(message.blocks[0])
    (folder / "__model__").write_bytes(message.SerializeToString())


@pytest.mark.parametrize("way", WAYS)
def test_training_on_a_hash_table_goes_on_as_if_it_had_not_stopped(way, tmp_path):
    save, load = WAYS[way]
    _, step = hashed()
    step(9)
    save(tmp_path)
    step(1, -(2**63), 2**63 - 1)
    save(tmp_path)
    wanted = [step(1, 5), step(5, -(2**63), 7)]
    with fresh():
        _, step = hashed()
        step(5, 6, 7)
        load(tmp_path)
        assert len(fluid.global_scope().get("table")) == 4
        np.testing.assert_array_equal([step(1, 5), step(5, -(2**63), 7)], wanted)


def test_loading_a_table_alone_keeps_its_optimizer_state(tmp_path):
    _, step = hashed()
    table, moment, ids = *map(fluid.global_scope().get, ["table", "table_moment1_0"]), np.array([1, 2])
    step(1)
    io.save_params(None, tmp_path)
    weights = table.read(ids)
    step(1, 2)
    moments = moment.read(ids)
    io.load_params(None, tmp_path)
    np.testing.assert_array_equal(table.read(ids), weights)
    np.testing.assert_array_equal(moment.read(ids), moments)


def test_an_inference_model_maps_its_hash_table(tmp_path):
    rows, step = hashed()
    step(1)
    trained = fluid.global_scope().get("table").read(np.array([1]))[0]
    io.save_inference_model(tmp_path, "ids", rows, None)
    with fresh():
        program, _, targets = io.load_inference_model(tmp_path, None)
        assert isinstance(fluid.global_scope().get("table"), MappedTable)
        got = fluid.Executor().run(program, {"ids": np.array([1, 2])}, targets)[0]
    np.testing.assert_array_equal(got, [trained, np.zeros(4)])


@pytest.mark.parametrize("way", WAYS)
def test_a_sized_table_is_saved_as_a_tensor(way, tmp_path):
    class Sized(Table):
        height, dim, dtype, chunks = 3, 2, np.dtype("float32"), None

        def read(self, ids):
            return np.stack([ids, -ids], 1).astype(self.dtype)

    dense()
    fluid.global_scope().put("fc_0.w_0", Sized())
    for action in WAYS[way]:
        action(tmp_path)
    assert fluid.global_scope().get("fc_0.w_0").tolist() == [[0, 0], [1, -1], [2, -2]]


@pytest.mark.parametrize("way", ["files", "combined", "pickles"])
def test_any_truncation_names_the_file_and_changes_nothing(way, tmp_path):
    dense()
    WAYS[way][0](tmp_path)
    path = tmp_path / {"files": "fc_0.w_0", "combined": "all", "pickles": "m.pdparams"}[way]
    whole, bias = path.read_bytes(), np.full(2, 7, "float32")
    fluid.global_scope().put("fc_0.b_0", bias)
    for damaged in [*(whole[:size] for size in range(len(whole))), b"a,b\n1,2\n" * 9]:
        path.write_bytes(damaged)
        with pytest.raises(StoreError, match=path.name):
            WAYS[way][1](tmp_path)
    assert fluid.global_scope().get("fc_0.b_0") is bias


def test_a_damaged_table_changes_nothing(tmp_path):
    _, step = hashed()
    step(1)
    io.save_persistables(None, tmp_path)
    chunk = next((tmp_path / "table_moment2_0").rglob("*.arrow"))
    chunk.write_bytes(chunk.read_bytes()[::-1])
    step(2)
    with pytest.raises(StoreError, match=chunk.name):
        io.load_persistables(None, tmp_path)
    assert len(fluid.global_scope().get("table")) == 2


def test_a_damaged_model_loads_or_is_refused_by_name(tmp_path):
    io.save_inference_model(tmp_path, "x", dense()[0], None)
    path, random = tmp_path / "__model__", np.random.default_rng(0)
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        with pytest.raises(StoreError, match="__model__"):
            io.load_inference_model(tmp_path, None)
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.integers(256)
        path.write_bytes(damaged)
        try:
            io.load_inference_model(tmp_path, None)
        except StoreError as error:
            assert str(tmp_path) in str(error)


def test_sizes_that_a_file_claims_take_no_memory(tmp_path):
    desc = tensor_message(np.dtype("float32"), (2**28, 1)).SerializeToString()
    files = {
        "a/w": struct.pack("<IQIi", 0, 0, 0, len(desc)) + desc,
        "b/w": struct.pack("<IQQ", 0, 1, 2**30),
        "c.pdparams": b"\x80\x04\x8e" + struct.pack("<Q", 2**30),
        "d.pdparams": b"\x80\x05\x96" + struct.pack("<Q", 2**30),
        "e.pdparams": b"\x80\x02Nr" + struct.pack("<I", 2**26),
    }
    tracemalloc.start()
    try:
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(data)
            with pytest.raises(StoreError, match=name):
                io.load_program_state(tmp_path / name[0])
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_pickles_admit_arrays_alone(protocol, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = tmp_path / "m.pdparams"
    for value in (MakesFolder(), np.array([None]), "text"):
        path.write_bytes(pickle.dumps({"w": value}, protocol))
        with pytest.raises(StoreError, match=r"m\.pdparams"):
            io.load_program_state(path)
    assert not (tmp_path / "made").exists()
    arrays = {"f": np.asfortranarray(np.eye(2, 3, 1)), "big": np.arange(3, dtype=">i4"), "none": np.zeros((0, 2))}
    path.write_bytes(pickle.dumps(arrays, protocol))
    np.testing.assert_equal(io.load_program_state(path), arrays)


@pytest.mark.parametrize("way", ["files", "combined", "pickles"])
def test_a_failed_save_leaves_the_old_files(way, tmp_path):
    _, step = hashed()
    WAYS[way][0](tmp_path)
    before = contents(tmp_path)
    step(1)
    fluid.global_scope().put("table_moment2_0", None)
    with pytest.raises(ValueError, match="no value for 'table_moment2_0'"):
        WAYS[way][0](tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failing", range(2))
def test_a_failed_move_is_undone(failing, tmp_path, monkeypatch):
    dense()
    io.save_params(None, tmp_path)
    before, rename, calls = contents(tmp_path), os.rename, iter(range(99))

    def flaky(*paths):
        if next(calls) == failing:
            raise OSError("the disk is gone")
        rename(*paths)

    fluid.global_scope().put("fc_0.b_0", np.ones(2, "float32"))
    monkeypatch.setattr(os, "rename", flaky)
    with pytest.raises(OSError, match="disk"):
        io.save_params(None, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "link/outside"])
def test_a_variable_name_cannot_lead_out_of_the_folder(name, tmp_path):
    folder, name = tmp_path / "model", name.format(tmp_path)
    io.save_inference_model(folder, "x", dense()[0], None)
    (tmp_path / "outside").write_bytes((folder / "fc_0.b_0").read_bytes())
    (folder / "link").symlink_to(tmp_path)
    edit_model(folder, lambda block: block.vars.add(name=name, type=block.vars[0].type, persistable=True))
    with pytest.raises(StoreError, match="not the name of a file inside"):
        io.load_inference_model(folder, None)


def test_an_unknown_attribute_is_dropped_only_if_it_cannot_matter(tmp_path):
    io.save_inference_model(tmp_path, "x", dense()[0], None)
    edit_model(tmp_path, lambda block: block.ops[1].attrs.add(name="use_mkldnn", type=pb.OpDesc.BOOLEAN, b=True))
    assert io.load_inference_model(tmp_path, None)[1] == ["x"]
    edit_model(tmp_path, lambda block: block.ops[1].attrs.add(name="fuse_relu", type=pb.OpDesc.BOOLEAN, b=True))
    with pytest.raises(StoreError, match=r"__model__.*mul.*fuse_relu=True"):
        io.load_inference_model(tmp_path, None)


def test_saved_models_hold_no_file_paths_and_leave_the_program_alone(tmp_path):
    out, _ = dense()
    text = str(fluid.default_main_program())
    io.save_inference_model(tmp_path, "x", out, None)
    io.save_inference_model(tmp_path, "x", out, None, export_for_deployment=False)
    fluid.save(fluid.default_main_program(), tmp_path / "m")
    assert not any(b"test_saving" in data for data in contents(tmp_path).values())
    assert str(fluid.default_main_program()) == text


def test_a_model_loads_from_bytes_and_with_a_computed_feed(tmp_path):
    hidden, _ = dense()
    io.save_inference_model(tmp_path, hidden.name, hidden * 2, None, params_filename="p")
    assert os.listdir(tmp_path) == ["__model__"]
    program, feeds, targets = io.load_inference_model(None, None, (tmp_path / "__model__").read_bytes(), b"")
    assert fluid.Executor().run(program, {feeds[0]: np.ones((1, 2), "float32")}, targets)[0].tolist() == [[2, 2]]
    weights, saved = read("fc_0.w_0"), io.save_params(None, None)
    with fluid.scope_guard(fluid.Scope()):
        io.load_params(None, None, filename=saved)
        np.testing.assert_array_equal(read("fc_0.w_0"), weights)


def test_large_integers_and_own_operators_survive(tmp_path):
    x, y = fluid.data("x", [None, 1], lod_level=1), fluid.data("y", [None, 1], lod_level=1)
    targets = [L.sequence_tile(x, y), L.fill_constant([1], "int64", 2**62 + 1)]
    io.save_inference_model(tmp_path, ["x", "y"], targets, None)
    program, _, targets = io.load_inference_model(tmp_path, None)
    feed = {"x": tensor(np.float32([[1], [2]]), [[2]]), "y": tensor(np.zeros((4, 1), "float32"), [[4]])}
    tiled, big = fluid.Executor().run(program, feed, targets, return_numpy=False)
    assert np.array(tiled).ravel().tolist() == [1, 2, 1, 2] and np.array(big).tolist() == [2**62 + 1]


def test_a_loaded_model_can_be_trained_further(tmp_path):
    x = fluid.data("x", [None, 4], lod_level=1)
    x.stop_gradient = False
    out = L.mean(L.dynamic_gru(L.fc(L.dynamic_lstm(x, 4)[0], 3), 1))
    exe, feed = started(), {"x": tensor(np.ones((3, 4), "float32"), [[2, 1]])}
    io.save_inference_model(tmp_path, "x", out, exe)
    program, _, (target,) = io.load_inference_model(tmp_path, exe)
    wanted = exe.run(feed=feed, fetch_list=fluid.gradients(out, x), return_numpy=False)
    with fluid.program_guard(program):
        got = exe.run(
            feed=feed, fetch_list=fluid.gradients(target, program.global_block().var("x")), return_numpy=False
        )
    np.testing.assert_allclose(np.array(got[0]), np.array(wanted[0]), rtol=1e-6)
