"""Running averages of the parameters, to evaluate or save in their place."""

import contextlib
from collections.abc import Iterator
from typing import Any

from psfluid.api import unique_name
from psfluid.api.initializer import Constant
from psfluid.api.layer import create_state, emit
from psfluid.api.layers.schedules import named_number
from psfluid.api.minimizing import fractions
from psfluid.api.program import Program, default_main_program, device_guard, program_guard
from psfluid.api.variable import Variable
from psfluid.ir.program import Role, VarDesc
from psfluid.ir.types import Kind


class ExponentialMovingAverage:
    """Averages each parameter of the default Program, except those with `do_model_average=False`.

    With the Variable `thres_steps`, the decay is at most `(1 + thres_steps) / (10 + thres_steps)`.
    """

    def __init__(self, decay: float = 0.999, thres_steps: Variable | None = None, name: str | None = None) -> None:
        self._limit, self._thres_steps = fractions(decay=decay)["decay"], thres_steps
        parameters = [p for p in default_main_program().all_parameters() if p.do_model_average is not False]
        if hashed := [p.name for p in parameters if p.desc.type.kind is Kind.TABLE]:
            raise ValueError(
                f"a moving average moves every row, so the hash table {hashed[0]!r} cannot have one: "
                "give the table a number of rows, or leave it out with ParamAttr(do_model_average=False)"
            )
        self._decay = named_number("scheduled_ema_decay_rate", decay, "float32")
        self._count = named_number("@EMA_STEP_COUNTER@", 0, "int64")
        self._averages = [(p, _zeros_beside(p, f"{name or ''}{p.name}_ema")) for p in parameters]
        self.apply_program, self.restore_program = Program(), Program()
        self._build_swaps()

    def update(self) -> None:
        """Make each run of the default Program move the averages. Call it after `minimize`."""
        with default_main_program().role_guard(Role.OPTIMIZE):
            emit("increment", self._count, out=self._count)
            if self._thres_steps is not None:
                steps = self._thres_steps.astype("float32")
                limit = emit("fill_any_like", steps, value=self._limit)
                emit("elementwise_min", (steps + 1) / (steps + 10), limit, out=self._decay)
            for parameter, average in self._averages:
                with device_guard(parameter.desc.device):
                    emit("moving_average", parameter, self._decay, average, out=average)

    @contextlib.contextmanager
    def apply(self, executor: Any, need_restore: bool = True) -> Iterator[None]:
        """Inside the `with`, the parameters are their averages, corrected for having started at zero."""
        executor.run(self.apply_program)
        try:
            yield
        finally:
            if need_restore:
                self.restore(executor)

    def restore(self, executor: Any) -> None:
        """Give the parameters the values that they had before `apply`."""
        executor.run(self.restore_program)

    def _build_swaps(self) -> None:
        backups = [unique_name.generate(f"{parameter.name}.ema_tmp") for parameter, _ in self._averages]
        with program_guard(self.apply_program), unique_name.guard():
            count = _shared(self._count).astype("float64")
            # Before the first update there is no average, and the parameters stay as they are.
            unstarted = 1 - emit("sign", count)
            weight = 1 - emit("elementwise_pow", _shared(self._decay).astype("float64"), count) + unstarted
            for (parameter, average), backup in zip(self._averages, backups, strict=True):
                live = _shared(parameter)
                emit("assign", live, out=_shared(parameter, backup))
                emit("elementwise_add", _shared(average) / weight, live * unstarted, out=live)
        with program_guard(self.restore_program), unique_name.guard():
            for (parameter, _), backup in zip(self._averages, backups, strict=True):
                emit("assign", _shared(parameter, backup), out=_shared(parameter))


def _zeros_beside(parameter: Variable, name: str) -> Variable:
    with device_guard(parameter.desc.device):
        return create_state(unique_name.generate(name), parameter.shape, parameter.dtype, Constant())


def _shared(like: Variable, name: str | None = None) -> Variable:
    """Declare in the default Program another Program's state, or state of the same type."""
    return default_main_program().global_block().declare(VarDesc(name or like.name, like.desc.type, persistable=True))
