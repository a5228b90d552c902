"""Dynamic programming along each sequence of a batch, which is serial and so runs on the host."""

import numpy as np

from psfluid.kernels.jit import compiled


@compiled
def _messages(potentials: np.ndarray, moves: np.ndarray, offsets: np.ndarray, reverse: bool) -> np.ndarray:
    """For each step and tag, the total weight of the paths that lead up to it from its sequence's first step (or last).

    A path's weight is the product of its `potentials[step, tag]` and `moves[tag, next]`, without this step's potential.
    The weights at each step are scaled to sum to 1 before they move on, so that they stay in range.
    """
    tags = len(moves)
    arriving = np.zeros_like(potentials)
    for s in range(len(offsets) - 1):
        start, stop = offsets[s], offsets[s + 1]
        if start == stop:
            continue
        row, stride = (stop - 1, -1) if reverse else (start, 1)
        arriving[row] = 1
        for _ in range(stop - start - 1):
            here, there, total = np.uint64(row), np.uint64(row + stride), 0.0
            for i in range(tags):
                weight = arriving[here, i] * potentials[here, i]
                total += weight
                for j in range(tags):
                    arriving[there, j] += weight * moves[i, j]
            for j in range(tags):
                arriving[there, j] /= total
            row += stride
    return arriving


@compiled
def _add_ends(scores: np.ndarray, transition: np.ndarray, offsets: np.ndarray) -> None:
    """Add the scores of beginning and of ending, the first two rows of `transition`, to each sequence's own."""
    for s in range(len(offsets) - 1):
        for tag in range(scores.shape[1] if offsets[s] < offsets[s + 1] else 0):
            scores[offsets[s], tag] += transition[0, tag]
            scores[offsets[s + 1] - 1, tag] += transition[1, tag]


@compiled
def _potentials(scores: np.ndarray, transition: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The exponentials of the scores and the moves, once both are lowered to at most 0, which changes no odds."""
    _add_ends(scores, transition, offsets)
    for row in range(len(scores)):
        highest = scores[row].max()
        for tag in range(scores.shape[1]):
            scores[row, tag] -= highest
    moves = transition[2:]
    moves -= moves.max()
    return np.exp(scores), np.exp(moves)


@compiled
def path_costs(scores: np.ndarray, transition: np.ndarray, offsets: np.ndarray, tags: np.ndarray) -> np.ndarray:
    """The negative log-likelihood of each sequence's `tags`. Overwrites `scores` and `transition`."""
    potentials, moves = _potentials(scores, transition, offsets)
    arriving, costs = _messages(potentials, moves, offsets, False), np.zeros((len(offsets) - 1, 1))
    for s in range(len(costs)):
        for row in range(offsets[s], offsets[s + 1]):
            total = 0.0
            for tag in range(len(moves)):
                total += arriving[row, tag] * potentials[row, tag]
            move = transition[2 + tags[row - 1], tags[row]] if row > offsets[s] else 0.0
            costs[s, 0] += np.log(total) - scores[row, tags[row]] - move
    return costs


@compiled
def path_gradients(
    scores: np.ndarray, transition: np.ndarray, offsets: np.ndarray, tags: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the weighted `path_costs`: how likely each tag or move is, less 1 if `tags` have it."""
    potentials, moves = _potentials(scores, transition, offsets)
    so_far, count = _messages(potentials, moves, offsets, False) * potentials, len(moves)
    behind = _messages(potentials, moves.T.copy(), offsets, True)
    d_scores, d_transition, pairs, onward = scores, np.zeros_like(transition), np.zeros_like(moves), np.empty(count)
    for s in range(len(weights)):
        weight, start, stop = weights[s, 0], offsets[s], offsets[s + 1]
        for row in range(start, stop):
            total = 0.0
            for i in range(count):
                total += so_far[row, i] * behind[row, i]
            for i in range(count):
                d_scores[row, i] = so_far[row, i] * behind[row, i] * (weight / total)
            d_scores[row, tags[row]] -= weight
            if row + 1 < stop:
                d_transition[2 + tags[row], tags[row + 1]] -= weight
                for j in range(count):
                    onward[j] = behind[row + 1, j] * potentials[row + 1, j]
                scale = weight / total / onward.sum()
                for i in range(count):
                    leaving = so_far[row, i] * scale
                    for j in range(count):
                        pairs[i, j] += leaving * onward[j]
        for i in range(count if start < stop else 0):
            d_transition[0, i] += d_scores[start, i]
            d_transition[1, i] += d_scores[stop - 1, i]
    for i, j in np.ndindex(count, count):
        d_transition[2 + i, j] += pairs[i, j] * moves[i, j]
    return d_scores, d_transition


@compiled
def best_paths(scores: np.ndarray, transition: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Viterbi: the tags with the highest sum of scores and moves. Overwrites `scores`."""
    _add_ends(scores, transition, offsets)
    moves, tags = transition[2:], scores.shape[1]
    path, best = np.empty(len(scores), np.int64), np.empty(tags, scores.dtype)
    for s in range(len(offsets) - 1):
        start, stop = offsets[s], offsets[s + 1]
        for row in range(start + 1, stop):
            best[:] = -np.inf
            for first in range(0, tags, 4):  # four at a time, since the loop over the next tag is short
                a, b, c, d = first, min(first + 1, tags - 1), min(first + 2, tags - 1), min(first + 3, tags - 1)
                p, q, r, t = scores[row - 1, a], scores[row - 1, b], scores[row - 1, c], scores[row - 1, d]
                for j in range(tags):
                    best[j] = max(best[j], max(p + moves[a, j], q + moves[b, j]), max(r + moves[c, j], t + moves[d, j]))
            for j in range(tags):
                scores[row, j] += best[j]
        for row in range(stop - 1, start - 1, -1):
            for i in range(tags):
                best[i] = scores[row, i] + moves[i, path[row + 1]] if row + 1 < stop else scores[row, i]
            path[row] = best.argmax()
    return path


@compiled
def edit_distances(a: np.ndarray, a_offsets: np.ndarray, b: np.ndarray, b_offsets: np.ndarray) -> np.ndarray:
    """The fewest insertions, deletions and substitutions that turn each sequence of `a` into that of `b`."""
    distances = np.empty(len(a_offsets) - 1, np.int64)
    for s in range(len(distances)):
        target = b[b_offsets[s] : b_offsets[s + 1]]
        costs = np.arange(len(target) + 1)
        for token in a[a_offsets[s] : a_offsets[s + 1]]:
            diagonal = costs[0]
            costs[0] = left = diagonal + 1
            for j in range(len(target)):
                above = costs[j + 1]
                left = min(left + 1, min(above + 1, diagonal + (token != target[j])))
                costs[j + 1], diagonal = left, above
        distances[s] = costs[-1]
    return distances


@compiled
def chunk_marks(tags: np.ndarray, offsets: np.ndarray, meanings: np.ndarray) -> np.ndarray:
    """At each chunk's first step, a positive number that stands for its length and type; elsewhere 0.

    A tag's meaning is its type, and whether it opens a chunk, closes one, and counts.
    """
    marks = np.zeros(len(tags), np.int64)
    for s in range(len(offsets) - 1):
        start, stop = offsets[s], offsets[s + 1]
        for row in range(start, stop):
            tag, following = tags[row], tags[min(row + 1, stop - 1)]
            type = meanings[tag, 0]
            ends = (row + 1 == stop) | meanings[tag, 2] | meanings[following, 1] | (meanings[following, 0] != type)
            marks[start] = ((row + 1 - start) * len(meanings) + type) * meanings[tag, 3]
            start = row + 1 if ends else start
    return marks
