"""Jobs that crash, and go on from their checkpoints."""

import numpy as np

import psfluid as fluid
from psfluid.ps.store.checkpoint import survey
from support.distributed import click_model, state_of


class Crash(Exception):
    pass


def click_loss(height=None, optimizer=lambda: fluid.optimizer.Adam(0.05), seed=3, dropout=0.0):
    main, startup = fluid.Program(), fluid.Program()
    main.random_seed = startup.random_seed = seed
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        cost = click_model(height)
        loss = fluid.layers.mean(fluid.layers.dropout(cost, dropout) if dropout else cost)
        optimizer().minimize(loss)
    return loss


def clicks(batches=(9, 7), ids=200, crash_at=None, seed=0):
    """A source that raises in place of trainer 0's batch `crash_at`, which is (epoch, index)."""

    def source(rank, trainers, epoch):
        rng = np.random.default_rng([seed, rank, epoch])
        for index in range(batches[rank % len(batches)]):
            if rank == 0 and (epoch, index) == crash_at:
                raise Crash
            x = rng.normal(size=(4, 2)).astype("float32")
            yield {"ids": rng.integers(ids, size=(4, 3)), "x": x, "y": (x[:, :1] > 0).astype("float32")}

    return source


def run(loss, data, **options):
    """The result and the final state, from an empty Scope."""
    scope = fluid.Scope()
    result = fluid.train(loss, data, scope=scope, **{"local": True, **options})
    return result, state_of(loss.block.program, scope)


def assert_identical(got, want):
    """Of two outcomes of `run`."""
    for field in ("losses", "examples", "evaluations", "best_step"):
        assert getattr(got[0], field) == getattr(want[0], field), field
    np.testing.assert_equal(got[1], want[1])


def steps_in(folder):
    """The step of each checkpoint, the newest first."""
    return [found.record.step for found in survey(folder).values()]
