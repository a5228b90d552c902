"""The sequence layers against plain loops, on random LoDs with empty sequences and empty batches."""

import itertools

import numpy as np
import pytest

import psfluid as fluid
from psfluid import layers as L
from support.programs import fresh, started, tensor
from support.sequences import random_lengths, run, split

SEEDS = range(12)
POOLS = {
    "sum": lambda s: s.sum(0),
    "average": lambda s: s.mean(0),
    "sqrt": lambda s: s.sum(0) / len(s) ** 0.5,
    "max": lambda s: s.max(0),
    "first": lambda s: s[0],
    "last": lambda s: s[-1],
}


def batch(seed, *row):
    rng = np.random.default_rng(seed)
    lod = random_lengths(rng, seed)
    return rng, rng.normal(size=(sum(lod[-1]), *row)), lod


def assert_holds(result, sequences, outer):
    assert result.recursive_sequence_lengths() == [*outer, [len(s) for s in sequences]]
    for got, want in zip(split(np.array(result), [len(s) for s in sequences]), sequences, strict=True):
        np.testing.assert_allclose(got, np.reshape(want, got.shape), atol=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", POOLS)
def test_pool(kind, seed):
    _, x, lod = batch(seed, 2, 3)
    (out,) = run(lambda x: L.sequence_pool(x, kind, pad_value=7), (x, lod))
    want = [POOLS[kind](s) if len(s) else np.full((2, 3), 7) for s in split(x, lod[-1])]
    np.testing.assert_allclose(np.array(out), np.reshape(want, (-1, 2, 3)), atol=1e-12)
    assert out.recursive_sequence_lengths() == lod[:-1]


def test_the_first_of_equal_maxima_gets_the_gradient():
    def build(x):
        x.stop_gradient = False
        return fluid.gradients(L.sequence_pool(x, "max"), x)

    assert np.array(run(build, (np.array([[1.0], [3], [3], [2], [2]]), [[3, 2]]))[0]).T.tolist() == [[0, 1, 0, 1, 0]]


@pytest.mark.parametrize("seed", SEEDS)
def test_layers_that_keep_the_lod(seed):
    rng, x, lod = batch(seed, 1)
    ids = rng.integers(9, size=x.shape)
    softmax, reverse, windows = run(
        lambda x, ids: [L.sequence_softmax(x), L.sequence_reverse(x), L.sequence_enumerate(ids, 3, -1)],
        *((x, lod), (ids, lod)),
    )
    assert_holds(softmax, [np.exp(s) / np.exp(s).sum() for s in split(x, lod[-1])], lod[:-1])
    assert_holds(reverse, [s[::-1] for s in split(x, lod[-1])], lod[:-1])
    want = [[[*s[i:, 0], -1, -1][:3] for i in range(len(s))] for s in split(ids, lod[-1])]
    assert_holds(windows, want, lod[:-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_conv(seed):
    rng, x, lod = batch(seed, 2)
    size, start = int(rng.integers(1, 5)), int(rng.integers(-3, 3))
    out, weight = run(lambda x: L.sequence_conv(x, 3, size, padding_start=start, bias_attr=False), (x, lod))
    taps = list(enumerate(np.array(weight).reshape(size, 2, 3), start))
    want = [
        [sum((s[i + k] @ tap for k, tap in taps if 0 <= i + k < len(s)), np.zeros(3)) for i in range(len(s))]
        for s in split(x, lod[-1])
    ]
    assert_holds(out, want, lod[:-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_expand_and_tile(seed):
    rng, y, lod = batch(seed, 1)
    level = int(rng.integers(len(lod)))
    lengths = rng.integers(3, size=len(lod[level])).tolist()
    x = rng.normal(size=(sum(lengths), 2))
    (out,) = run(lambda x, y: L.sequence_expand(x, y, level), (x, [lengths]), (y, lod))
    assert_holds(out, [s for s, n in zip(split(x, lengths), lod[level], strict=True) for _ in range(n)], [])

    divisors = [int(rng.choice([d for d in range(1, 6) if n % d == 0])) for n in lod[-1]]
    x = rng.normal(size=(sum(divisors), 2))
    (out,) = run(L.sequence_tile, (x, [*lod[:-1], divisors]), (y, lod))
    assert_holds(out, [list(s) * (n // len(s)) for s, n in zip(split(x, divisors), lod[-1], strict=True)], lod[:-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_slice_reshape_and_pad(seed):
    rng, x, lod = batch(seed, 4)
    starts = rng.integers(np.array(lod[-1], int) + 1)
    lengths = rng.integers(np.array(lod[-1], int) - starts + 1)

    def build(x, starts, lengths):
        padded, length = L.sequence_pad(x, L.fill_constant([1], "float64", 9))
        return L.sequence_slice(x, starts, lengths), L.sequence_reshape(x, 2), padded, L.sequence_unpad(padded, length)

    sliced, reshaped, padded, restored = run(build, (x, lod), (starts, []), (lengths, []))
    sequences = split(x, lod[-1])
    assert_holds(sliced, [s[i : i + n] for s, i, n in zip(sequences, starts, lengths, strict=True)], lod[:-1])
    assert_holds(reshaped, [s.reshape(-1, 2) for s in sequences], lod[:-1])
    assert_holds(restored, sequences, [])
    assert padded.shape() == [len(sequences), max(lod[-1], default=0), 4]
    assert all((row[len(s) :] == 9).all() for row, s in zip(np.array(padded), sequences, strict=True))


def nested(rows, lod):
    for lengths in reversed(lod):
        rows = split(rows, lengths)
    return rows


@pytest.mark.parametrize("seed", SEEDS)
def test_concat_joins_the_outermost_sequences(seed):
    rng, x, lod = batch(seed, 1)
    other = [rng.integers(3, size=len(lod[0])).tolist()]
    while len(other) < len(lod):
        other.append(rng.integers(3, size=sum(other[-1])).tolist())
    y = rng.normal(size=(sum(other[-1]), 1))
    (out,) = run(lambda x, y: L.sequence_concat([x, y]), (x, lod), (y, other))
    want = [a + b for a, b in zip(nested(x.tolist(), lod), nested(y.tolist(), other), strict=True)]
    assert nested(np.array(out).tolist(), out.recursive_sequence_lengths()) == want


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_a_batch_with_no_rows_trains(lengths):
    with fresh():
        x, y = fluid.data("x", [None, 12], lod_level=1), fluid.data("y", [None, 1], "int64", lod_level=1)
        h = L.dynamic_gru(L.dynamic_lstm(L.sequence_conv(x, 12), 12)[0], 1)
        h = L.sequence_concat([L.sequence_softmax(L.sequence_reverse(h))])
        h = L.sequence_expand_as(L.sequence_pool(h, "max") + L.sequence_last_step(h) + L.sequence_pool(h, "sqrt"), y)
        h = L.sequence_unpad(*L.sequence_pad(L.sequence_reshape(h, 1), L.zeros([1], "float32")))
        pairs = fluid.backward.append_backward(L.reduce_sum(L.linear_chain_crf(L.fc(h, 3), y)))
        feed = {"x": tensor(np.zeros((0, 12), "float32"), [lengths]), "y": tensor(np.zeros((0, 1), int), [lengths])}
        gradients = started().run(feed=feed, fetch_list=[gradient for _, gradient in pairs])
    assert [g.shape for g in gradients] == [parameter.shape for parameter, _ in pairs]
    assert not any(g.any() for g in gradients)


def letters(text, lengths):
    return np.array([[float(ord(letter))] for letter in text]), lengths


def spelled(layer, x, y_lengths):
    (out,) = run(layer, x, letters("y" * sum(y_lengths), [y_lengths]))
    return "".join(chr(int(code)) for code in np.array(out).ravel()), out.recursive_sequence_lengths()


# The examples with which expansion was first proposed for Fluid. Each has two samples in X.
AB, A_BC = letters("ab", []), letters("abc", [[1, 2]])


@pytest.mark.parametrize(
    ("x", "y", "tiled", "expanded", "expanded_lod"),
    [
        (AB, [2, 2], "aabb", "aabb", []),
        (AB, [2, 4], "aabbbb", "aabbbb", []),
        (A_BC, [2, 4], "aabcbc", "aabcbcbcbc", [[1, 1, 2, 2, 2, 2]]),
    ],
)
def test_legal_expansions(x, y, tiled, expanded, expanded_lod):
    assert spelled(L.sequence_tile, x, y) == (tiled, [y])
    assert spelled(L.sequence_expand, x, y) == (expanded, expanded_lod)


@pytest.mark.parametrize(("x", "y"), [(AB, [1, 1, 1, 1]), (A_BC, [2, 4, 4, 4]), (AB, [1, 1, 1]), (AB, [4]), (AB, [3])])
def test_illegal_expansions(x, y):
    with pytest.raises(ValueError, match=rf"sequence_tile: sequence \d of ., of length \d.* 2 sequences .* {len(y)}"):
        spelled(L.sequence_tile, x, y)
    with pytest.raises(ValueError, match=rf"sequence_expand: X has 2 \w+, but Y has {len(y)}"):
        spelled(L.sequence_expand, x, y)


def test_tile_goes_one_level_deeper():
    (out,) = run(L.sequence_tile, letters("ab", [[2]]), letters("yyyyyy", [[2], [2, 4]]))
    assert_holds(out, [[97] * 2, [98] * 4], [[2]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, y: L.sequence_tile(x, y), "sequence 1 of X has length 2, which cannot fill Y's length 3"),
        (lambda x, y: L.sequence_reshape(x, 2), "sequence 0 has 1 numbers"),
        (lambda x, y: L.sequence_pool(x, "median"), "MEDIAN is not one of"),
        (lambda x, y: L.sequence_pool(L.sequence_last_step(x), "sum"), "X must hold sequences"),
        (lambda x, y: L.sequence_pad(x, L.zeros([1], "float64"), 1), "sequence 1 cannot have the length 2"),
        (lambda x, y: L.lod_append(x, [0, 3]), "level 0 of the LoD covers 3 sequences, but there are 1"),
        (lambda x, y: L.lod_reset(x), "needs Y or target_lod"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        run(build, A_BC, letters("yyyyy", [[2, 3]]))


@pytest.mark.parametrize("seed", SEEDS)
def test_crf_against_every_path(seed):
    rng, x, lod = batch(seed, 3)
    x, labels = x * 20, rng.integers(3, size=(len(x), 1))
    cost, path, w = run(
        lambda x, y: [L.linear_chain_crf(x, y, "w"), L.crf_decoding(x, "w")], *((x, lod), (labels, lod))
    )
    w, costs, paths = np.array(w), [], []

    def score(s, tags):
        moves = sum(w[2 + a, b] for a, b in itertools.pairwise(tags))
        return w[0, tags[0]] + w[1, tags[-1]] + s[range(len(s)), tags].sum() + moves if len(s) else 0.0

    for s, tags in zip(split(x, lod[-1]), split(labels[:, 0], lod[-1]), strict=True):
        scores = {tags: score(s, tags) for tags in itertools.product(range(3), repeat=len(s))}
        costs.append(np.logaddexp.reduce(list(scores.values())) - scores[tuple(tags)])
        paths.append(max(scores, key=scores.get))
    np.testing.assert_allclose(np.array(cost).ravel(), costs, atol=1e-9)
    assert_holds(path, paths, lod[:-1])


def distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0]))


@pytest.mark.parametrize("seed", SEEDS)
def test_edit_distance(seed):
    rng, x, lod = batch(seed, 1)
    other = rng.permutation(lod[-1]).astype(int).tolist()
    a, b = rng.integers(4, size=(2, *x.shape))
    out, count = run(lambda a, b: L.edit_distance(a, b, False, [0]), (a, lod), (b, [other]))
    pairs = zip(split(a[:, 0], lod[-1]), split(b[:, 0], other), strict=True)
    assert np.array(out).ravel().tolist() == [distance(s[s > 0].tolist(), t[t > 0].tolist()) for s, t in pairs]
    assert np.array(count) == len(other)


@pytest.mark.parametrize("seed", SEEDS)
def test_chunk_eval(seed):
    rng, x, lod = batch(seed, 1)
    a, b = rng.choice([0, 1, 1, 1, 2, 3, 4], size=(2, *x.shape))

    def chunks(tags):
        found = []
        for number, s in enumerate(split(tags[:, 0], lod[-1])):
            for i, tag in enumerate(s):
                if tag % 2 and i and s[i - 1] // 2 == tag // 2:
                    found[-1] += (i,)
                elif tag != 4:
                    found.append((number, tag // 2, i))
        return set(found)

    counts = run(lambda a, b: L.chunk_eval(a, b, "IOB", 2)[3:], (a, lod), (b, lod))
    assert [np.array(n).item() for n in counts] == [len(chunks(a)), len(chunks(b)), len(chunks(a) & chunks(b))]
