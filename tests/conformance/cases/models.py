"""Ten-step loss curves of small whole models, fed through DataFeeder."""

import numpy as np
from kit import case, fit, words

model = case(tol=1e-3)


def ids(fluid, name, lod_level=0):
    return fluid.layers.data(name, [1], dtype="int64", lod_level=lod_level)


def classify(fluid, features, label, classes):
    L = fluid.layers
    predict = L.fc(features, classes, act="softmax")
    return predict, L.mean(L.cross_entropy(predict, label))


@model
def linear_regression(fluid):
    L = fluid.layers
    x, y = L.data("x", [13]), L.data("y", [1])
    loss = L.mean(L.square_error_cost(L.fc(x, 1), y))
    return fit(fluid, [x, y], loss, fluid.optimizer.SGD(0.05), lambda r: (r.randn(13), r.randn(1)))


@model
def lenet(fluid):
    L = fluid.layers
    image, label = L.data("image", [1, 12, 12]), ids(fluid, "label")
    first = L.batch_norm(fluid.nets.simple_img_conv_pool(image, 3, 3, pool_size=2, pool_stride=2, act="relu"))
    predict, loss = classify(fluid, fluid.nets.simple_img_conv_pool(first, 4, 2, 2, 2, act="relu"), label, 4)
    return fit(
        fluid,
        [image, label],
        loss,
        fluid.optimizer.Momentum(0.02, 0.9),
        lambda r: (r.randn(144), r.randint(4)),
        watch=[L.accuracy(predict, label)],
    )


@model
def resnet(fluid):
    L = fluid.layers

    def conv_bn(x, channels, size, stride, act=None):
        return L.batch_norm(L.conv2d(x, channels, size, stride, padding=size // 2, bias_attr=False), act=act)

    def block(x, channels, stride):
        shortcut = x if x.shape[1] == channels else conv_bn(x, channels, 1, stride)
        return L.elementwise_add(conv_bn(conv_bn(x, channels, 3, stride, "relu"), channels, 3, 1), shortcut, act="relu")

    image, label = L.data("image", [2, 6, 6]), ids(fluid, "label")
    features = block(block(conv_bn(image, 3, 3, 1, "relu"), 3, 1), 4, 2)
    _, loss = classify(fluid, L.pool2d(features, pool_type="avg", global_pooling=True), label, 3)
    optimizer = fluid.optimizer.Momentum(0.05, 0.9, regularization=fluid.regularizer.L2Decay(1e-3))
    return fit(fluid, [image, label], loss, optimizer, lambda r: (r.randn(2, 6, 6), r.randint(3)))


@model
def word2vec_ngram(fluid):
    L = fluid.layers
    feeds = [ids(fluid, f"word{i}") for i in range(5)]
    context = [L.embedding(w, [15, 4], is_sparse=True, param_attr="shared_w") for w in feeds[:4]]
    _, loss = classify(fluid, L.fc(L.concat(context, axis=1), 8, act="sigmoid"), feeds[4], 15)
    return fit(fluid, feeds, loss, fluid.optimizer.Adagrad(0.1), lambda r: words(r, 15, 5, 5))


@model
def word2vec_negative_sampling(fluid):
    L = fluid.layers
    centre, targets = ids(fluid, "centre"), L.data("targets", [4, 1], dtype="int64")
    truth = L.data("truth", [4])
    vector = L.unsqueeze(L.embedding(centre, [15, 4], is_sparse=True, param_attr="input"), [1])
    logits = L.matmul(vector, L.embedding(targets, [15, 4], is_sparse=True, param_attr="output"), transpose_y=True)
    logits = L.squeeze(logits, [1]) + L.reshape(
        L.embedding(targets, [15, 1], is_sparse=True, param_attr="bias"), [-1, 4]
    )
    loss = L.reduce_mean(L.reduce_sum(L.sigmoid_cross_entropy_with_logits(logits, truth), dim=1))
    return fit(
        fluid,
        [centre, targets, truth],
        loss,
        fluid.optimizer.SGD(L.exponential_decay(1.0, 4, 0.8, True)),
        lambda r: (r.randint(15), words(r, 15, 4, 4), [1, 0, 0, 0]),
    )


@model
def movielens_two_towers(fluid):
    L = fluid.layers
    user, job, movie = (ids(fluid, name) for name in ("user", "job", "movie"))
    genres, title, score = ids(fluid, "genres", 1), ids(fluid, "title", 1), L.data("score", [1])

    def embed(x):
        return L.embedding(x, [10, 4], is_sparse=True)

    left = L.fc(L.concat([L.fc(embed(user), 4), L.fc(embed(job), 3)], axis=1), 6, act="tanh")
    right = L.fc(
        L.concat(
            [
                L.fc(embed(movie), 4),
                L.sequence_pool(embed(genres), "sum"),
                fluid.nets.sequence_conv_pool(embed(title), 4, 3, act="tanh", pool_type="sum"),
            ],
            axis=1,
        ),
        6,
        act="tanh",
    )
    loss = L.mean(L.square_error_cost(L.scale(L.cos_sim(left, right), 5.0), score))
    return fit(
        fluid,
        [user, job, movie, genres, title, score],
        loss,
        fluid.optimizer.SGD(0.01),
        lambda r: [*words(r, 10, 3, 3), words(r, 10, 1, 3), words(r, 10), r.randint(1, 6)],
    )


@model
def sentiment_conv(fluid):
    text, label = ids(fluid, "text", 1), ids(fluid, "label")
    emb = fluid.layers.embedding(text, [20, 4], is_sparse=True)
    convs = [fluid.nets.sequence_conv_pool(emb, 5, size, act="tanh", pool_type="sqrt") for size in (3, 4)]
    predict, loss = classify(fluid, convs, label, 2)
    return fit(
        fluid,
        [text, label],
        loss,
        fluid.optimizer.Adagrad(0.05),
        lambda r: (words(r, 20, 2, 7), r.randint(2)),
        watch=[fluid.layers.accuracy(predict, label)],
    )


@model
def sentiment_stacked_lstm(fluid):
    L = fluid.layers
    text, label = ids(fluid, "text", 1), ids(fluid, "label")
    layer = [L.embedding(text, [20, 4], is_sparse=True)]
    for depth in range(3):
        projected = L.fc(layer, 12)
        layer = [projected, L.dynamic_lstm(projected, 12, is_reverse=depth % 2 == 1)[0]]
    _, loss = classify(fluid, [L.sequence_pool(x, "max") for x in layer], label, 2)
    return fit(
        fluid,
        [text, label],
        loss,
        fluid.optimizer.Adam(0.01),
        lambda r: (words(r, 20, 2, 6), r.randint(2)),
        sparse_adam=True,
    )


@model
def ctr_dnn(fluid):
    L = fluid.layers
    dense, slots, label = L.data("dense", [4]), [ids(fluid, f"C{i}", 1) for i in range(4)], ids(fluid, "label")
    attr = fluid.ParamAttr(name="SparseFeatFactors", initializer=fluid.initializer.Uniform())
    x = L.concat(
        [L.sequence_pool(L.embedding(s, [40, 3], is_sparse=True, param_attr=attr), "sum") for s in slots] + [dense],
        axis=1,
    )
    for size in (8, 8):
        x = L.fc(
            x,
            size,
            act="relu",
            param_attr=fluid.ParamAttr(initializer=fluid.initializer.Normal(scale=x.shape[1] ** -0.5)),
        )
    predict, loss = classify(fluid, x, label, 2)
    return fit(
        fluid,
        [dense, *slots, label],
        loss,
        fluid.optimizer.Adam(0.02),
        lambda r: [r.rand(4)] + [words(r, 40, 1, 3) for _ in slots] + [r.randint(2)],
        watch=[L.auc(predict, label, num_thresholds=15)[0]],
        batch=8,
        sparse_adam=True,
    )


@model
def deepfm(fluid):
    L = fluid.layers
    index, value, label = L.data("index", [5], dtype="int64"), L.data("value", [5]), L.data("label", [1])
    flat, scale = L.reshape(index, [-1, 1]), L.reshape(value, [-1, 5, 1])

    def lookup(width):
        return L.reshape(L.embedding(flat, [30, width], is_sparse=True, padding_idx=0), [-1, 5, width]) * scale

    first, factors = L.reduce_sum(lookup(1), 1), lookup(4)
    second = 0.5 * L.reduce_sum(
        L.square(L.reduce_sum(factors, 1)) - L.reduce_sum(L.square(factors), 1), 1, keep_dim=True
    )
    deep = L.fc(L.fc(L.reshape(factors, [-1, 20]), 8, act="relu"), 1)
    loss = L.reduce_sum(L.log_loss(L.sigmoid(first + second + deep), label))
    optimizer = fluid.optimizer.SGD(0.05, regularization=fluid.regularizer.L2DecayRegularizer(1e-2))
    return fit(fluid, [index, value, label], loss, optimizer, lambda r: (words(r, 30, 5, 5), r.rand(5), r.randint(2)))


@model
def wide_and_deep(fluid):
    L = fluid.layers
    crosses, fields, label = ids(fluid, "crosses", 1), L.data("fields", [3], dtype="int64"), ids(fluid, "label")
    wide = L.sequence_pool(L.embedding(crosses, [50, 1], is_sparse=True), "sum")
    deep = L.fc(L.fc(fluid.embedding(fields, [12, 4], is_sparse=True), 8, act="relu"), 1)
    loss = L.mean(L.sigmoid_cross_entropy_with_logits(L.elementwise_add(wide, deep), L.cast(label, "float32")))
    return fit(
        fluid,
        [crosses, fields, label],
        loss,
        fluid.optimizer.Adam(0.03, lazy_mode=True),
        lambda r: (words(r, 50), words(r, 12, 3, 3), r.randint(2)),
        sparse_adam=True,
    )


@model
def din_attention(fluid):
    L = fluid.layers
    history, target, label = ids(fluid, "history", 1), ids(fluid, "target"), L.data("label", [1])
    seen, item = (L.embedding(x, [20, 4], is_sparse=True, param_attr="item") for x in (history, target))
    query = L.sequence_expand(item, seen)
    scores = L.fc(L.fc(L.concat([seen, query, seen - query, seen * query], axis=1), 6, act="sigmoid"), 1)
    interest = L.sequence_pool(L.elementwise_mul(seen, L.sequence_softmax(scores), axis=0), "sum")
    logit = L.fc(L.fc(L.concat([interest, item], axis=1), 6, act="tanh"), 1)
    loss = L.mean(L.sigmoid_cross_entropy_with_logits(logit, label))
    optimizer = fluid.optimizer.SGD(
        L.piecewise_decay([5], [0.8, 0.2]), grad_clip=fluid.clip.GradientClipByGlobalNorm(0.3)
    )
    return fit(fluid, [history, target, label], loss, optimizer, lambda r: (words(r, 20), r.randint(20), r.randint(2)))


@model
def gru4rec(fluid):
    L = fluid.layers
    source, following = ids(fluid, "source", 1), ids(fluid, "following", 1)
    emb = L.embedding(source, [15, 4], is_sparse=True, param_attr=fluid.ParamAttr(learning_rate=3.0))
    _predict, loss = classify(fluid, L.dynamic_gru(L.fc(emb, 15), 5), following, 15)

    def sample(r):
        session = words(r, 15, 2, 6)
        return session[:-1], session[1:]

    return fit(fluid, [source, following], loss, fluid.optimizer.Adagrad(0.05), sample)


@model
def dssm(fluid):
    L = fluid.layers
    feeds = [ids(fluid, name, 1) for name in ("query", "clicked", "skipped0", "skipped1")]

    def tower(x, name):
        bag = L.softsign(L.sequence_pool(L.embedding(x, [30, 6], is_sparse=True, param_attr="terms"), "sum"))
        return L.fc(bag, 5, act="tanh", param_attr=name + ".w", bias_attr=name + ".b")

    query = tower(feeds[0], "query")
    chance = L.softmax(3 * L.concat([L.cos_sim(query, tower(doc, "doc")) for doc in feeds[1:]], axis=1))
    loss = L.mean(-L.log(L.slice(chance, axes=[1], starts=[0], ends=[1])))
    return fit(fluid, feeds, loss, fluid.optimizer.SGD(0.05), lambda r: [words(r, 30) for _ in feeds])


@model
def seq2seq_attention(fluid):
    L = fluid.layers
    source, target, following = (ids(fluid, name, 1) for name in ("source", "target", "following"))
    emb = L.embedding(source, [12, 4])
    forward, backward = (L.dynamic_gru(L.fc(emb, 9, bias_attr=False), 3, is_reverse=flag) for flag in (False, True))
    encoded = L.concat([forward, backward], axis=1)
    keys, boot = L.fc(encoded, 4, bias_attr=False), L.fc(L.sequence_first_step(backward), 4, act="tanh")
    inputs, rnn = L.embedding(target, [12, 4]), L.DynamicRNN()
    with rnn.block():
        word, values, own_keys = rnn.step_input(inputs), rnn.static_input(encoded), rnn.static_input(keys)
        state = rnn.memory(init=boot, need_reorder=True)
        mixed = L.tanh(own_keys + L.sequence_expand(L.fc(state, 4, bias_attr=False), own_keys))
        attention = L.sequence_softmax(L.fc(mixed, 1, bias_attr=False))
        context = L.sequence_pool(L.elementwise_mul(values, L.reshape(attention, [-1]), axis=0), "sum")
        hidden = L.gru_unit(L.fc([context, word], 12, bias_attr=False), state, 12)[0]
        rnn.update_memory(state, hidden)
        rnn.output(L.fc(hidden, 12, act="softmax"))
    loss = L.mean(L.cross_entropy(rnn(), following))

    def sample(r):
        sentence = words(r, 12, 1, 4)
        return words(r, 12), [0, *sentence], [*sentence, 1]

    return fit(fluid, [source, target, following], loss, fluid.optimizer.Adam(0.03), sample, batch=4)


@model
def tagging_with_crf(fluid):
    L = fluid.layers
    text, tags = ids(fluid, "text", 1), ids(fluid, "tags", 1)
    emb = L.embedding(text, [20, 4], is_sparse=True)
    both = [
        L.dynamic_lstm(L.fc(emb, 12), 12, is_reverse=flag, candidate_activation="relu", cell_activation="sigmoid")[0]
        for flag in (False, True)
    ]
    emission = L.fc(both, 5)
    loss = L.mean(L.linear_chain_crf(emission, tags, fluid.ParamAttr(name="crfw", learning_rate=0.5)))

    def sample(r):
        sentence = words(r, 20)
        return sentence, [w % 5 for w in sentence]

    return fit(fluid, [text, tags], loss, fluid.optimizer.SGD(0.2), sample)


@model
def transformer_block(fluid):
    L = fluid.layers
    tokens, labels = fluid.data("tokens", [None, 4], "int64"), fluid.data("labels", [None, 4, 1], "int64")
    mask = L.assign(np.triu(np.full((4, 4), -1e9, "float32"), 1))
    x = L.add_position_encoding(fluid.embedding(tokens, [11, 8]), alpha=8**0.5, beta=1.0)
    q, k, v = (
        L.transpose(L.reshape(L.fc(x, 8, num_flatten_dims=2, bias_attr=False), [0, 0, 2, 4]), [0, 2, 1, 3])
        for _ in range(3)
    )
    heads = L.matmul(L.softmax(L.matmul(q, k, transpose_y=True, alpha=0.5) + mask), v)
    x = L.layer_norm(x + L.fc(L.reshape(L.transpose(heads, [0, 2, 1, 3]), [0, 0, 8]), 8, 2), begin_norm_axis=2)
    x = L.layer_norm(x + L.fc(L.fc(x, 12, 2, act="gelu"), 8, 2), begin_norm_axis=2)
    loss = L.mean(L.softmax_with_cross_entropy(L.fc(x, 11, 2), labels))
    optimizer = fluid.optimizer.Adam(0.2 * L.noam_decay(8, 4), beta2=0.98, epsilon=1e-6)
    return fit(fluid, [tokens, labels], loss, optimizer, lambda r: (words(r, 11, 4, 4), words(r, 11, 4, 4)))
