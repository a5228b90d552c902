"""Running layers on batches of sequences."""

import itertools

import psfluid as fluid
from support.programs import fresh, started, tensor
from support.samples import flattened


def random_lengths(rng, seed):
    """One to three levels, with many empty sequences. Seed 0 gives an empty batch."""
    lod = [rng.integers(5, size=rng.integers(1, 6) if seed else 0).tolist()]
    for _ in range(seed % 3):
        lod.append(rng.integers(5, size=sum(lod[-1])).tolist())
    return lod


def split(rows, lengths):
    return [rows[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def run(build, *inputs):
    """What `build` returns for these (array, lengths) pairs, and then the parameters that it made."""
    with fresh():
        fluid.default_startup_program().random_seed = 1
        data = [fluid.data(f"x{i}", [None, *x.shape[1:]], x.dtype, len(lod)) for i, (x, lod) in enumerate(inputs)]
        fetches = [*flattened(build(*data)), *fluid.default_main_program().all_parameters()]
        feed = {var.name: tensor(*pair) for var, pair in zip(data, inputs, strict=True)}
        return started().run(feed=feed, fetch_list=fetches, return_numpy=False)
