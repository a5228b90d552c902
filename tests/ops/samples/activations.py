from support.samples import floats, ints, sample

for kind in (
    *("logsigmoid", "softplus", "softsign", "stanh", "tanh_shrink", "elu", "selu", "swish", "mish", "gelu", "erf"),
    *("log_softmax", "exp", "abs", "sin", "cos", "atan", "floor", "ceil", "round", "sign", "brelu", "relu6"),
    *("leaky_relu", "hard_sigmoid", "hard_swish", "thresholded_relu", "hard_shrink", "softshrink"),
):
    sample(kind, floats(4, 5, low=-7, high=7))
for kind in ("log", "sqrt", "rsqrt", "reciprocal", "asin", "acos"):
    sample(kind, floats(3, 4, low=0.1, high=0.9))
sample("gelu", floats(3, 4, low=-3, high=3), approximate=True)
sample("soft_relu", floats(3, 4, low=-3, high=3), threshold=2.0)
sample("softmax", floats(2, 3, 4), axis=1)
sample("clip", floats(3, 4), min=-0.5, max=0.3)
sample("clip", ints(9, 3, 4), min=2.0, max=float("inf"))
sample("hard_swish", floats(3, 4, low=-3, high=3), threshold=2.0, scale=3.0, offset=1.0)
sample("leaky_relu", floats(3, 4), alpha=2.0)
sample("swish", floats(3, 4), beta=1.7)
