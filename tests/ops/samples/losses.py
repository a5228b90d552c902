from support.samples import floats, ints, sample, values

sample("softmax_with_cross_entropy", floats(2, 3, 4), ints(3, 2, 1, 4), axis=1, ignore_index=1)
sample("softmax_with_cross_entropy", floats(2, 3), floats(2, 3, low=0), soft_label=True)
sample("cross_entropy", floats(3, 4, low=0.1), values([[0], [1], [3]]), ignore_index=1)
sample("cross_entropy", floats(3, 4, low=0.1), floats(3, 4, low=0), soft_label=True)
sample("sigmoid_cross_entropy_with_logits", floats(2, 3, low=-4, high=4), floats(2, 3, low=0))
sample("sigmoid_cross_entropy_with_logits", floats(3), values([1, -1, 0], "float64"), ignore_index=-1, normalize=True)
sample("log_loss", floats(4, 1, low=0.1, high=0.9), floats(4, 1, low=0))
