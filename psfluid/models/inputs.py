"""What a network is given: an encoding's feeds as Variables, and tables to look their ids up in."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from psfluid.api import layers
from psfluid.api.initializer import Uniform
from psfluid.api.layers.dense import appending_embedding
from psfluid.api.layers.inputs import checked_data
from psfluid.api.param_attr import ParamAttr
from psfluid.api.variable import Variable

if TYPE_CHECKING:
    from psfluid.data.encoding import Encoding


class Inputs:
    """A batch of rows. Every column is a field: a number by its bucket, a category by its id, a list by its items."""

    def __init__(self, encoding: "Encoding", policy: Mapping[str, Any], ftrl: Any) -> None:
        self.encoding, self._policy = encoding, policy
        self.feeds = {
            name: checked_data(name, type.shape, type.dtype, type.lod_level) for name, type in encoding.feeds.items()
        }
        self.fields = encoding.id_columns + encoding.list_columns
        self.ftrl = ftrl
        """An optimizer for linear weights, with penalties that suit this run's batches; None in a warm start."""
        ones = layers.fill_constant_batch_size_like(self.feeds["dense"], [-1, 1], "float32", 1.0)
        self.dense = self.feeds["dense"] if encoding.dense_columns else ones
        """The numeric columns, scaled; or if there are none, a column of ones."""

    def embed(self, table: str, width: int, spread: float = 0.003, optimizer: Any = None) -> Variable:
        """A vector for each field, as `[rows, fields, width]`, from a hash table that starts within `spread` of 0."""
        return self.pool(self.look_up(table, width, spread, optimizer))

    def look_up(self, table: str, width: int, spread: float = 0.003, optimizer: Any = None) -> list[Variable]:
        """The first half of `embed`: the vectors of the single ids, and those of the lists' items."""
        # Rows start near zero, which is what an unseen id reads as in a saved model.
        options = {"param_attr": ParamAttr(table, Uniform(-spread, spread), optimizer=optimizer), **self._policy}
        parts = []
        if self.encoding.id_columns:
            parts.append(appending_embedding(self.feeds["ids"], [None, width], **options))
        if self.encoding.list_columns:
            items = layers.embedding(self.feeds["lists"], [None, width], **options)
            if (values := self.feeds.get("list_weights")) is not None:  # which may be raw counts
                items = items * (layers.sign(values) * layers.log(1 + layers.abs(values)))
            parts.append(items)
        return parts

    def pool(self, parts: Sequence[Variable]) -> Variable:
        """The second half of `embed`: add up the items of each list, and put the fields side by side."""
        fields = list(parts)
        if lists := self.encoding.list_columns:
            fields[-1] = layers.reshape(layers.sequence_pool(parts[-1], "sum"), [-1, lists, parts[-1].shape[-1]])
        return layers.concat(fields, axis=1) if len(fields) > 1 else fields[0]
