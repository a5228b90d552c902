from psfluid import layers
from support.samples import floats, ints, sample, scenario, values


def numbers(*data):
    return values(data, "int32", fixed=True)


sample("shape", floats(2, 3))
sample("reshape", floats(2, 3, 4), shape=[0, -1, 2])
sample("reshape", floats(2, 3, 4), [numbers(0, 12)], shape=[-1, -1])
sample("reshape_like", floats(2, 3), floats(3, 2, grad=False))
sample("flatten", floats(2, 3, 4), axis=2)
sample("squeeze", floats(3, 1, 2, lod=[[1, 2]]))
sample("unsqueeze", floats(2, 3), axes=[0, -1])
sample("transpose", floats(2, 3, 4), axis=[2, 0, 1])
sample("reverse", floats(2, 3), axis=[-1])
sample("expand", floats(2, 3), expand_times=[2, 3])
sample("expand_as", floats(2, 1), floats(4, 3, grad=False))
sample("pad", floats(2, 3), paddings=[1, 0, 0, 2], pad_value=0.5)

sample("concat", [floats(2, 3), floats(2, 1)], axis=-1)
sample("concat", [floats(2, 3), floats(2, 1)], numbers(1))
sample("concat", [floats(3, 2, lod=[[1, 2]]), floats(2, 2, lod=[[0, 2]])], axis=0)
sample("split", floats(2, 6), axis=1, sections=[1, -1, 2])
sample("split", floats(4, 2), numbers(0), num=2)
sample("stack", [floats(2, 3), floats(2, 3)], axis=-1)
sample("unstack", floats(2, 3), axis=1, num=3)
sample("unstack", floats(2), num=2)

scenario("slice", lambda x, i: [x[i, 1:], x[1, 2, 3], x[..., :i]], floats(2, 3, 4), numbers(-1))
scenario("strided_slice", lambda x, i: [x[::-1, 0, ::2], x[:, 0:3:i]], floats(2, 3, 4), numbers(2))
sample("gather", floats(4, 2), values([3, 0, 3]))
sample("gather", floats(4), values([[1], [1]]))
sample("gather_nd", floats(3, 2, 2), values([[2, 1], [0, 0], [2, 1]]))
sample("gather_nd", floats(3, 2), values([2, 1], fixed=True))
for overwrite in (True, False):
    sample("scatter", floats(4, 2), values([2, 0, 2]), floats(3, 2), overwrite=overwrite)
sample("one_hot", values([[1], [7]]), depth=3, allow_out_of_range=True)
sample("one_hot_v2", ints(3, 2, 2), numbers(3))
sample("shard_index", ints(20, 4, 1), index_num=20, nshards=2, shard_id=1)
sample("where_index", ints(2, 3, 2, dtype="bool"))

sample("arg_max", floats(2, 3), axis=-1)
sample("arg_min", floats(3))
sample("argsort", floats(4, 3), axis=0, descending=True)
for k in (1, 3):
    sample("top_k", floats(2, 2, 5), k=k)
sample("top_k", values([[1, 3, 3, 0, 3]]), numbers(2))

sample("fill_constant_batch_size_like", floats(3, 2, lod=[[1, 2]]), shape=[4, -1], output_dim_idx=1)
sample("range", numbers(5), numbers(0), numbers(-2))
scenario("fill_constant", lambda n, x: layers.fill_constant([n, 2], "float32", x), numbers(3), floats(1))
scenario("uniform_random", lambda n: layers.uniform_random([n, 2]), numbers(3))
