"""A ray.data.Dataset as training data, on a real Ray cluster."""

import numpy as np
import pyarrow as pa
import pytest

import psfluid as fluid
from psfluid.cluster.ray_session import ray_session
from psfluid.data.inference import infer_encoding

pytest.importorskip("pandas", reason="ray.data needs pandas")


@pytest.fixture(scope="module")
def ray_data():
    with ray_session(None, actors=3):
        import ray.data

        yield ray.data


def test_columns_feed_the_variables_of_their_names_and_uneven_trainers_finish(ray_data):
    random = np.random.default_rng(0)
    x, words = random.normal(size=(513, 2)), [[row % 5] * (1 + row % 3) for row in range(513)]
    table = pa.table({"words": words, "x": x.tolist(), "y": x @ [2, -1], "unused": ["a"] * 513})
    dataset = ray_data.from_arrow([table[:500], table[500:500], table[500:]])
    vectors = fluid.layers.embedding(fluid.data("words", [None, 1], "int64", lod_level=1), [5, 1])
    guess = fluid.layers.fc(fluid.data("x", [None, 2]), 1) + fluid.layers.sequence_pool(vectors, "average")
    loss = fluid.layers.mean(fluid.layers.square_error_cost(guess, fluid.data("y", [None, 1])))
    fluid.optimizer.SGD(0.2).minimize(loss)
    result = fluid.train(loss, dataset, epochs=25, eval_data=dataset)
    assert (result.examples, len(result.losses)) == (25 * 513, 25 * 2)  # shares of 256 and 257 rows
    assert result.metrics["loss"] < result.losses[0] / 100


def test_an_encoded_dataset_gives_every_row_once_and_replays(ray_data):
    from psfluid.cluster.ray_data import RayDataSource

    table = pa.table({"rating": np.arange(9000), "tags": [["a", "b"]] * 9000})
    dataset = ray_data.from_arrow([table[:10], table[10:]]).map_batches(lambda batch: batch, batch_format="pandas")
    source = RayDataSource(dataset, infer_encoding(table), batch_size=100)

    def shares(epoch):
        return [
            np.concatenate([feed["label"] for feed in source(rank, 3, epoch)]).ravel().tolist() for rank in range(3)
        ]

    assert sorted(row for share in shares(0) for row in share) == list(range(9000))
    assert shares(0) == shares(0) != shares(1)
    with pytest.raises(ValueError, match="no column of the Dataset is named as a feed: it has rating, tags"):
        RayDataSource(ray_data.from_arrow(table), {})
