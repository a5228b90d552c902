import json

import numpy as np
import pyarrow as pa
import pytest

from psfluid.data.encoding import Encoding


def encode(numbers=None, strings=None, **settings):
    rows = len(numbers or strings)
    table = pa.table({"I1": pa.array(numbers or [0] * rows, pa.float64()), "C1": strings or [""] * rows})
    encoding = Encoding(("I1",), ("C1",), **settings)
    return encoding.encode(encoding.select(table))


def test_ids_never_change_within_a_version():
    ids = encode([None, 0, -1, 1000], ["", "68fd1e64", "é", "more than sixteen bytes"])["ids"]
    assert json.loads(Encoding().to_json())["version"] == 1
    assert ids.tolist() == [
        [6343638252457606206, 2270449071338478274],
        [-8856787122124379508, 2435385701269586848],
        [8512660090649307926, 1862073138691951201],
        [-2094412931197885071, 8205408341075863039],
    ]


def test_buckets_cut_each_octave_evenly():
    values = [None, -3, -2, -1, *range(16)]
    ids = encode(values)["ids"][:, 0].tolist()
    groups = [[value for value, other in zip(values, ids, strict=True) if other == id] for id in dict.fromkeys(ids)]
    assert groups == [[None], [-3], [-2], [-1], [0], [1], [2], [3, 4], [5, 6], [7, 8, 9, 10], [11, 12, 13, 14], [15]]
    assert len(set(encode(list(range(63, 127)), buckets_per_octave=8)["ids"][:, 0])) == 8


def test_dense_is_a_scaled_signed_logarithm():
    dense = encode([None, 0, -3, 1e18], dense_scale=0.5)["dense"]
    assert dense.dtype == np.float32
    np.testing.assert_allclose(dense[:, 0], [0, 0, -np.log(4) / 2, np.log(1e18) / 2], rtol=1e-6)


def test_every_byte_and_the_column_count():
    strings = ["a" * size for size in range(20)] + ["a" * at + "b" + "a" * (19 - at) for at in range(20)]
    encoding = Encoding((), ("x", "y"))
    ids = encoding.encode(encoding.select(pa.table({"y": strings, "x": strings})))["ids"]
    assert len(np.unique(ids)) == 80


def test_a_row_encodes_the_same_in_any_batch():
    numbers, strings = [None, 5, -7, 123_456], ["a", "", "0123456789", "zz"]
    whole = encode(numbers, strings)
    for row in range(4):
        alone = encode(numbers[row : row + 1], strings[row : row + 1])
        np.testing.assert_equal(alone, {name: array[row : row + 1] for name, array in whole.items()})


def test_json_round_trip():
    encoding = Encoding(buckets_per_octave=3, dense_scale=0.1)
    assert Encoding.from_json(encoding.to_json()) == encoding


@pytest.mark.parametrize("change", [{"version": 2}, {"colour": 1}, {"buckets_per_octave": 0}, {"dense_scale": -1}])
def test_an_unknown_encoding_is_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Encoding.from_json(json.dumps(json.loads(Encoding().to_json()) | change))
