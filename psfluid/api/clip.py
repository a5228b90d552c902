"""Clipping gradients. A norm is one `squared_l2_norm` per tensor, which servers can add up over their slices."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from psfluid.api.backward import names_of
from psfluid.api.layer import emit
from psfluid.api.program import Program, default_main_program
from psfluid.api.variable import Parameter, Variable
from psfluid.ir.program import Role
from psfluid.ir.types import Kind

Pairs = list[tuple[Variable, Variable]]
Filter = Callable[[Variable], bool] | None


class GradientClipBase:
    """Clips the gradients of the parameters that `need_clip` accepts, by default all."""

    need_clip: Filter = None

    def clip(self, gradients: list[Variable]) -> list[Variable]:
        """These gradients, clipped."""
        raise NotImplementedError

    def __call__(self, params_grads: Pairs) -> Pairs:
        chosen = {p.name: g for p, g in params_grads if g is not None and (not self.need_clip or self.need_clip(p))}
        with default_main_program().role_guard(Role.OPTIMIZE):
            clipped = dict(zip(chosen, self.clip(list(chosen.values())), strict=True)) if chosen else {}
        return [(p, clipped.get(p.name, g)) for p, g in params_grads]


class GradientClipByValue(GradientClipBase):
    """Holds each element between `min`, by default `-max`, and `max`."""

    def __init__(self, max: float, min: float | None = None, need_clip: Filter = None) -> None:
        self.max, self.min, self.need_clip = float(max), float(-max if min is None else min), need_clip
        if not self.min < self.max:
            raise ValueError(f"min ({self.min}) must be below max ({self.max})")

    def clip(self, gradients: list[Variable]) -> list[Variable]:
        return [emit("clip_rows" if is_sparse(g) else "clip", g, min=self.min, max=self.max) for g in gradients]


class GradientClipByNorm(GradientClipBase):
    """Scales each gradient down to a norm of at most `clip_norm`."""

    def __init__(self, clip_norm: float, need_clip: Filter = None) -> None:
        self.clip_norm, self.need_clip = _limit(clip_norm), need_clip

    def clip(self, gradients: list[Variable]) -> list[Variable]:
        return [clip_by_norm(gradient, self.clip_norm) for gradient in gradients]


@dataclass(unsafe_hash=True)
class GradientClipByGlobalNorm(GradientClipBase):
    """Scales all the gradients by one factor, to a joint norm of at most `clip_norm`. Equal clips share that norm."""

    clip_norm: float
    group_name: str = "default_group"
    need_clip: Filter = None

    def __post_init__(self) -> None:
        self.clip_norm = _limit(self.clip_norm)

    def clip(self, gradients: list[Variable]) -> list[Variable]:
        return _within_norm(gradients, self.clip_norm)


def set_gradient_clip(
    clip: GradientClipBase, param_list: Iterable[Variable | str] | None = None, program: Program | None = None
) -> None:
    """Have a later `minimize` clip the gradients of these parameters, unless its optimizer has a `grad_clip`."""
    if not isinstance(clip, GradientClipBase):
        raise TypeError(f"{clip!r} is not one of the classes of fluid.clip")
    block = (program or default_main_program()).global_block()
    if any(op.role is Role.OPTIMIZE for op in block.desc.ops):
        warnings.warn("set_gradient_clip does not change the updates that minimize has already added", stacklevel=2)
    for parameter in block.all_parameters() if param_list is None else map(block.var, names_of(param_list)):
        if not isinstance(parameter, Parameter):
            raise TypeError(f"{parameter.name!r} is not a parameter")
        parameter.gradient_clip_attr = clip


def clipped(pairs: Pairs, clips: Mapping[str, GradientClipBase | None]) -> Pairs:
    """`pairs`, after each clip has been applied once, to all the parameters that have it."""
    groups: dict[GradientClipBase, Pairs] = defaultdict(list)
    for parameter, gradient in pairs:
        if clip := clips[parameter.name]:
            groups[clip].append((parameter, gradient))
    names = [clip.group_name for clip in groups if isinstance(clip, GradientClipByGlobalNorm)]
    if len(set(names)) < len(names):
        raise ValueError("two different global-norm clips have the same group_name: use one clip, or name them apart")
    results = {parameter.name: gradient for clip, group in groups.items() for parameter, gradient in clip(group)}
    return [(parameter, results.get(parameter.name, gradient)) for parameter, gradient in pairs]


def clip_by_norm(x: Variable, max_norm: float, name: str | None = None) -> Variable:
    """`x`, scaled down if its norm is above `max_norm`."""
    return _within_norm([x], _limit(max_norm), name)[0]


def is_sparse(gradient: Variable) -> bool:
    """Whether `gradient` holds only some rows."""
    return gradient.desc.type.kind is Kind.ROWS


def _limit(norm: float) -> float:
    if not norm > 0:
        raise ValueError(f"the norm to clip to must be above 0, not {norm}")
    return float(norm)


def _within_norm(tensors: Sequence[Variable], limit: float, name: str | None = None) -> list[Variable]:
    # Merging here spares the norm and the update from each doing it.
    tensors = [emit("merge_selected_rows", x) if is_sparse(x) else x for x in tensors]
    dtypes = dict.fromkeys(x.dtype for x in tensors)
    squares = [_in(max(dtypes), emit("squared_l2_norm", x)) for x in tensors]
    total = squares[0] if len(squares) == 1 else emit("sum", squares)
    # A norm within the limit counts as the limit, which also keeps the root's gradient finite.
    excess = emit("elementwise_max", total * limit**-2, emit("fill_any_like", total, value=1.0))
    factor = emit("rsqrt", excess)
    factors = {dtype: _in(dtype, factor) for dtype in dtypes}
    return [emit("scale_rows" if is_sparse(x) else "elementwise_mul", x, factors[x.dtype], name=name) for x in tensors]


def _in(dtype: object, x: Variable) -> Variable:
    return x if x.dtype == dtype else x.astype(dtype)
