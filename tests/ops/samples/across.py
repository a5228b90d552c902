import psfluid as fluid
from psfluid.api.layer import emit
from psfluid.ir.types import FLOAT64, Kind, VarType
from psfluid.ops.definition import Op, operator
from support.samples import floats, sample, scenario


@operator("three_equal_peers", ())
class ThreeEqualPeers(Op):
    def infer(self):
        return VarType((1,), FLOAT64, kind=Kind.OPAQUE)

    def kernel(self):
        return lambda vector: 3 * vector


sample("count", floats(5, 2, lod=[[2, 3]]), examples=True)
scenario(
    "join",
    lambda x: emit("join", fluid.layers.mean(x), emit("count", x), emit("three_equal_peers"), mean=True),
    floats(5, 2),
)
