from support.samples import floats, sample

sample("reshape", floats(2, 3, 4), shape=[0, -1, 2])
sample("reshape_like", floats(2, 3), floats(3, 2, grad=False))
sample("concat", [floats(2, 3), floats(2, 1)], axis=-1)
