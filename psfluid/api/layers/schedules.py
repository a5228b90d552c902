"""Learning rates that change with the step: straight-line operators on one number, which every server runs alike."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from psfluid.api import unique_name
from psfluid.api.initializer import Constant
from psfluid.api.layer import create_state, emit
from psfluid.api.program import default_main_program
from psfluid.api.variable import Variable
from psfluid.ir.program import Role

__all__ = [
    "_decay_step_counter",
    "autoincreased_step_counter",
    "cosine_decay",
    "exponential_decay",
    "inverse_time_decay",
    "linear_lr_warmup",
    "natural_exp_decay",
    "noam_decay",
    "piecewise_decay",
    "polynomial_decay",
]

Rate = float | Variable
P = ParamSpec("P")

_COUNTER = "@LR_DECAY_COUNTER@"


def _schedule(build: Callable[P, Variable]) -> Callable[P, Variable]:
    @functools.wraps(build)
    def in_role(*args: P.args, **kwargs: P.kwargs) -> Variable:
        with default_main_program().role_guard(Role.SCHEDULE):
            return build(*args, **kwargs)

    return in_role


@_schedule
def autoincreased_step_counter(counter_name: str | None = None, begin: int = 1, step: int = 1) -> Variable:
    """An int64 that is `begin` in the first run and grows by `step` in each later one, but not in a `for_test` clone.

    Calls that give the same name get the counter that the first one made.
    """
    block, name = default_main_program().global_block(), counter_name or "@STEP_COUNTER@"
    if not block.has_var(name):
        counter = create_state(name, [1], "int64", Constant(begin - 1))
        block.append_op("increment", {"X": counter}, {"Out": counter}, {"step": float(step)})
        block.desc.ops.insert(0, block.desc.ops.pop())
    return block.var(name)


@_schedule
def _decay_step_counter(begin: int = 0) -> Variable:
    """The step that schedules go by, as a float32."""
    return autoincreased_step_counter(_COUNTER, begin).astype("float32")


def named_number(name: str, value: float, dtype: Any) -> Variable:
    """One persistable number under Fluid's fixed name for it, or if this Program has that, under a new one."""
    block, free = default_main_program().global_block(), name
    while block.has_var(free):
        free = unique_name.generate(name)
    return create_state(free, [1], dtype, Constant(value))


def _step(begin: int = 0) -> Variable:
    """The step in float64, since float32 cannot count past 2**24."""
    return autoincreased_step_counter(_COUNTER, begin).astype("float64")


def _exact(value: Any, like: Variable) -> Variable:
    if isinstance(value, Variable):
        return value.astype("float64")
    return emit("fill_any_like", like, value=float(value))


def _length(steps: Any, name: str, like: Variable) -> Variable:
    if not isinstance(steps, Variable) and not steps > 0:
        raise ValueError(f"{name} must be above 0, not {steps}")
    return _exact(steps, like)


def _periods(steps: Any, whole: bool, name: str = "decay_steps") -> Variable:
    """How many times `steps` steps have passed."""
    step = _step()
    periods = step / _length(steps, name, step)
    return emit("floor", periods) if whole else periods


def _rate(factor: Variable, learning_rate: Rate) -> Variable:
    return (factor * learning_rate).astype("float32")


def _until(step: Variable, boundary: float, before: Rate, after: Rate) -> Variable:
    early = emit("less_than", step, _exact(boundary, step)).astype("float64")
    return early * before + (1 - early) * after


def _kept(rate: Variable, name: str, dtype: Any) -> Variable:
    """Scripts read some rates from the Scope, by name."""
    kept = named_number(name, 0.0, dtype)
    return emit("cast", rate, out=kept, out_dtype=dtype)


@_schedule
def exponential_decay(learning_rate: Rate, decay_steps: int, decay_rate: float, staircase: bool = False) -> Variable:
    """`learning_rate * decay_rate ** (step / decay_steps)`. With `staircase`, the quotient is rounded down."""
    periods = _periods(decay_steps, staircase)
    return _rate(emit("elementwise_pow", _exact(decay_rate, periods), periods), learning_rate)


@_schedule
def natural_exp_decay(learning_rate: Rate, decay_steps: int, decay_rate: float, staircase: bool = False) -> Variable:
    """`learning_rate * exp(-decay_rate * step / decay_steps)`. With `staircase`, the quotient is rounded down."""
    return _rate(emit("exp", _periods(decay_steps, staircase) * -decay_rate), learning_rate)


@_schedule
def inverse_time_decay(learning_rate: Rate, decay_steps: int, decay_rate: float, staircase: bool = False) -> Variable:
    """`learning_rate / (1 + decay_rate * step / decay_steps)`. With `staircase`, the quotient is rounded down."""
    return _rate(1 / (_periods(decay_steps, staircase) * decay_rate + 1), learning_rate)


@_schedule
def polynomial_decay(
    learning_rate: Rate, decay_steps: int, end_learning_rate: float = 0.0001, power: float = 1.0, cycle: bool = False
) -> Variable:
    """Falls to `end_learning_rate` at `decay_steps` and stays there, or with `cycle`, at each multiple of that."""
    periods = _periods(decay_steps, whole=False)
    one = _exact(1, periods)
    if cycle:
        done = periods / emit("elementwise_max", emit("ceil", periods), one)
    else:
        done = emit("elementwise_min", periods, one)
    left = emit("elementwise_pow", 1 - done, _exact(power, done))
    return (left * (learning_rate - end_learning_rate) + end_learning_rate).astype("float32")


@_schedule
def piecewise_decay(boundaries: Sequence[int], values: Sequence[float]) -> Variable:
    """The value of the first boundary that the step is below, or else the last value."""
    if len(values) != len(boundaries) + 1:
        raise ValueError(f"{len(boundaries)} boundaries need {len(boundaries) + 1} values, not {len(values)}")
    step = _step()
    rate = _exact(values[-1], step)
    for boundary, value in reversed(list(zip(boundaries, values, strict=False))):
        rate = _until(step, boundary, value, rate)
    return _kept(rate, "learning_rate", "float32")


@_schedule
def noam_decay(d_model: int, warmup_steps: int, learning_rate: Rate = 1.0) -> Variable:
    """Rises in a line until `warmup_steps`, then falls as `1 / sqrt(d_model * step)`: Vaswani and others, 2017."""
    step = _step(begin=1)
    later = emit("elementwise_max", step, _length(warmup_steps, "warmup_steps", step))
    return _rate(step / later * emit("rsqrt", later * d_model), learning_rate)


@_schedule
def cosine_decay(learning_rate: Rate, step_each_epoch: int, epochs: int) -> Variable:
    """Half a cosine wave that falls to zero over `epochs`, and is level within each."""
    epoch = _periods(step_each_epoch, whole=True, name="step_each_epoch")
    done = epoch / _length(epochs, "epochs", epoch)
    return _rate((emit("cos", done * math.pi) + 1) * 0.5, learning_rate)


@_schedule
def linear_lr_warmup(learning_rate: Rate, warmup_steps: int, start_lr: float, end_lr: float) -> Variable:
    """A line from `start_lr` towards `end_lr` for `warmup_steps` steps, and then `learning_rate`."""
    step = _step()
    rising = step * ((end_lr - start_lr) / (warmup_steps or 1)) + start_lr
    dtype = learning_rate.dtype if isinstance(learning_rate, Variable) else "float32"
    return _kept(_until(step, warmup_steps, rising, learning_rate), "learning_rate_warmup", dtype)
