import numpy as np
import pyarrow as pa
import pytest

from psfluid.data.feeds import take
from psfluid.data.tensors import as_feed
from psfluid.ir.types import VarType

INT64, FLOAT32 = np.dtype("int64"), np.dtype("float32")


def test_columns_take_their_variables_types():
    images = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8.0).reshape(2, 2, 2))
    table = pa.table({"points": [[[1, 2], [3, 4]], [[5, 6]]], "image": images, "id": np.uint64([2**64 - 1, 3])})
    types = VarType((None, 2), FLOAT32, 1), VarType((None, 1, 2, 2), FLOAT32), VarType((None, 1), INT64)
    feed = take(as_feed(table, dict(zip(table.column_names, types, strict=True))), np.array([1, 0]))
    assert (feed["points"].data.tolist(), feed["points"].lod[0].tolist()) == ([[5, 6], [1, 2], [3, 4]], [0, 1, 3])
    assert (feed["image"].dtype, feed["image"][0].tolist()) == (FLOAT32, [[[4, 5], [6, 7]]])
    assert feed["id"].tolist() == [[3], [-1]]


@pytest.mark.parametrize(
    ("cells", "cause"), [([[1, 2, 3], [4]], "must have 2"), ([[1, None]], "missing"), ([[1, 2.5]], "truncated")]
)
def test_a_column_that_does_not_fit_is_refused(cells, cause):
    with pytest.raises(ValueError, match=f"'x'.*{cause}"):
        as_feed(pa.table({"x": cells}), {"x": VarType((None, 2), INT64)})
