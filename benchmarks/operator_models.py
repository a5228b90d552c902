"""The small models that operators.py times, written once for psfluid and for Fluid 1.8.5.

Each takes a `Kit` and one of its two sizes, and returns its output.
"""

import numpy as np

MODELS = {}


class Kit:
    """Declares a model's inputs, and makes up their seeded values."""

    def __init__(self, fluid):
        self.fluid, self.layers, self.random = fluid, fluid.layers, np.random.RandomState(0)
        self.feed, self.differentiable = {}, []

    def given(self, value, lengths=None):
        name = f"input{len(self.feed)}"
        self.feed[name] = self.fluid.LoDTensor()
        self.feed[name].set(value, self.fluid.CPUPlace())
        if lengths:
            self.feed[name].set_recursive_sequence_lengths([lengths])
        shape = [None, *value.shape[1:]] if lengths else list(value.shape)
        return self.fluid.data(name, shape, value.dtype.name, lod_level=int(bool(lengths)))

    def floats(self, *shape, lengths=None):
        variable = self.given(self.random.randn(*shape).astype(np.float32), lengths)
        variable.stop_gradient = False
        self.differentiable.append(variable)
        return variable

    def ids(self, bound, *shape, lengths=None):
        return self.given(self.random.randint(bound, size=shape).astype(np.int64), lengths)

    def lengths(self, count):
        """Of `count` sequences, from 1 to 40. The same on every call."""
        return np.random.RandomState(1).randint(1, 41, count).tolist()

    def sequences(self, count, width):
        return self.floats(sum(self.lengths(count)), width, lengths=self.lengths(count))

    def words(self, count, bound):
        return self.ids(bound, sum(self.lengths(count)), 1, lengths=self.lengths(count))


def model(small, large):
    def register(build):
        MODELS[build.__name__] = build, small, large

    return register


def layer(name, make, sizes, function=None, **options):
    """Register a model that is one layer, on the input that the method `make` of a Kit gives."""

    def build(k, *size):
        return getattr(k.layers, function or name)(make(k, *size), **options)

    MODELS[name] = (build, *sizes)


IMAGES = (4, 8, 14, 14), (32, 32, 28, 28)
MATRICES = (32, 64), (1024, 512)
SEQUENCES = (8, 16), (256, 128)

layer("conv3x3", Kit.floats, IMAGES, "conv2d", num_filters=32, filter_size=3, padding=1)
layer("conv5x5_rgb", Kit.floats, ((4, 3, 16, 16), (32, 3, 64, 64)), "conv2d", num_filters=16, filter_size=5)
layer("conv_strided", Kit.floats, IMAGES, "conv2d", num_filters=64, filter_size=3, padding=1, stride=2)
layer("conv1x1", Kit.floats, IMAGES, "conv2d", num_filters=64, filter_size=1)
layer("conv_grouped", Kit.floats, IMAGES, "conv2d", num_filters=32, filter_size=3, padding=1, groups=4)
layer("conv_transpose", Kit.floats, IMAGES, "conv2d_transpose", num_filters=16, filter_size=4, padding=1, stride=2)


@model(*IMAGES)
def conv_depthwise(k, *shape):
    return k.layers.conv2d(k.floats(*shape), shape[1], 3, padding=1, groups=shape[1])


layer("max_pool", Kit.floats, IMAGES, "pool2d", pool_size=2, pool_stride=2)
layer("max_pool_overlapping", Kit.floats, IMAGES, "pool2d", pool_size=3, pool_stride=2, pool_padding=1)
layer("average_pool", Kit.floats, IMAGES, "pool2d", pool_size=2, pool_stride=2, pool_type="avg")
layer("global_pool", Kit.floats, IMAGES, "pool2d", pool_type="avg", global_pooling=True)
layer("batch_norm_images", Kit.floats, IMAGES, "batch_norm")
for name in ("batch_norm", "layer_norm", "data_norm", "softmax"):
    layer(name, Kit.floats, MATRICES)
layer("l2_normalize", Kit.floats, MATRICES, axis=1)


@model((4, 16, 32), (16, 128, 256))
def attention(k, *shape):
    x = k.floats(*shape)
    queries, keys, values = (k.layers.fc(x, shape[2], num_flatten_dims=2) for _ in range(3))
    return k.layers.layer_norm(x + k.fluid.nets.scaled_dot_product_attention(queries, keys, values, 4), 2)


@model(*SEQUENCES)
def lstm(k, count, width):
    return k.layers.dynamic_lstm(k.sequences(count, 4 * width), 4 * width)[0]


@model(*SEQUENCES)
def gru(k, count, width):
    return k.layers.dynamic_gru(k.sequences(count, 3 * width), width)


for kind in ("sum", "max", "last"):
    layer(f"sequence_pool_{kind}", Kit.sequences, SEQUENCES, "sequence_pool", pool_type=kind)
layer("sequence_conv", Kit.sequences, SEQUENCES, num_filters=64)
layer("sequence_softmax", Kit.sequences, ((8, 1), (1024, 1)))
layer("sequence_reverse", Kit.sequences, SEQUENCES)
layer("sequence_enumerate", Kit.words, ((8, 1000), (1024, 1000)), win_size=3)


@model(*SEQUENCES)
def sequence_expand(k, count, width):
    return k.layers.sequence_expand(k.floats(count, width), k.words(count, 2))


@model(*SEQUENCES)
def sequence_pad(k, count, width):
    return k.layers.sequence_pad(k.sequences(count, width), k.layers.zeros([1], "float32"))[0]


@model(*SEQUENCES)
def sequence_concat(k, count, width):
    return k.layers.sequence_concat([k.sequences(count, width), k.sequences(count, width)])


@model((8, 8), (128, 48))
def linear_chain_crf(k, count, tags):
    return k.layers.linear_chain_crf(k.sequences(count, tags), k.words(count, tags), k.fluid.ParamAttr("moves"))


@model((8, 8), (128, 48))
def crf_decoding(k, count, tags):
    k.layers.create_parameter([tags + 2, tags], "float32", "moves")
    return k.layers.crf_decoding(k.sequences(count, tags), k.fluid.ParamAttr("moves"))


@model((10, 4, 16), (50, 64, 128))
def while_loop(k, steps, batch, width):
    layers = k.layers
    step, limit = layers.zeros([1], "int64"), layers.fill_constant([1], "int64", steps)
    states = layers.array_write(k.floats(batch, width), step)
    going = layers.less_than(step, limit)
    with layers.While(going).block():
        state = layers.fc(layers.reshape(layers.array_read(states, step), [batch, width]), width, act="tanh")
        layers.array_write(state, layers.increment(step), states)
        layers.less_than(step, limit, cond=going)
    return layers.array_read(states, limit)


@model(*MATRICES)
def cond(k, *shape):
    x = k.floats(*shape)
    return k.layers.cond(k.layers.mean(x) < 1.0, lambda: k.layers.tanh(x), lambda: x * 2.0)


@model((10, 4, 16), (50, 64, 128))
def static_rnn(k, steps, batch, width):
    x, start, rnn = k.floats(steps, batch, width), k.floats(batch, width), k.layers.StaticRNN()
    with rnn.step():
        word, before = rnn.step_input(x), rnn.memory(start)
        state = k.layers.fc([word, before], width, act="tanh")
        rnn.update_memory(before, state)
        rnn.step_output(state)
    return rnn()


@model(*SEQUENCES)
def dynamic_rnn(k, count, width):
    x, rnn = k.sequences(count, width), k.layers.DynamicRNN()
    with rnn.block():
        word, before = rnn.step_input(x), rnn.memory(shape=[width])
        state = k.layers.fc([word, before], width, act="tanh")
        rnn.update_memory(before, state)
        rnn.output(state)
    return rnn()


ACTIVATIONS = "relu relu6 leaky_relu sigmoid tanh gelu elu selu swish softplus softsign hard_sigmoid hard_swish round"
for name in ACTIVATIONS.split():
    layer(name, Kit.floats, MATRICES)
layer("prelu", Kit.floats, IMAGES, mode="channel")
for name in ("reduce_sum", "reduce_mean", "reduce_max", "reduce_prod"):
    layer(name, Kit.floats, ((32, 8, 16), (1024, 26, 16)), dim=1)
for name in ("argmax", "cumsum"):
    layer(name, Kit.floats, MATRICES, axis=1)


@model(*MATRICES)
def topk(k, *shape):
    return k.layers.topk(k.floats(*shape), 5)[1]


@model(*MATRICES)
def cos_sim(k, *shape):
    return k.layers.cos_sim(k.floats(*shape), k.floats(*shape))


@model((32, 8), (1024, 16))
def stack(k, *shape):
    return k.layers.stack([k.floats(*shape) for _ in range(26)], 1)


@model((32,), (16384,))
def auc(k, rows):
    chances = k.given(k.random.dirichlet([1, 1], rows).astype(np.float32))
    return k.layers.auc(chances, k.ids(2, rows, 1))[0]


@model((32, 11), (16384, 11))
def cvm(k, rows, width):
    counts = k.given(k.random.rand(rows, 2).astype(np.float32))
    return k.layers.continuous_value_model(k.layers.square(k.floats(rows, width)), counts)


@model((32, 26, 8), (1024, 26, 16))
def factorization_machine(k, *shape):
    x, layers = k.floats(*shape), k.layers
    return layers.reduce_sum(layers.square(layers.reduce_sum(x, 1)) - layers.reduce_sum(layers.square(x), 1), 1)
