from psfluid.api.layer import emit
from support.samples import floats, sample, scenario

sample("conv2d", floats(2, 2, 4, 5), floats(3, 2, 3, 2, fixed=True))
sample(
    "conv2d",
    *(floats(2, 6, 5, 2), floats(2, 1, 2, 2, fixed=True)),
    **{"strides": [2, 1], "paddings": [0, 1, 2, 0], "dilations": [1, 2], "groups": 2, "data_format": "NHWC"},
)
sample("conv2d_transpose", floats(2, 4, 2, 3), floats(4, 3, 3, 3, fixed=True), groups=2, padding_algorithm="SAME")
sample("conv2d_transpose", floats(1, 2, 2, 2), floats(2, 1, 2, 2, fixed=True), strides=[2, 3], output_size=[5, 6])
for kind in ("max", "avg"):
    sample("pool2d", floats(2, 2, 5, 4), pooling_type=kind, ksize=[3, 2], strides=[2, 2], paddings=[1, 1])
    sample("pool2d", floats(2, 3, 3, 2), pooling_type=kind, global_pooling=True, data_format="NHWC")
sample("pool2d", floats(1, 1, 5, 5), pooling_type="avg", ksize=[2, 2], strides=[2, 2], ceil_mode=True, exclusive=False)
for mode, slopes in {"all": [1], "channel": [1, 3, 1, 1], "element": [1, 3, 2]}.items():
    sample("prelu", floats(2, 3, 2), floats(*slopes, fixed=True), mode=mode)
sample("cos_sim", floats(3, 2, 2), floats(3, 2, 2))
sample("cos_sim", floats(3, 4, lod=[[1, 2]]), floats(1, 4))
sample("bilinear_tensor_product", floats(3, 2), floats(3, 4), floats(2, 2, 4, fixed=True), floats(1, 2, fixed=True))
sample("add_position_encoding", floats(2, 3, 4), alpha=0.5, beta=2.0)
sample("add_position_encoding", floats(5, 2, lod=[[3, 0, 2]]))
for use_cvm in (False, True):  # what flows back to the counts is no derivative, so they are not differentiated
    scenario(
        "cvm",
        lambda counts, x, cvm, use=use_cvm: emit("cvm", emit("concat", [counts, x], axis=1), cvm, use_cvm=use),
        *(floats(3, 2, low=0, grad=False, lod=[[2, 1]]), floats(3, 2), floats(2, 2, grad=False)),
    )
