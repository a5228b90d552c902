"""Small conveniences for tests that build and run Programs."""

import contextlib

import numpy as np

import psfluid as fluid


@contextlib.contextmanager
def fresh():
    """New default Programs, a new Scope and new name counters."""
    with (
        fluid.scope_guard(fluid.Scope()),
        fluid.unique_name.guard(),
        fluid.program_guard(fluid.Program(), fluid.Program()),
    ):
        yield


def started(place=None):
    """An Executor that has run the default startup Program."""
    executor = fluid.Executor(place)
    executor.run(fluid.default_startup_program())
    return executor


def tensor(array, lengths=None):
    made = fluid.LoDTensor()
    made.set(array)
    made.set_recursive_sequence_lengths(lengths or [])
    return made


def read(name):
    """A copy of a variable of the global Scope."""
    return np.array(fluid.global_scope().find_var(name).get_tensor())
