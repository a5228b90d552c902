"""From a network to the Programs that train it and that score with it."""

from dataclasses import dataclass

from psfluid.api import layers, optimizer, unique_name
from psfluid.api.layers.inputs import checked_data as data
from psfluid.api.program import Program, program_guard
from psfluid.api.variable import Variable
from psfluid.data.encoding import Encoding
from psfluid.ir.program import ProgramDesc
from psfluid.ir.types import Kind
from psfluid.models.model import SCORE
from psfluid.models.networks import NETWORKS
from psfluid.models.settings import Settings
from psfluid.passes.models import without_origins
from psfluid.passes.prune import for_test, needed, with_ops

TABLE_RATE = 5.0
"""The tables' learning rate, as a multiple of the dense layers'."""
PRIOR = 0.03
"""Where Adagrad's sums start, in units of one row's squared gradient, so that a faint gradient makes a small step."""
FINAL_RATE = 0.05
"""The share of the dense layers' learning rate that is left at the last step."""


@dataclass(frozen=True)
class Programs:
    """A loss whose Program trains, and a Program that computes `SCORE` from the same parameters."""

    loss: Variable
    inference: ProgramDesc


def build(settings: Settings, encoding: Encoding, rows: int) -> Programs:
    """The Programs for a run over `rows` rows an epoch. The default Programs are left alone."""
    main, startup = Program(), Program()
    main.random_seed = startup.random_seed = settings.seed + 1  # to a Program, 0 means a new seed every time
    with program_guard(main, startup), unique_name.guard():
        ids, dense = data("ids", [None, encoding.id_columns], "int64"), data("dense", [None, encoding.dense_columns])
        log_odds = NETWORKS[settings.model](ids, dense)
        layers.assign(layers.sigmoid(log_odds), main.global_block().create_var(name=SCORE, dtype=log_odds.dtype))
        inference = for_test(main.ir)
        loss = layers.mean(layers.sigmoid_cross_entropy_with_logits(log_odds, data("label", [None, 1])))
        _minimize(loss, settings, rows)
    return Programs(loss, without_origins(with_ops(inference, needed(inference.main.ops, [SCORE]))))


def _minimize(loss: Variable, settings: Settings, rows: int) -> None:
    """Adagrad for the hash tables, where each id has its own history, and Adam with a falling rate for the rest."""
    batch = settings.batch_size_for(rows)
    # In async and geo mode each batch advances the schedule, and only in sync mode do tables learn from joined ones.
    step_rows = batch if settings.mode in ("async", "geo") else batch * settings.trainers
    update_rows = min(rows, batch * settings.trainers if settings.mode == "sync" else batch)
    rate = layers.polynomial_decay(settings.lr, rows * settings.epochs // step_rows + 1, settings.lr * FINAL_RATE)
    for_dense = optimizer.Adam(rate)
    # The loss is a mean, so one row's gradient is 1 / update_rows of its own.
    for_tables = optimizer.Adagrad(
        settings.lr * TABLE_RATE, epsilon=1e-12, initial_accumulator_value=PRIOR / update_rows**2
    )
    pairs = for_dense.backward(loss)
    for_tables.apply_gradients([pair for pair in pairs if pair[0].desc.type.kind is Kind.TABLE])
    for_dense.apply_gradients([pair for pair in pairs if pair[0].desc.type.kind is not Kind.TABLE])
