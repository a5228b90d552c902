from psfluid.api.layer import emit
from support.samples import floats, sample, scenario, values


def vectors(count, length):
    return [floats(length, low=0.5, high=2, fixed=True) for _ in range(count)]


def first_output(type, *inputs, **attrs):
    """The other outputs are statistics, through which no gradient is meant to pass."""
    scenario(type, lambda *variables: emit(type, *variables, **attrs)[0], *inputs)


for implementation in ("downgrade_in_infer", "upscale_in_train"):
    for is_test in (False, True):
        sample("dropout", floats(5, 3, lod=[[2, 3]]), dropout_implementation=implementation, is_test=is_test)
sample("shuffle_batch", floats(3, 2, 2))
sample("shuffle_batch", floats(5, 2), values([7], fixed=True))
first_output("layer_norm", floats(2, 3, 2), *vectors(2, 6))
first_output("layer_norm", floats(2, 3, 4), begin_norm_axis=2)
first_output("norm", floats(2, 3, 2), axis=1)
first_output("norm", floats(3), axis=-1)
first_output("batch_norm", floats(3, 2, 2, 2), *vectors(4, 2))
first_output("batch_norm", floats(3, 2, 4), *vectors(4, 4), floats(1, low=0), data_layout="NHWC")
first_output("batch_norm", floats(3, 2), *vectors(4, 2), use_global_stats=True)
first_output("batch_norm", floats(1, 2), *vectors(4, 2))
first_output("data_norm", floats(3, 4), *vectors(3, 4))
first_output("data_norm", floats(3, 4), *vectors(5, 4), slot_dim=2)
