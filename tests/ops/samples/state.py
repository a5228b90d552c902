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
    sample(
        "lookup_table_v2", ints(5, 4, 2), floats(5, 3, fixed=True), is_sparse=sparse, padding_idx=-1 if sparse else 2
    )
scenario(
    "lookups",
    lambda first, second, w: emit("lookups", [first, second], w, each="lookup_table", padding_idx=1),
    *(values([[1], [4], [1], [0]], lod=[[3, 1]]), ints(5, 2, 3), floats(5, 3, fixed=True)),
)
scenario(
    "lookup_table_grad",
    lambda ids, d_out: emit("lookup_table_grad", ids, d_out, padding_idx=2, height=5),
    *(ints(5, 4, 1), floats(4, 3)),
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
    lambda: fluid.optimizer.RowwiseAdagrad(0.1, regularization=fluid.regularizer.L2Decay(0.1)),
    lambda: fluid.optimizer.Adam(0.1, lazy_mode=True, regularization=fluid.regularizer.L1Decay(0.1)),
    lambda: fluid.optimizer.Adamax(0.1, grad_clip=fluid.clip.GradientClipByValue(0.01)),
    lambda: fluid.optimizer.DecayedAdagrad(0.1, grad_clip=fluid.clip.GradientClipByGlobalNorm(0.01)),
    lambda: fluid.optimizer.Adadelta(0.1),
    lambda: fluid.optimizer.RMSProp(0.1, momentum=0.5, centered=True),
    lambda: fluid.optimizer.Ftrl(0.1, l1=0.001, l2=0.1),
):
    for height in (5, None):
        scenario(optimizer().type, one_step(optimizer, height), ints(5, 4, 2))
scenario("lamb", one_step(lambda: fluid.optimizer.Lamb(0.1), 5), ints(5, 4, 2))

sample("moving_average", floats(2, 3), values([0.9], "float32"), floats(2, 3))
sample("squared_l2_norm", floats(2, 3))
for limit in (0.5, 10.0):
    sample("clip_by_norm", floats(2, 3), max_norm=limit)
    scenario("clip_by_norm", lambda x, limit=limit: fluid.layers.clip_by_norm(x, limit), floats(2, 3))
