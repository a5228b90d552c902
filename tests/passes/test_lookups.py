"""Lookups that are made as one give what they give one by one."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid import layers
from support.device import StrictPlace

ROWS = 9


def one_by_one(op, kernel):
    """A watch sees each operator by itself."""
    return kernel


def look_up(ids, rows=ROWS, **options):
    return layers.embedding(ids, [rows, 3], is_sparse=True, param_attr="table", **options)


def slots():
    """Ids of each form, some of them sequences and one empty."""
    feed = {
        "words": fluid.create_lod_tensor(np.int64([[1], [4], [1], [0]]), [[3, 1]]),
        "tags": fluid.create_lod_tensor(np.int64([[8], [2], [2], [7]]), [[0, 4]]),
        "user": np.int32([[2], [5], [3], [3]]),
        "pairs": np.int64([[[0], [6]]]),
        "none": np.zeros((0, 1), "int64"),
    }
    types = {name: (np.array(ids), len(ids.lod()) if hasattr(ids, "lod") else 0) for name, ids in feed.items()}
    return feed, [fluid.data(name, [None, *ids.shape[1:]], ids.dtype, lod) for name, (ids, lod) in types.items()]


def trained(executor, feed, fetches):
    with fluid.scope_guard(fluid.Scope()):
        executor.run(fluid.default_startup_program())
        steps = [executor.run(None, feed, fetches, return_numpy=False) for _ in range(3)]
        return [(np.array(value).tolist(), value.lod()) for value in steps[-1]], executor.source(None, feed, fetches)


@pytest.mark.parametrize("place", [fluid.CPUPlace, StrictPlace])
@pytest.mark.parametrize(("rows", "padding"), [(ROWS, None), (ROWS, 2), (None, None)])
def test_slots_of_any_form_are_read_at_once_and_train_alike(place, rows, padding):
    fluid.default_startup_program().random_seed = 1
    feed, ids = slots()
    vectors = [look_up(part, rows, padding_idx=padding) for part in ids]
    fluid.optimizer.SGD(0.1).minimize(layers.sums([layers.reduce_sum(layers.tanh(part)) for part in vectors]))
    found, source = trained(fluid.Executor(place()), feed, vectors)
    assert found == trained(fluid.Executor(place(), one_by_one), feed, vectors)[0]
    assert source.count("= lookups_") == 1 and "copied(table" not in source


def test_ids_that_come_from_a_lookup_wait_for_it():
    fluid.default_startup_program().random_seed = 1
    ids, found = fluid.data("ids", [None, 1], "int64"), []
    for _ in range(2):
        found += [look_up(ids + shift) if shift else look_up(ids) for shift in (0, 0, 0, 1)]
        ids = layers.unsqueeze(layers.argmax(found[-1], axis=1), [1])
    feed = {"ids": np.int64([[7], [0], [4]])}
    merged, source = trained(fluid.Executor(), feed, found)
    assert merged == trained(fluid.Executor(watch=one_by_one), feed, found)[0]
    assert source.count("= lookups_") == 2


def test_lookups_after_a_write_to_the_table_see_it():
    ids, found = fluid.data("ids", [None, 1], "int64"), []
    for number in 1, 2:
        found += [look_up(ids) for _ in range(3)]
        layers.assign(np.full((ROWS, 3), number, "float32"), fluid.default_main_program().global_block().var("table"))
    values, source = trained(fluid.Executor(), {"ids": np.int64([[7]])}, found)
    assert [value for value, _ in values] == [[[2, 2, 2]]] * 3 + [[[1, 1, 1]]] * 3
    assert source.count("= lookups_") == 2


def test_lookups_in_a_recurrence_train_alike():
    fluid.default_startup_program().random_seed = 1
    feed, (words, *_) = slots()
    rnn = layers.DynamicRNN()
    with rnn.block():
        word, state = rnn.step_input(words), rnn.memory(shape=[3])
        shifted = [word + shift for shift in (1, 2, 3)]
        new = layers.tanh(state + layers.sums([look_up(ids, padding_idx=2) for ids in shifted]))
        rnn.update_memory(state, new)
        rnn.output(new)
    fluid.optimizer.SGD(0.1).minimize(layers.mean(states := rnn()))
    found, source = trained(fluid.Executor(), feed, [states])
    assert found == trained(fluid.Executor(watch=one_by_one), feed, [states])[0]
    assert "= lookups_" in source


def test_an_id_outside_the_table_is_traced_to_its_slot():
    feed, ids = slots()
    vectors = [look_up(part) for part in ids]
    feed["user"][1] = ROWS
    with pytest.raises(ValueError, match=r"(?s)number 3 of the Ids, the id 9 is outside.*Ids = user.*layers.embedding"):
        trained(fluid.Executor(), feed, vectors)
