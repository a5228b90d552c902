"""Click models. Each takes the feeds `ids` and `dense`, and returns the log odds of a click as `[rows, 1]`."""

from collections.abc import Callable

from psfluid.api import layers
from psfluid.api.initializer import Constant, Uniform
from psfluid.api.layers.dense import appending_embedding as embedding
from psfluid.api.param_attr import ParamAttr
from psfluid.api.variable import Variable

Network = Callable[[Variable, Variable], Variable]

EMBEDDING_WIDTH = 8
HIDDEN_WIDTHS = (128, 64)


def dnn(ids: Variable, dense: Variable) -> Variable:
    """A perceptron over the ids' vectors and the dense features."""
    return _perceptron(_vectors(ids), dense)


def deepfm(ids: Variable, dense: Variable) -> Variable:
    """A factorization machine plus a perceptron, which share the ids' vectors."""
    vectors = _vectors(ids)
    return _linear(ids) + _pairwise(vectors) + _perceptron(vectors, dense)


NETWORKS: dict[str, Network] = {"deepfm": deepfm, "dnn": dnn}


def _vectors(ids: Variable) -> Variable:
    # They start near zero, which is what an unseen id reads as in a saved model.
    return embedding(ids, [None, EMBEDDING_WIDTH], param_attr=ParamAttr("vectors", Uniform(-0.003, 0.003)))


def _linear(ids: Variable) -> Variable:
    weights = embedding(ids, [None, 1], param_attr=ParamAttr("weights", Constant(0)))
    return layers.reduce_sum(weights, dim=1)


def _pairwise(vectors: Variable) -> Variable:
    """The dot products of all pairs of vectors, added up in linear time."""
    square_of_sum = layers.square(layers.reduce_sum(vectors, dim=1))
    sum_of_squares = layers.reduce_sum(layers.square(vectors), dim=1)
    return 0.5 * layers.reduce_sum(square_of_sum - sum_of_squares, dim=1, keep_dim=True)


def _perceptron(vectors: Variable, dense: Variable) -> Variable:
    hidden = layers.concat([layers.flatten(vectors), dense], axis=1)
    for width in HIDDEN_WIDTHS:
        hidden = layers.fc(hidden, width, act="relu")
    return layers.fc(hidden, 1)
