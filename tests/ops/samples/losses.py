import psfluid as fluid
from psfluid.api.layer import emit
from support.samples import floats, ints, sample, scenario, values

sample("softmax_with_cross_entropy", floats(2, 3, 4), ints(3, 2, 1, 4), axis=1, ignore_index=1)
sample("softmax_with_cross_entropy", floats(2, 3), floats(2, 3, low=0), soft_label=True)
sample("cross_entropy", floats(3, 4, low=0.1), values([[0], [1], [3]]), ignore_index=1)
sample("cross_entropy", floats(3, 4, low=0.1), floats(3, 4, low=0), soft_label=True)
sample("sigmoid_cross_entropy_with_logits", floats(2, 3, low=-4, high=4), floats(2, 3, low=0))
sample("sigmoid_cross_entropy_with_logits", floats(3), values([1, -1, 0], "float64"), ignore_index=-1, normalize=True)
sample("log_loss", floats(4, 1, low=0.1, high=0.9), floats(4, 1, low=0))
sample("label_smooth", floats(2, 3, low=0), floats(1, 3, low=0, fixed=True), epsilon=0.2)
sample("huber_loss", floats(6, 1), floats(6, 1), delta=0.5)
sample("smooth_l1_loss", floats(2, 3, 2), floats(2, 3, 2), floats(2, 3, 2), floats(2, 3, 2), sigma=1.5)
sample("margin_rank_loss", floats(4, 1), floats(4, 1), values([[1], [-1], [1], [-1]], "float64"), margin=0.3)
sample("rank_loss", floats(4, 1, low=0), floats(4, 1), floats(4, 1))
sample("bpr_loss", floats(3, 4), ints(4, 3, 1))


def row_loss(type, *inputs, **attrs):
    """Only the first output is differentiable. The inputs follow X, W and Bias."""
    tables = floats(3, 4), floats(5, 4, fixed=True), floats(5, 1, fixed=True)
    scenario(type, lambda *variables: emit(type, *variables, **attrs)[0], *tables, *inputs)


row_loss("nce", ints(5, 3, 2), floats(3, 1, low=0), num_total_classes=5, num_neg_samples=3)
row_loss("nce", ints(5, 3, 1), num_total_classes=5, sampler=1, is_sparse=True)
row_loss("hierarchical_sigmoid", ints(6, 3, 1), num_classes=6)
row_loss("hierarchical_sigmoid", ints(6, 3, 1), values([[0, 1], [4, -1], [0, 2]]), ints(2, 3, 2), is_sparse=True)
scenario(
    "nce",
    lambda x, y: fluid.layers.nce(x, y, 3, bias_attr=False, sampler="custom_dist", custom_dist=[0.2, 0.7, 0.1]),
    *(floats(4, 2), ints(3, 4, 1)),
)
