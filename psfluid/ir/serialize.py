"""Programs to and from `framework.proto`."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from psfluid.ir.devices import checked_device
from psfluid.ir.program import Arguments, BlockDesc, BlockRef, OpDesc, Origin, ParameterInfo, ProgramDesc, Role, VarDesc
from psfluid.ir.types import DTYPE_CODES, FLOAT32, Kind, VarType, as_dims, as_dtype, as_shape
from psfluid.proto import framework_pb2 as pb

FORMAT = 1

_KINDS = {
    Kind.TENSOR: pb.VarType.LOD_TENSOR,
    Kind.ROWS: pb.VarType.SELECTED_ROWS,
    Kind.TABLE: pb.VarType.HASH_TABLE,
    Kind.ARRAY: pb.VarType.LOD_TENSOR_ARRAY,
    Kind.OPAQUE: pb.VarType.RAW,
}
_KIND_OF = {code: kind for kind, code in _KINDS.items()}
_ATTR_FIELDS = {
    pb.OpDesc.BOOLEAN: "b",
    pb.OpDesc.INT: "i",
    pb.OpDesc.LONG: "l",
    pb.OpDesc.FLOAT: "f",
    pb.OpDesc.STRING: "s",
    pb.OpDesc.BOOLEANS: "bools",
    pb.OpDesc.INTS: "ints",
    pb.OpDesc.LONGS: "longs",
    pb.OpDesc.FLOATS: "floats",
    pb.OpDesc.STRINGS: "strings",
    pb.OpDesc.BLOCKS: "blocks_idx",
}


def serialize(program: ProgramDesc) -> bytes:
    """Everything in `program`, as a ProgramDesc message."""
    return to_message(program).SerializeToString()


def parse(data: bytes) -> ProgramDesc:
    """The Program that `serialize` wrote."""
    return from_message(parse_message(data))


def parse_message(data: bytes) -> pb.ProgramDesc:
    """The message in `data`, if it is a Program that this release can read."""
    try:
        message = pb.ProgramDesc.FromString(data)
    except DecodeError as error:
        raise ValueError(f"not a serialized Program: {error}") from None
    if not message.blocks or not message.IsInitialized():
        raise ValueError("not a serialized Program: it has no blocks, or lacks required fields")
    if message.format > FORMAT:
        raise ValueError(f"the Program has format {message.format}, and this psfluid reads up to {FORMAT}: upgrade it")
    for idx, block in enumerate(message.blocks):
        if block.idx != idx or not -1 <= block.parent_idx < idx:
            raise ValueError(f"not a serialized Program: block {idx} is out of place")
    return message


def to_message(program: ProgramDesc) -> pb.ProgramDesc:
    message = pb.ProgramDesc(format=FORMAT, random_seed=program.random_seed)
    for block in program.blocks:
        message.blocks.add(
            idx=block.idx,
            parent_idx=block.parent_idx,
            vars=map(_write_var, block.vars.values()),
            ops=map(_write_op, block.ops),
            arguments=block.arguments,
            results=block.results,
        )
    return message


def from_message(message: pb.ProgramDesc) -> ProgramDesc:
    blocks = [
        BlockDesc(
            block.idx,
            block.parent_idx,
            {var.name: _read_var(var) for var in block.vars},
            [_read_op(op) for op in block.ops],
            tuple(block.arguments),
            tuple(block.results),
        )
        for block in message.blocks
    ]
    return ProgramDesc(blocks, message.random_seed)


def tensor_message(dtype: np.dtype, dims: tuple[int, ...]) -> pb.VarType.TensorDesc:
    return pb.VarType.TensorDesc(data_type=pb.VarType.Type.Name(DTYPE_CODES[dtype]), dims=dims)


def _write_var(var: VarDesc) -> pb.VarDesc:
    tensor = tensor_message(var.type.dtype, as_dims(var.type.shape))
    type = pb.VarType(type=_KINDS[var.type.kind])
    if var.type.kind is Kind.ROWS:
        type.selected_rows.CopyFrom(tensor)
    else:
        holder = type.tensor_array if var.type.kind is Kind.ARRAY else type.lod_tensor
        holder.CopyFrom(pb.VarType.LoDTensorDesc(tensor=tensor, lod_level=var.type.lod_level))
    info = var.parameter
    return pb.VarDesc(
        name=var.name,
        type=type,
        persistable=var.persistable,
        need_check_feed=var.check_feed,
        stop_gradient=var.stop_gradient,
        is_data=var.is_data,
        parameter=pb.VarDesc.Parameter(trainable=info.trainable, **info.optimize_attr) if info else None,
        gradient_of=var.gradient_of or None,
        device=var.device or None,
    )


def _read_var(var: pb.VarDesc) -> VarDesc:
    kind = _KIND_OF.get(var.type.type, Kind.OPAQUE)
    holder = var.type.tensor_array if kind is Kind.ARRAY else var.type.lod_tensor
    tensor = var.type.selected_rows if kind is Kind.ROWS else holder.tensor
    dtype = as_dtype(tensor.data_type) if tensor.HasField("data_type") else FLOAT32
    rate = {"learning_rate": var.parameter.learning_rate}
    info = ParameterInfo(var.parameter.trainable, rate) if var.HasField("parameter") else None
    type = VarType(as_shape(tensor.dims), dtype, holder.lod_level, kind)
    flags = var.persistable, var.stop_gradient, var.is_data, var.need_check_feed
    return VarDesc(var.name, type, *flags, info, var.gradient_of, checked_device(var.device))


def _write_op(op: OpDesc) -> pb.OpDesc:
    def slots(arguments: Arguments) -> list[pb.OpDesc.Var]:
        return [pb.OpDesc.Var(parameter=slot, arguments=names) for slot, names in arguments.items()]

    attrs = [_write_attr(op, name, value) for name, value in op.attrs.items() if value is not None]
    message = pb.OpDesc(type=op.type, inputs=slots(op.inputs), outputs=slots(op.outputs), attrs=attrs, role=op.role)
    if op.origin:
        message.origin_file, message.origin_line = op.origin
    if op.device:
        message.device = op.device
    return message


def _read_op(op: pb.OpDesc) -> OpDesc:
    inputs, outputs = (
        {slot.parameter: tuple(slot.arguments) for slot in side if slot.arguments} for side in (op.inputs, op.outputs)
    )
    origin = Origin(op.origin_file, op.origin_line) if op.origin_file else None
    attrs = {attr.name: _read_attr(attr) for attr in op.attrs}
    return OpDesc(op.type, inputs, outputs, attrs, Role(op.role), origin, checked_device(op.device))


def _write_attr(op: OpDesc, name: str, value: Any) -> pb.OpDesc.Attr:
    attr = pb.OpDesc.Attr
    if isinstance(value, BlockRef):
        return attr(name=name, type=pb.OpDesc.BLOCK, block_idx=value.idx)
    if isinstance(value, np.ndarray):
        type = tensor_message(value.dtype, value.shape)
        return attr(name=name, type=pb.OpDesc.TENSOR, tensor_type=type, tensor=value.tobytes())
    if callable(value):
        raise TypeError(
            f"a Program that holds {op.type} cannot be serialized, since its {name} is Python code ({value!r}): "
            "write that as an operator, with @fluid.operator"
        )
    if isinstance(value, np.dtype):
        value = DTYPE_CODES[value]
    many = isinstance(value, tuple)
    items = value if many else (value,)
    exact = None
    if items and all(isinstance(item, bool) for item in items):
        codes = pb.OpDesc.BOOLEAN, pb.OpDesc.BOOLEANS
    elif all(isinstance(item, int) for item in items):
        short = all(-(2**31) <= item < 2**31 for item in items)
        codes = (pb.OpDesc.INT, pb.OpDesc.INTS) if short else (pb.OpDesc.LONG, pb.OpDesc.LONGS)
    elif all(isinstance(item, int | float) for item in items):
        codes, exact = (pb.OpDesc.FLOAT, pb.OpDesc.FLOATS), items
    elif all(isinstance(item, str) for item in items):
        codes = pb.OpDesc.STRING, pb.OpDesc.STRINGS
    else:
        raise TypeError(f"{op.type} cannot be serialized: its attribute {name} is {value!r}")
    return attr(name=name, type=codes[many], exact=exact, **{_ATTR_FIELDS[codes[many]]: value})


def _read_attr(attr: pb.OpDesc.Attr) -> Any:
    if attr.type == pb.OpDesc.BLOCK:
        return BlockRef(attr.block_idx)
    if attr.type == pb.OpDesc.TENSOR:
        return np.frombuffer(attr.tensor, as_dtype(attr.tensor_type.data_type)).reshape(attr.tensor_type.dims)
    if attr.exact:
        return attr.exact[0] if attr.type == pb.OpDesc.FLOAT else tuple(attr.exact)
    value = getattr(attr, _ATTR_FIELDS[attr.type])
    return value if isinstance(value, int | float | str) else tuple(value)
