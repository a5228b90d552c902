"""Operators that only hash tables use."""

import psfluid as fluid
from psfluid.api.layer import Layer
from support.samples import ints, scenario


def _managed(ids):
    layer = Layer("managed")
    table = layer.parameter(fluid.ParamAttr(trainable=False), [None, 3], "float32", fluid.initializer.Uniform())
    layer.emit("manage_table", table, out=table, name=table.name, expire_after=2)
    return layer.emit("lookup_table_v2", ids, table)


scenario("manage_table", _managed, ints(9, 4))
