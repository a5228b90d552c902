import numpy as np

import psfluid as fluid
from psfluid.api.layer import emit
from support.samples import floats, ints, sample, scenario, values

sample("fill_constant", shape=[2, 3], dtype="int64", value=7)
sample("fill_any_like", floats(2, 3), value=2.0)
sample("assign_value", values=np.arange(6.0).reshape(2, 3))
for law in ("uniform_random", "gaussian_random", "truncated_gaussian_random"):
    sample(law, shape=[2, 3])
for sparse in (False, True):
    sample("lookup_table", values([[1], [4], [1], [0]], lod=[[3, 1]]), floats(5, 3, fixed=True), is_sparse=sparse)
    sample("lookup_table_v2", ints(5, 4, 2), floats(5, 3, fixed=True), is_sparse=sparse, padding_idx=2)
scenario(
    "lookup_table_grad",
    lambda ids, w, d_out: emit("lookup_table_grad", ids, w, d_out, padding_idx=2),
    *(ints(5, 4, 1), floats(5, 3, fixed=True, grad=False), floats(4, 3)),
)


def one_step(optimizer, height):
    """Train a table and a layer for one step, and look at both afterwards."""

    def build(ids):
        def forward():
            return fluid.layers.fc(fluid.embedding(ids, [height, 3], True, param_attr="table"), 2, 1, "w", "b")

        optimizer().minimize(fluid.layers.mean(fluid.layers.square(forward())))
        return forward()

    return build


for optimizer in (
    lambda: fluid.optimizer.SGD(0.1),
    lambda: fluid.optimizer.Momentum(0.1, 0.9, use_nesterov=True),
    lambda: fluid.optimizer.Adagrad(0.1),
    lambda: fluid.optimizer.Adam(0.1, lazy_mode=True),
):
    for height in (5, None):
        scenario(optimizer().type, one_step(optimizer, height), ints(5, 4, 2))
