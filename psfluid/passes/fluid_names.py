"""The one table of how Fluid 1.8's operators differ from psfluid's. `fluid_format` reads it in both directions.

An operator that has no row has the same type, slots and attributes in both.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from psfluid.ir.program import BlockDesc, OpDesc, ProgramDesc, VarDesc
from psfluid.ir.types import DTYPE_CODES, FLOAT32, VarType, as_dtype

IGNORED = frozenset(
    {
        *("op_role", "op_role_var", "op_namescope", "op_callstack", "op_device", "is_test", "force_cpu"),
        *("use_mkldnn", "use_cudnn", "workspace_size_MB", "exhaustive_search", "x_data_format", "y_data_format"),
        *("remote_prefetch", "is_distributed", "trainer_id", "height_sections", "epmap", "table_names"),
        *("grad_inplace", "@ALL_KERNELS_MUST_COMPUTE_RUNTIME_SHAPE@"),
        # These count only with a setting that ASSUMED refuses.
        *("Scale_in", "Scale_out", "Scale_in_eltwise", "Scale_weights", "Scale_x", "Scale_y", "force_fp32_output"),
        *(
            "scale_x",
            "scale_y",
            "scale_out",
            "fuse_brelu_threshold",
            "fuse_alpha",
            "fuse_beta",
            "diag_step",
            "diag_val",
        ),
    }
)
"""Fluid's attributes that cannot change a result, and are dropped from an operator that lacks them."""

ASSUMED: Mapping[str, Any] = {
    **dict.fromkeys(("use_quantizer", "fuse_relu", "fuse_brelu", "fuse_with_relu", "fuse_residual_connection"), False),
    **dict.fromkeys(("fuse_relu_before_depthwise_conv", "trainable_statistics", "paddingTrainable", "adaptive"), False),
    **dict.fromkeys(("fused_reshape_Out", "fused_transpose_Out", "custom_neg_classes"), ()),
    **dict.fromkeys(("in_dtype", "out_dtype", "dtype"), -1),
    **{"fuse_activation": "", "head_number": 1, "contextStride": 1, "keepdims": False, "diag_num": 0, "curve": "ROC"},
}
"""Fluid's defaults. An operator that lacks one of these attributes acts as if it had this value, and takes no other."""


@dataclass(frozen=True)
class Site:
    """Where an operator is."""

    program: ProgramDesc
    block: BlockDesc

    def type(self, name: str) -> VarType:
        return self.program.var(self.block, name).type

    def declare(self, op: OpDesc, slot: str) -> tuple[str]:
        """A variable for an output that only one side has. It gets its type when the Program runs."""
        name = f"{op.writes[0]}.{slot}"
        self.block.vars[name] = VarDesc(name, self.type(op.writes[0]))
        return (name,)


@dataclass(frozen=True)
class Row:
    """One of psfluid's operators, as Fluid has it."""

    types: tuple[str, ...] = ()  # Fluid's, if they differ: the first is written, and all are read
    names: Mapping[str, str] = field(default_factory=dict)  # Fluid's name for a slot or an attribute
    scratch: tuple[str, ...] = ()  # outputs that Fluid requires and psfluid does not make
    own: tuple[str, ...] = ()  # what Fluid lacks: a model is Fluid's only if it leaves them unused, or at the default
    ignored: tuple[str, ...] = ()  # inputs and attributes that cannot change this operator's result
    assumed: Mapping[str, Any] = field(default_factory=dict)
    # For a slot of integers that lie end to end: the attribute beside it, and Fluid's slot for all in one tensor.
    vectors: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    # State that Fluid updates in the backward pass, and psfluid here unless `is_test`: the input for each output.
    updates: Mapping[str, str] = field(default_factory=dict)
    # What is more than a name. Both see Fluid's names, and `write` raises NotImplementedError if Fluid has no way.
    read: Callable[[OpDesc, Site], OpDesc] = lambda op, site: op
    write: Callable[[OpDesc, Site], OpDesc | list[OpDesc]] = lambda op, site: op


def _with(op: OpDesc, *dropped: str, **attrs: Any) -> OpDesc:
    return replace(op, attrs={**{name: value for name, value in op.attrs.items() if name not in dropped}, **attrs})


def _read_constant(op: OpDesc, site: Site) -> OpDesc:
    """`value` is a float32, and `str_value` the number as it was given."""
    text = op.attrs.get("str_value") or str(op.attrs.get("value", 0.0))
    return _with(op, "str_value", value=int(text) if text.lstrip("-").isdigit() else float(text))


def _write_constant(op: OpDesc, site: Site) -> OpDesc:
    value = op.attrs["value"]
    exact = int(value) if op.attrs["dtype"].kind != "f" else float(value)
    return _with(op, value=float(value), str_value=repr(exact) if np.isfinite(float(value)) else "")


_VALUES = {np.dtype(name): f"{name.replace('float', 'fp')}_values" for name in ("bool", "float32", "int32", "int64")}


def _read_values(op: OpDesc, site: Site) -> OpDesc:
    dtype = as_dtype(op.attrs["dtype"])
    values = np.array(op.attrs[_VALUES[dtype]], dtype).reshape(op.attrs["shape"] or (1,))
    return _with(op, "dtype", "shape", *_VALUES.values(), values=values)


def _write_values(op: OpDesc, site: Site) -> OpDesc:
    values = op.attrs["values"]
    if values.dtype not in _VALUES or not values.size:
        raise NotImplementedError
    flat = tuple((values if values.dtype == FLOAT32 else values.astype(int)).ravel().tolist())
    return _with(op, "values", dtype=values.dtype, shape=values.shape, **{_VALUES[values.dtype]: flat})


def _read_like(op: OpDesc, site: Site) -> OpDesc:
    same = op.attrs.get("dtype") == DTYPE_CODES[site.type(op.reads[0]).dtype]
    return _with(op, "dtype") if same else op


def _write_accuracy(op: OpDesc, site: Site) -> OpDesc:
    """Fluid also wants the values that `top_k` found."""
    found = [other.outputs["Out"] for other in site.block.ops if other.outputs.get("Indices") == op.inputs["Indices"]]
    if not found:
        raise NotImplementedError
    return replace(op, inputs={**op.inputs, "Out": found[-1]})


def _read_data_norm(op: OpDesc, site: Site) -> OpDesc:
    """Fluid's forward operator never updates the statistics."""
    unused = () if op.attrs.get("enable_scale_and_shift") else ("scale_w", "bias")
    inputs = {slot: names for slot, names in op.inputs.items() if slot not in unused}
    return _with(replace(op, inputs=inputs), "enable_scale_and_shift", is_test=True)


def _write_batch_norm(op: OpDesc, site: Site) -> OpDesc:
    """Even in a test, Fluid wants the statistics as outputs too."""
    return replace(op, outputs={**op.outputs, "MeanOut": op.inputs["Mean"], "VarianceOut": op.inputs["Variance"]})


def _write_log_softmax(op: OpDesc, site: Site) -> list[OpDesc]:
    middle = site.declare(op, "Softmax")
    return [OpDesc("softmax", op.inputs, {"Out": middle}, op.attrs), OpDesc("log", {"X": middle}, op.outputs)]


_SHAPE = {"ShapeTensorList": ("shape", "ShapeTensor")}
_BOUNDS = {f"{bound}TensorList": (bound.lower(), f"{bound}Tensor") for bound in ("Starts", "Ends", "Strides")}
_Y = {"Out": "Y"}
_ONE_HOT = Row(names={"DepthTensor": "depth_tensor"}, assumed={"dtype": DTYPE_CODES[FLOAT32]})
_SAMPLED = ("Ids", "Rows", "Slopes")

ROWS: Mapping[str, Row] = {
    "accuracy": Row(ignored=("Out",), write=_write_accuracy),
    "assign_value": Row(read=_read_values, write=_write_values),
    "auc": Row(read=lambda op, site: replace(op, type="sliding_auc") if op.attrs.get("slide_steps") else op),
    "batch_norm": Row(write=_write_batch_norm),
    "beam_search": Row(
        names={
            **{"PreIds": "pre_ids", "PreScores": "pre_scores", "Ids": "ids", "Scores": "scores"},
            **{"SelectedIds": "selected_ids", "SelectedScores": "selected_scores", "ParentIdx": "parent_idx"},
        }
    ),
    "bpr_loss": Row(names=_Y, own=("soft_label", "ignore_index")),
    "cast": Row(ignored=("in_dtype",), write=lambda op, site: _with(op, in_dtype=site.type(op.reads[0]).dtype)),
    "chunk_eval": Row(names={"F1Score": "F1-Score"}),
    "conv2d": Row(("conv2d", "depthwise_conv2d"), {"Out": "Output"}),
    "conv2d_transpose": Row(("conv2d_transpose", "depthwise_conv2d_transpose"), {"Out": "Output"}),
    "cos_sim": Row(scratch=("XNorm", "YNorm")),
    "crf_decoding": Row(names={"Out": "ViterbiPath"}),
    "cross_entropy": Row(("cross_entropy", "cross_entropy2"), _Y),
    "cvm": Row(names=_Y),
    "data_norm": Row(
        names={"ScaleW": "scale_w", "Bias": "bias"},
        own=("BatchSizeOut", "BatchSumOut", "BatchSquareSumOut"),
        ignored=("data_layout", "sync_stats"),
        updates={f"{slot}Out": slot for slot in ("BatchSize", "BatchSum", "BatchSquareSum")},
        read=_read_data_norm,
        write=lambda op, site: _with(op, "is_test", enable_scale_and_shift="scale_w" in op.inputs),
    ),
    "dropout": Row(
        read=lambda op, site: _with(op, "fix_seed", seed=op.attrs["seed"] if op.attrs.get("fix_seed") else 0),
        write=lambda op, site: _with(op, fix_seed=bool(op.attrs["seed"])),
    ),
    "expand": Row(
        names={"ExpandTimesTensor": "expand_times_tensor"},
        vectors={"ExpandTimesTensor": ("expand_times", "ExpandTimes")},
    ),
    "expand_as": Row(names={"TargetTensor": "target_tensor"}),
    "fill_any_like": Row(("fill_any_like", "fill_zeros_like"), read=_read_like),
    "fill_constant": Row(own=("Beside",), vectors=_SHAPE, read=_read_constant, write=_write_constant),
    "fill_constant_batch_size_like": Row(read=_read_constant, write=_write_constant),
    "flatten": Row(("flatten2",), scratch=("XShape",)),
    "gather": Row(ignored=("overwrite",)),
    "gaussian_random": Row(own=("Beside",), vectors=_SHAPE),
    "gru": Row(scratch=("BatchGate", "BatchResetHiddenPrev", "BatchHidden"), own=("BatchGate",)),
    "hierarchical_sigmoid": Row(scratch=("PreOut", "W_Out"), own=_SAMPLED),
    "huber_loss": Row(scratch=("Residual",)),
    "linear_chain_crf": Row(names={"Out": "LogLikelihood"}, scratch=("Alpha", "EmissionExps", "TransitionExps")),
    "log_softmax": Row(write=_write_log_softmax),
    "log_loss": Row(names={"X": "Predicted", "Label": "Labels", "Out": "Loss"}),
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor"), Row(own=("axis",))),
    "lstm": Row(scratch=("BatchGate", "BatchCellPreAct"), own=("Gates",)),
    "lstm_unit": Row(names={"CPrev": "C_prev"}),
    "margin_rank_loss": Row(scratch=("Activated",)),
    "matmul": Row(names={"transpose_x": "transpose_X", "transpose_y": "transpose_Y"}),
    "mish": Row(assumed={"threshold": 20.0}),
    "nce": Row(
        names={"X": "Input", "W": "Weight", "Out": "Cost"}, scratch=("SampleLogits", "SampleLabels"), own=_SAMPLED
    ),
    "one_hot": _ONE_HOT,
    "one_hot_v2": _ONE_HOT,
    "print": Row(write=lambda op, site: _with(op, "name")),
    "reshape": Row(("reshape2",), scratch=("XShape",), vectors={"ShapeTensor": ("shape", "Shape")}),
    "sequence_conv": Row(names={"context_length": "contextLength", "context_start": "contextStart"}),
    "sequence_mask": Row(names=_Y),
    "sequence_pool": Row(scratch=("MaxIndex",)),
    "sequence_reverse": Row(names=_Y),
    "sequence_softmax": Row(ignored=("data_format",)),
    "sgd": Row(names={"Out": "ParamOut"}),
    "shuffle_batch": Row(names={"seed": "startup_seed"}),
    "slice": Row(own=("strides", "StridesTensorList"), vectors=_BOUNDS),
    "sliding_auc": Row(("auc",)),
    "smooth_l1_loss": Row(scratch=("Diff",)),
    "softmax": Row(ignored=("data_format",)),
    "softmax_with_cross_entropy": Row(ignored=("numeric_stable_mode",)),
    "softshrink": Row(names={"threshold": "lambda"}),
    "squeeze": Row(("squeeze2",), scratch=("XShape",)),
    "stack": Row(names=_Y),
    "strided_slice": Row(vectors=_BOUNDS),
    "top_k": Row(write=lambda op, site: _with(op, k=1) if "K" in op.inputs else op),
    "transpose": Row(("transpose2",), scratch=("XShape",), ignored=("data_format",)),
    "truncated_gaussian_random": Row(own=("Beside", "ShapeTensorList")),
    "uniform_random": Row(own=("Beside",), vectors=_SHAPE),
    "unsqueeze": Row(
        ("unsqueeze2",),
        scratch=("XShape",),
        vectors={"AxesTensorList": ("axes", "AxesTensor")},
        write=lambda op, site: _with(op, axes=()) if op.reads[1:] else op,
    ),
    "unstack": Row(names=_Y),
}
