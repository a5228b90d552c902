"""The benchmark workloads: model sizes and seeded synthetic batches. Needs only numpy.

Everywhere: float32, loss averaged over the batch, tables drawn from U(-TABLE_INIT, TABLE_INIT),
Glorot-uniform weights, zero biases. `layers` lists the widths of the fully connected stack,
input first, with relu between layers. Only the table rows in a batch are updated (lazy Adam).
Run this file to print statistics of the data.
"""

from collections import namedtuple

import numpy as np

Workload = namedtuple("Workload", "batch table layers loss optimizer lr pool")

SLOTS = 26
DENSE_FEATURES = 13
LSTM_HIDDEN = 128
MAX_LENGTH = 200
TABLE_INIT = 0.05
MOMENTUM = 0.9
ADAM_BETAS, ADAM_EPS = (0.9, 0.999), 1e-8
ADAGRAD_EPS = 1e-6  # the accumulator starts at zero and has one value per weight

WORKLOADS = {
    "ctr": Workload(1000, (1000001, 10), (273, 400, 400, 400, 2), "softmax", "adam", 1e-4, 256),
    "embed": Workload(1024, (4000000, 32), (832, 64, 1), "logistic", "adagrad", 0.01, 256),
    "mlp": Workload(128, None, (784, 1024, 1024, 10), "softmax", "momentum", 0.01, 128),
    "lstm": Workload(64, (10000, 64), (LSTM_HIDDEN, 2), "softmax", "adam", 1e-3, 128),
    "tiny": Workload(20, None, (13, 1), "squared", "sgd", 0.01, 256),
}

# Distinct values in each categorical column of Criteo's display advertising data.
CRITEO_CARDINALITIES = (
    1460,
    583,
    10131227,
    2202608,
    305,
    24,
    12517,
    633,
    3,
    93145,
    5683,
    8351593,
    3194,
    27,
    14992,
    5461306,
    10,
    5652,
    2173,
    4,
    7046547,
    18,
    15,
    286181,
    105,
    142572,
)


def _zipf(rng, cardinality, shape, exponent):
    """Ranks in [0, cardinality) from a bounded power law."""
    power = 1.0 - exponent
    top = (np.asarray(cardinality) + 1.0) ** power
    ranks = (1.0 + rng.random_sample(shape) * (top - 1.0)) ** (1.0 / power)
    return np.minimum(ranks.astype(np.int64), cardinality) - 1


def _slot_ids(rng, w, cardinalities, exponent):
    """Each (slot, value) pair is hashed to a row of the one shared table."""
    keys = _zipf(rng, cardinalities, (w.batch, SLOTS), exponent) * SLOTS + np.arange(SLOTS)
    mixed = (keys.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return ((mixed >> np.uint64(24)) % np.uint64(w.table[0])).astype(np.int64)


def _coin(rng, logits):
    return (rng.logistic(size=len(logits)) < logits)[:, None]


def _ctr(w, truth, rng):
    effect, slope = truth.randn(w.table[0]), truth.randn(DENSE_FEATURES)
    while True:
        ids = _slot_ids(rng, w, CRITEO_CARDINALITIES, 1.1)
        x = rng.random_sample((w.batch, DENSE_FEATURES)).astype(np.float32)
        logits = 0.5 * effect[ids].sum(1) + 2.0 * (x - 0.5).dot(slope)
        yield {"ids": ids, "x": x, "y": _coin(rng, logits - logits.mean()).astype(np.int64)}


def _embed(w, truth, rng):
    effect = truth.randn(w.table[0])
    while True:
        ids = _slot_ids(rng, w, 1000000, 1.05)
        yield {"ids": ids, "y": _coin(rng, effect[ids].sum(1)).astype(np.float32)}


def _mlp(w, truth, rng):
    centres = 0.1 * truth.randn(w.layers[-1], w.layers[0])
    while True:
        y = rng.randint(len(centres), size=w.batch)
        x = centres[y] + rng.randn(w.batch, w.layers[0])
        yield {"x": x.astype(np.float32), "y": y[:, None].astype(np.int64)}


def _lstm(w, truth, rng):
    vocabulary = w.table[0]
    words = np.stack([truth.permutation(vocabulary) for _ in range(2)])  # word ranks per class
    while True:
        lengths = np.clip(rng.lognormal(3.93, 0.6, w.batch), 2, MAX_LENGTH).astype(np.int64)
        y = rng.randint(2, size=w.batch)
        style = np.repeat(y, lengths) ^ (rng.random_sample(lengths.sum()) < 0.1)
        ids = words[style, _zipf(rng, vocabulary, lengths.sum(), 1.05)].astype(np.int64)
        yield {"ids": ids, "lengths": lengths, "y": y[:, None].astype(np.int64)}


def _tiny(w, truth, rng):
    slope = truth.randn(w.layers[0], 1)
    while True:
        x = rng.randn(w.batch, w.layers[0])
        y = x.dot(slope) + 0.1 * rng.randn(w.batch, 1)
        yield {"x": x.astype(np.float32), "y": y.astype(np.float32)}


def batches(name, trainer=0):
    """One trainer's pool of distinct batches, each a dict of arrays.

    ids: int64 [batch, SLOTS], or for lstm all sequences end to end, with `lengths` [batch].
    x: float32 [batch, features], which follows the embeddings in the concat. y: [batch, 1].
    """
    make = {"ctr": _ctr, "embed": _embed, "mlp": _mlp, "lstm": _lstm, "tiny": _tiny}[name]
    w = WORKLOADS[name]
    stream = make(w, np.random.RandomState(0), np.random.RandomState(1 + trainer))
    return [next(stream) for _ in range(w.pool)]


def padded(batch, groups):
    """An lstm batch for peers that need rectangles: `groups` blocks of similar length.

    Returns ids (the time-major blocks, flattened end to end), one [time, sequences, 1] mask
    per block to add before max-pooling, and the labels in the new order.
    """
    sequences = np.split(batch["ids"], np.cumsum(batch["lengths"])[:-1])
    order = np.argsort(batch["lengths"], kind="stable")
    ids, masks = [], []
    for members in np.array_split(order, groups):
        lengths = batch["lengths"][members]
        steps = np.arange(lengths.max())[:, None]
        block = np.stack([np.resize(sequences[i], len(steps)) for i in members], axis=1)
        ids.append(block.ravel())
        masks.append(np.where(steps < lengths, 0, -1e9).astype(np.float32)[:, :, None])
    return {"ids": np.concatenate(ids), "masks": masks, "y": batch["y"][order]}


if __name__ == "__main__":
    for name in ("ctr", "embed", "lstm"):
        ids = [batch["ids"].ravel() for batch in batches(name)]
        total, unique = np.mean([len(i) for i in ids]), np.mean([len(np.unique(i)) for i in ids])
        pool = len(np.unique(np.concatenate(ids)))
        print(f"{name:5} ids per batch {total:.0f}, unique per batch {unique:.0f}, unique in the pool {pool}")
