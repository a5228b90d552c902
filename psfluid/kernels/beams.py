"""Choosing the candidates that a beam search goes on with."""

import numpy as np

from psfluid.kernels.jit import compiled


@compiled
def best_candidates(scores: np.ndarray, widths: np.ndarray, sources: np.ndarray, size: int) -> np.ndarray:
    """For each source, the flat positions of its `size` best scores, best first, and then -1 for each that it lacks.

    `sources` are offsets of rows, and a row offers its first `widths` scores. Ties go as in Fluid: to the later row,
    and within a row to the earlier score, except that the last place is the later one's.
    """
    flat, columns = scores.reshape(-1), scores.shape[1]
    best = np.full((len(sources) - 1, size), -1)
    for source in range(len(best)):
        ranked, count = best[source], 0
        for row in range(sources[source], sources[source + 1]):
            start = row * columns
            for position in range(start, start + widths[row]):
                score = flat[position]
                if count == size and score < flat[ranked[-1]]:
                    continue
                count = min(count + 1, size)
                place = count - 1
                while place:
                    above = ranked[place - 1]
                    if flat[above] > score or (flat[above] == score and above >= start):
                        break
                    ranked[place] = above
                    place -= 1
                ranked[place] = position
    return best
