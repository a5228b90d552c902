"""DataFeeder and create_lod_tensor."""

import numpy as np
import pytest

import psfluid as fluid
from support.programs import fresh


@pytest.fixture
def feeder():
    with fresh():
        words = fluid.data("words", [None, 1], "int64", lod_level=1)
        return fluid.DataFeeder([words, fluid.data("frames", [None, 2], lod_level=2)], fluid.CPUPlace())


def contents(tensor):
    return np.array(tensor).tolist(), tensor.recursive_sequence_lengths()


@pytest.mark.parametrize("kind", [list, np.array])
def test_sequences_may_be_empty_and_ids_keep_every_bit(feeder, kind):
    feed = feeder.feed(iter([(kind([2**62 + 1, 3]), [kind([]), kind([[1, 2]])]), (kind([]), [])]))
    assert contents(feed["words"]) == ([[2**62 + 1], [3]], [[2, 0]])
    assert contents(feed["frames"]) == ([[1, 2]], [[2, 0], [0, 1]])


def test_an_empty_batch_has_the_declared_shape(feeder):
    frames = feeder.feed([])["frames"]
    assert (frames.shape(), frames.lod(), np.array(frames).dtype) == ([0, 2], [[0], [0]], "float32")


@pytest.mark.parametrize(
    ("sample", "message"),
    [(([1],), "1 fields.*words, frames"), ((1, []), "'words'"), (([1], [[[1, 2], [3]]]), "'frames'")],
)
def test_a_bad_field_is_named(feeder, sample, message):
    with pytest.raises(ValueError, match=message):
        feeder.feed([sample])


def test_a_decorated_reader_groups_batches_by_place(feeder):
    def reader():
        return ([([i], [])] for i in range(5))

    assert len(list(feeder.decorate_reader(reader, False)())) == 5
    groups = feeder.decorate_reader(reader, True, 2)()
    assert [[np.array(feed["words"]).item() for feed in group] for group in groups] == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="too few"):
        list(feeder.decorate_reader(reader, True, 2, drop_last=False)())


def test_create_lod_tensor_from_nested_lists():
    lengths = [[2, 1], [1, 0, 2]]
    assert contents(fluid.create_lod_tensor([[[1], []], [[2, 3]]], lengths, None)) == ([[1], [2], [3]], lengths)
    with pytest.raises(ValueError, match=r"recursive_seq_lens\[0\]"):
        fluid.create_lod_tensor([[1], [2, 3]], [[2, 1]], None)


def test_random_ids_reach_both_bounds():
    assert set(np.array(fluid.create_random_int_lodtensor([[200]], [1], None, 3, 4)).ravel()) == {3, 4}


@pytest.mark.parametrize(("declared", "wrong"), [(None, (3, 4)), (3, (4, 2))])
def test_sequences_are_checked_on_every_run_not_only_the_first(declared, wrong):
    total = fluid.layers.sequence_pool(fluid.data("x", [declared, 2], lod_level=1), "sum")

    def run(shape):
        feed = {"x": fluid.create_lod_tensor(np.ones(shape, "float32"), [[shape[0]]])}
        return executor.run(feed=feed, fetch_list=[total])[0].tolist()

    executor = fluid.Executor()
    assert run((3, 2)) == [[3, 3]] and run((declared or 5, 2)) == [[declared or 5] * 2]
    with pytest.raises(ValueError, match="'x' is declared as"):
        run(wrong)
