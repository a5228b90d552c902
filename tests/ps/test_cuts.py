import numpy as np
import pytest

import psfluid as fluid
from psfluid.ps.cuts import Rows, Slices, cuts_of
from psfluid.ps.job import Shape


@pytest.mark.parametrize("servers", [1, 2, 3, 7])
@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (5, 3), (64, 2), (101, 4)])
def test_parts_make_the_whole(servers, shape):
    array = np.arange(np.prod(shape)).reshape(shape)
    spans = [(0, 30), (0, 1), (4, 23), (10, 20), (29, 30)]
    for cut in [*(Slices.of_line(shape, *span, 30, servers) for span in spans), Rows(*shape, servers)]:
        parts = [cut.part(array, server) for server in range(servers)]
        assert [part.shape for part in parts] == [cut.local_shape(server) for server in range(servers)]
        assert sum(part.size for part in parts) == array.size
        np.testing.assert_array_equal(cut.whole([parts[server] for server in cut.sharers]), array)


@pytest.mark.parametrize("servers", [1, 2, 3, 20])
def test_dense_tensors_are_balanced_and_each_server_has_few(servers):
    hidden = fluid.layers.fc(fluid.data("x", [None, 900]), 50, param_attr=fluid.ParamAttr("frozen", trainable=False))
    for width in [700, *range(5, 45)]:
        hidden = fluid.layers.fc(hidden, width)
    loss = fluid.layers.mean(hidden)
    fluid.optimizer.Adam().minimize(loss)
    split = Shape(2, servers).split(loss.block.program.ir, loss.name)
    cuts = cuts_of(split, servers)
    for names in split.pushed, split.state:
        sizes = [sum(cuts[name].local_shape(server)[0] for name in names) for server in range(servers)]
        assert max(sizes) < 1.01 * min(sizes)
    assert sum(len(cuts[name].sharers) for name in split.pushed) < len(split.pushed) + servers


@pytest.mark.parametrize("servers", [1, 2, 3, 7])
def test_an_id_is_routed_to_its_row(servers):
    cut, table, ids = Rows(101, 1, servers), np.arange(101)[:, None], np.random.default_rng(0).integers(101, size=300)
    for server, index in enumerate(cut.route(ids)):
        np.testing.assert_array_equal(cut.part(table, server)[cut.local(ids[index]), 0], ids[index])


@pytest.mark.parametrize("servers", [2, 3, 4, 8, 16])
@pytest.mark.parametrize("height", [None, 10**7])
def test_ids_that_are_all_multiples_of_the_server_count_are_balanced(servers, height):
    counts = [len(index) for index in Rows(height, 1, servers).route(np.arange(100_000) * servers)]
    assert max(counts) < 1.1 * min(counts)
