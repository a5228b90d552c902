"""Dynamic programming along each sequence of a batch, which is serial and so runs on the host."""

import functools

import numpy as np

from psfluid.kernels.jit import compiled, inlined


@compiled
def messages(potentials: np.ndarray, moves: np.ndarray, offsets: np.ndarray, reverse: bool) -> np.ndarray:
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


@functools.partial(inlined, fastmath={"nnan", "nsz", "reassoc"})  # a maximum vectorizes only in any order
def _largest_sum(a: np.ndarray, i: int, b: np.ndarray, j: int) -> float:
    largest = a[i, 0] + b[j, 0]
    for k in range(a.shape[1]):
        largest = max(largest, a[i, k] + b[j, k])
    return largest


@compiled
def best_paths(scores: np.ndarray, moves: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Viterbi: the tags with the highest sum of `scores[step, tag]` and `moves[tag, next]`. Overwrites `scores`."""
    tags = len(moves)
    path, best, arrivals = np.empty(len(scores), np.int64), np.empty(tags, scores.dtype), moves.T.copy()
    for s in range(len(offsets) - 1):
        start, stop = offsets[s], offsets[s + 1]
        for row in range(start + 1, stop):
            for j in range(tags):
                scores[row, j] += _largest_sum(scores, row - 1, arrivals, j)
        for row in range(stop - 1, start - 1, -1):
            for i in range(tags):
                best[i] = scores[row, i] + arrivals[path[row + 1], i] if row + 1 < stop else scores[row, i]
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
