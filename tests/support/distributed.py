"""Comparing a cluster with one process that trains on the joined batches."""

import itertools

import numpy as np

import psfluid as fluid
from psfluid.tables.table import Table
from support.programs import tensor


def source_of(batches):
    """`batches[rank]` is a list of feeds, the same in every epoch."""
    return lambda rank, trainers, epoch: batches[rank]


def joined(feeds):
    def join(values):
        if not isinstance(values[0], fluid.LoDTensor):
            return np.concatenate(values)
        levels = zip(*(value.recursive_sequence_lengths() for value in values), strict=True)
        return tensor(
            np.concatenate([np.array(value) for value in values]), [[*itertools.chain(*level)] for level in levels]
        )

    return {name: join([feed[name] for feed in feeds]) for name in feeds[0]}


def state_of(program, scope):
    """Every persistable variable as an array; a hash table as its sorted ids, and their rows."""
    state = {}
    for var in program.list_vars():
        value = scope.get(var.name) if var.persistable else None
        if isinstance(value, Table) and value.height is None:
            ids = np.sort(np.concatenate([np.empty(0, "int64"), *(ids for ids, _ in value.chunks())]))
            state[f"{var.name} ids"], state[var.name] = ids, value.read(ids)
        elif value is not None:
            state[var.name] = np.array(scope.find_var(var.name))
    return state


def in_one_process(loss, batches, epochs=1):
    """The losses and the final state."""
    program, scope, executor = loss.block.program, fluid.Scope(), fluid.Executor()
    executor.run(program.startup, scope=scope)
    steps = [joined([feed for feed in feeds if feed]) for feeds in itertools.zip_longest(*batches)]
    losses = [executor.run(program, feed, [loss], scope=scope)[0].item() for feed in steps * epochs]
    return losses, state_of(program, scope)


def on_cluster(loss, batches, **options):
    """The result and the final state."""
    scope = fluid.Scope()
    result = fluid.train(loss, source_of(batches), scope=scope, trainers=len(batches), **options)
    return result, state_of(loss.block.program, scope)


def assert_same_state(got, want, rtol=2e-4, atol=2e-6):
    assert got.keys() == want.keys()
    for name, value in want.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(got[name], value, rtol, atol, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(got[name], value, err_msg=name, strict=True)


def assert_equals_one_process(loss, batches, epochs=1, local=True, **options):
    """Both start from the initializers, which must then agree too."""
    startup = loss.block.program.startup
    startup.random_seed = startup.random_seed or 7
    losses, want = in_one_process(loss, batches, epochs)
    result, got = on_cluster(loss, batches, epochs=epochs, local=local, **options)
    np.testing.assert_allclose(result.losses, losses, rtol=2e-4, atol=2e-6)
    assert_same_state(got, want)
    return result


def click_model(height=50, is_sparse=True):
    """Returns the cost of each example."""
    layers = fluid.layers
    ids, x, y = fluid.data("ids", [None, 3], "int64"), fluid.data("x", [None, 2]), fluid.data("y", [None, 1])
    rows = fluid.embedding(ids, [height, 4], is_sparse=is_sparse, param_attr="table")
    hidden = layers.fc(layers.concat([layers.reshape(rows, [-1, 12]), x], 1), 5, act="tanh")
    return layers.sigmoid_cross_entropy_with_logits(layers.fc(hidden, 1), y)


def click_batches(*sizes, height=50, seed=0):
    """For each trainer, a batch of each of its sizes."""
    rng = np.random.default_rng(seed)
    pool = np.arange(height) if height else np.r_[0, -1, 2**63 - 1, -(2**63), rng.integers(-(2**63), 2**63, 40)]

    def batch(rows):
        x = rng.normal(size=(rows, 2)).astype("float32")
        return {"ids": rng.choice(pool, (rows, 3)), "x": x, "y": (x[:, :1] > 0).astype("float32")}

    return [[batch(rows) for rows in trainer] for trainer in sizes]
