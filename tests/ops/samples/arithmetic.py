import itertools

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
for kind in ("reduce_max", "reduce_min", "reduce_prod"):
    sample(kind, floats(2, 3, 2), dim=[0, -1])
    sample(kind, floats(2, 3), reduce_all=True)
sample("reduce_prod", values([[2, 0, 3], [0, 0, 1], [1, 2, 3]], "float64", grad=True), dim=[1])
for axes in ([0], [1], [2], [1, 2]):  # large enough to be summed by BLAS
    sample("reduce_sum", floats(20, 11, 10, low=0), dim=axes)
sample("cumsum", floats(2, 3))
sample("cumsum", floats(3, 2), axis=0, exclusive=True, reverse=True)

for kind in ("max", "min", "pow", "mod", "floordiv"):
    sample(f"elementwise_{kind}", floats(2, 3, 4, low=0.5, high=3), floats(3, low=0.5, high=2, fixed=True), axis=1)
    sample(f"elementwise_{kind}", floats(3, low=0.5, high=3, fixed=True), floats(2, 3, 4, low=0.5, high=2), axis=1)
    sample(f"elementwise_{kind}", values([7, -7]), values([2, 3]))
sample("increment", floats(1), step=2.0)
sample("scale", floats(2, 3), floats(1), bias=1.0, bias_after_scale=False)
sample("pow", floats(2, 3), factor=3.0)
sample("pow", floats(2, 3, low=0.5), floats(1))
sample("pow", ints(9, 2, 3), factor=5.0)

for kind in ("less_than", "less_equal", "greater_than", "greater_equal", "equal", "not_equal"):
    sample(kind, ints(3, 2, 3), ints(3, 3))
for kind in ("logical_and", "logical_or", "logical_xor"):
    sample(kind, ints(2, 2, 3, dtype="bool"), ints(2, 2, 3, dtype="bool"))
for kind in ("logical_not", "reduce_all", "reduce_any"):
    sample(kind, ints(2, 2, 3, dtype="bool"))
for kind in ("isfinite", "isinf", "isnan", "is_empty"):
    sample(kind, floats(2, 3))

for transpose_x, transpose_y in itertools.product((False, True), repeat=2):
    for x_batch, y_batch in [((), ()), ((2,), (2,)), ((2, 3), ()), ((), (2,)), ((2, 1), (3,))]:
        x = floats(*x_batch, *((4, 3) if transpose_x else (3, 4)))
        y = floats(*y_batch, *((2, 4) if transpose_y else (4, 2)))
        sample("matmul", x, y, transpose_x=transpose_x, transpose_y=transpose_y, alpha=0.5)
for x_shape, y_shape in [((4,), (4,)), ((2, 3, 4), (4,)), ((3,), (2, 3, 4))]:
    sample("matmul", floats(*x_shape), floats(*y_shape))
