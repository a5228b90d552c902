from support.samples import floats, ints, sample, values

for kind in ("add", "sub", "mul", "div"):
    sample(f"elementwise_{kind}", floats(2, 3), floats(2, 3, low=0.5))
    sample(f"elementwise_{kind}", floats(2, 3, 4), floats(3, low=0.5, fixed=True), axis=1)
    sample(f"elementwise_{kind}", floats(3, fixed=True), floats(2, 3, 4, low=0.5), axis=1)
    sample(f"elementwise_{kind}", floats(1, 3, 1), floats(2, 1, 4, low=0.5))
    sample(f"elementwise_{kind}", floats(3, 2, 2, lod=[[1, 2]]), floats(3, 1, low=0.5), axis=0)
sample("elementwise_div", values([7, -7]), values([2, 2]))
sample("sum_to", floats(2, 3, 4), floats(3, grad=False), axis=1)
sample("scale", floats(2, 3), scale=2.0, bias=1.0, bias_after_scale=False)
sample("scale", ints(9, 2, 3), scale=2.0, bias=1.0)
sample("sum", [floats(2, 3), floats(2, 3), floats(2, 3)])
sample("cast", floats(2, 3), out_dtype="float64")
sample("assign", floats(3, 2, lod=[[1, 2]]))
for kind in ("relu", "sigmoid", "tanh", "square", "softmax"):
    sample(kind, floats(3, 4, low=-3, high=3))
sample("mul", floats(2, 3, 4), floats(4, 2), x_num_col_dims=2)
sample("mul", floats(3, 4), floats(4, 1))
sample("mean", floats(2, 3))
for kind in ("reduce_sum", "reduce_mean"):
    sample(kind, floats(2, 3, 2), dim=[0, -1])
    sample(kind, floats(2, 3), reduce_all=True, keep_dim=True)
