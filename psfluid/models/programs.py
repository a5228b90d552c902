"""From a network to the Programs that train it and that score with it."""

import math
from dataclasses import dataclass
from typing import Any

from psfluid.api import evaluation, layers, optimizer, unique_name
from psfluid.api.program import Program, program_guard
from psfluid.api.variable import Variable
from psfluid.data.encoding import Encoding
from psfluid.ir.program import ProgramDesc
from psfluid.ir.types import Kind
from psfluid.models.inputs import Inputs
from psfluid.models.model import SCORE
from psfluid.models.networks import network_named
from psfluid.models.settings import Settings
from psfluid.passes.models import without_origins
from psfluid.passes.prune import for_test, needed, with_ops

TABLE_RATE = 30.0
"""The tables' learning rate, as a multiple of the dense layers', if a row has one id. With n, it is over root n."""
PRIOR = 0.03
"""Where Adagrad's sums start, in units of one row's squared gradient, so that a faint gradient makes a small step."""
FINAL_RATE = 0.05
"""The share of the dense layers' learning rate that is left from the end of the first epoch on."""
FTRL_RATE, FTRL_L1, FTRL_L2 = 15.0, 0.1, 3.0
"""A multiple of the dense layers' learning rate, and penalties in units of one row's loss."""


@dataclass(frozen=True)
class Sizes:
    """What the learning rates and the loss are scaled by."""

    rows: int  # in an epoch
    ids: float  # in a typical row
    weight: float = 1.0  # of a typical row


@dataclass(frozen=True)
class Programs:
    """A loss whose Program trains, metrics to follow it by, and a Program that computes `SCORE`."""

    loss: Variable
    metrics: dict[str, Any]
    inference: ProgramDesc


def build(settings: Settings, encoding: Encoding, sizes: Sizes) -> Programs:
    """The Programs for one run. The default Programs are left alone."""
    network, main, startup = network_named(settings.model), Program(), Program()
    main.random_seed = startup.random_seed = settings.seed + 1  # to a Program, 0 means a new seed every time
    # Only in sync mode do tables learn from joined batches. The loss is a mean, so a row has this share of a gradient.
    share = 1 / min(
        sizes.rows, settings.batch_size_for(sizes.rows) * (settings.trainers if settings.mode == "sync" else 1)
    )
    # FTRL derives each weight from its own sums, and so would forget those of a warm start.
    ftrl = None if settings.warm_start else optimizer.Ftrl(settings.lr * FTRL_RATE, FTRL_L1 * share, FTRL_L2 * share)
    with program_guard(main, startup), unique_name.guard():
        inputs = Inputs(encoding, settings.table_policy, ftrl)
        out = network(inputs)
        if not isinstance(out, Variable) or tuple(out.shape) != (-1, 1):
            found = out.desc.type if isinstance(out, Variable) else repr(out)
            raise ValueError(f"{settings.model} must return a Variable of shape [rows, 1], not {found}")
        score, losses, metrics = _head(out, inputs.feeds["label"], encoding)
        layers.assign(score, main.global_block().create_var(name=SCORE, dtype=out.dtype))
        inference = for_test(main.ir)
        if "weight" in inputs.feeds:
            losses, metrics = losses * (inputs.feeds["weight"] / sizes.weight), {}  # they would count all rows alike
        loss = layers.mean(losses)
        _minimize(loss, settings, sizes, share)
    return Programs(loss, metrics, without_origins(with_ops(inference, needed(inference.main.ops, [SCORE]))))


def _head(out: Variable, label: Variable, encoding: Encoding) -> tuple[Variable, Variable, dict[str, Any]]:
    """Each row's score and loss, and the metrics. An output of 0 predicts the mean label."""
    (column,) = encoding.of_kind("label")
    if encoding.task == "regression":
        score = out * column.unit + column.origin
        losses = layers.square(out - (label - column.origin) / column.unit)
        return score, losses, {"rmse": layers.sqrt(layers.mean(losses)) * column.unit}
    rate = min(max(column.origin, 1e-4), 1 - 1e-4)
    log_odds = out + math.log(rate / (1 - rate))
    score = layers.sigmoid(log_odds)
    return score, layers.sigmoid_cross_entropy_with_logits(log_odds, label), {"auc": evaluation.auc(score, label)}


def _minimize(loss: Variable, settings: Settings, sizes: Sizes, share: float) -> None:
    """Adagrad for the hash tables, where each id has its own history, and Adam with a falling rate for the rest."""
    steps = settings.steps_for(sizes.rows)
    for_dense = optimizer.Adam(layers.polynomial_decay(settings.lr, steps, settings.lr * FINAL_RATE))
    for_tables = optimizer.Adagrad(
        settings.lr * TABLE_RATE / math.sqrt(sizes.ids), epsilon=1e-12, initial_accumulator_value=PRIOR * share**2
    )
    pairs = for_dense.backward(loss)
    for_tables.apply_gradients([pair for pair in pairs if pair[0].desc.type.kind is Kind.TABLE])
    for_dense.apply_gradients([pair for pair in pairs if pair[0].desc.type.kind is not Kind.TABLE])
