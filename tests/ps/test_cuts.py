import numpy as np
import pytest

from psfluid.ps.cuts import Rows, Slices


@pytest.mark.parametrize("servers", [1, 2, 3, 7])
@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (5, 3), (64, 2), (101, 4)])
def test_parts_make_the_whole(servers, shape):
    array = np.arange(np.prod(shape)).reshape(shape)
    for cut in Slices(shape, servers), Rows(*shape, servers):
        parts = [cut.part(array, server) for server in range(servers)]
        assert [part.shape for part in parts] == [cut.local_shape(server) for server in range(servers)]
        np.testing.assert_array_equal(cut.whole(parts), array)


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
