"""The ready models. Each returns `[rows, 1]`: a row's log odds less the mean's, or its standardized target."""

import runpy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from psfluid.api import layers
from psfluid.api.initializer import Constant
from psfluid.api.param_attr import ParamAttr
from psfluid.api.variable import Variable
from psfluid.models.inputs import Inputs

Network = Callable[[Inputs], Variable]

WIDTH = 8
HIDDEN_WIDTHS = (128, 64)
CROSS_LAYERS, CROSS_RANK = 2, 32


def lr(x: Inputs) -> Variable:
    """Logistic or linear regression, learnt by FTRL (McMahan and others, 2013)."""
    slopes = ParamAttr(initializer=Constant(0), optimizer=x.ftrl)
    line = layers.fc(x.dense, 1, param_attr=slopes, bias_attr=slopes)
    return _total(x.embed("weights", 1, spread=0, optimizer=x.ftrl)) + line


def fm(x: Inputs) -> Variable:
    """A factorization machine (Rendle, 2010): a linear model, plus a dot product for each pair of ids."""
    return lr(x) + _pairwise(x, x.look_up("vectors", WIDTH))


def dnn(x: Inputs) -> Variable:
    """A perceptron over the fields' vectors and the numbers."""
    return layers.fc(_perceptron(_side_by_side(x.embed("vectors", WIDTH), x.dense)), 1)


def wide_deep(x: Inputs) -> Variable:
    """Wide & Deep (Cheng and others, 2016): the two models, trained together."""
    return lr(x) + dnn(x)


def deepfm(x: Inputs) -> Variable:
    """DeepFM (Guo and others, 2017): a factorization machine and a perceptron, which share their vectors."""
    vectors = x.look_up("vectors", WIDTH)
    deep = layers.fc(_perceptron(_side_by_side(x.pool(vectors), x.dense)), 1)
    return _total(x.embed("weights", 1, spread=0)) + _pairwise(x, vectors) + deep


def dcn(x: Inputs) -> Variable:
    """DCN-v2 (Wang and others, 2021): low-rank cross layers beside a perceptron."""
    first = crossed = _side_by_side(x.embed("vectors", WIDTH), x.dense)
    for _ in range(CROSS_LAYERS):
        crossed = first * layers.fc(layers.fc(crossed, CROSS_RANK, bias_attr=False), first.shape[1]) + crossed
    return layers.fc([crossed, _perceptron(first)], 1)


def dlrm(x: Inputs) -> Variable:
    """DLRM (Naumov and others, 2019): the numbers become one more vector, and a perceptron reads all dot products."""
    numbers = layers.fc(layers.fc(x.dense, HIDDEN_WIDTHS[-1], act="relu"), WIDTH)
    vectors = layers.concat([x.embed("vectors", WIDTH), layers.unsqueeze(numbers, [1])], axis=1)
    return layers.fc(_perceptron(_side_by_side(layers.matmul(vectors, vectors, transpose_y=True), numbers)), 1)


NETWORKS: dict[str, Network] = {network.__name__: network for network in (lr, fm, dnn, wide_deep, deepfm, dcn, dlrm)}


def file_of(model: str) -> Path | None:
    """The file that a name like `file.py:function` refers to. A ready model has none."""
    file = model.rpartition(":")[0]
    if not file and model not in NETWORKS:
        raise ValueError(f"model must be one of {', '.join(NETWORKS)}, or file.py:function, not {model!r}")
    return Path(file) if file else None


def network_named(model: str) -> Network:
    """A ready model, or the function that `file.py:function` names. Its file is run to find it."""
    file, name = file_of(model), model.rpartition(":")[2]
    if not file:
        return NETWORKS[name]
    file.stat()  # a missing file is no fault of its code
    with _blamed_on(file):
        function = runpy.run_path(str(file)).get(name)
    if not callable(function):
        raise ValueError(f"{file} has no function {name!r}")
    return _blamed_on(file)(function)


@contextmanager
def _blamed_on(file: Path) -> Iterator[None]:
    """Turn whatever a user's code raises into one message, which names the last line that it reached in `file`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise ValueError(f"{place}: {type(error).__name__}: {error}") from error


def _total(fields: Variable) -> Variable:
    return layers.reduce_sum(fields, dim=1)


def _pairwise(x: Inputs, vectors: list[Variable]) -> Variable:
    """The dot products of all pairs of vectors, within lists too, added up in linear time."""
    square_of_sum = layers.square(_total(x.pool(vectors)))
    sum_of_squares = _total(x.pool([layers.square(part) for part in vectors]))
    return 0.5 * layers.reduce_sum(square_of_sum - sum_of_squares, dim=1, keep_dim=True)


def _side_by_side(fields: Variable, numbers: Variable) -> Variable:
    return layers.concat([layers.flatten(fields), numbers], axis=1)


def _perceptron(hidden: Variable) -> Variable:
    for width in HIDDEN_WIDTHS:
        hidden = layers.fc(hidden, width, act="relu")
    return hidden
