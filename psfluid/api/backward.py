"""Adding gradients to a Program."""

from collections.abc import Iterable
from typing import Any

from psfluid.api.program import Block
from psfluid.api.variable import Variable
from psfluid.passes.backward import append_gradients
from psfluid.passes.lower import lower


def names_of(variables: Iterable[Variable | str] | None) -> list[str]:
    """Users may give a variable or its name."""
    return [v if isinstance(v, str) else v.name for v in (() if variables is None else variables)]


def listed(value: Any) -> list[Any]:
    """Users may give one item or several."""
    return list(value) if isinstance(value, list | tuple) else [value]


def append_backward(
    loss: Variable,
    parameter_list: Iterable[Variable | str] | None = None,
    no_grad_set: Iterable[Variable | str] | None = None,
    callbacks: Any = None,
    checkpoints: Any = None,  # recomputing saves memory, and changes no result
) -> list[tuple[Variable, Variable]]:
    """Add the gradient of `loss`, as `name@GRAD`, and return (parameter, gradient) for each that it depends on."""
    if not isinstance(loss, Variable):
        raise TypeError(f"the loss must be a Variable, not {type(loss).__name__}")
    if loss.desc.type.size not in (1, None) or loss.desc.type.shape[0] is None:
        raise ValueError(f"the loss must be one number, but {loss.name!r} is {loss.desc.type}: take its mean")
    if callbacks:
        raise NotImplementedError("psfluid does not support the callbacks of append_backward")
    block, main = loss.block, loss.block.program.global_block()
    chosen = main.all_parameters() if parameter_list is None else [main.var(name) for name in names_of(parameter_list)]
    parameters = [var.name for var in chosen if getattr(var, "trainable", True)]
    # Data that does not stop gradients gets one too, to be fetched.
    inputs = [name for name in lower(block.desc.ops).inputs if block._var_recursive(name).is_data]
    found = _append(block, {loss.name: None}, parameters + inputs, no_grad_set)
    block.program.loss = loss.name
    return [(main.var(name), found[name]) for name in parameters if name in found]


def gradients(
    targets: Any, inputs: Any, target_gradients: Any = None, no_grad_set: Iterable[Variable | str] | None = None
) -> list[Variable | None]:
    """The gradient of the sum of `targets` for each input, or None for one that they do not depend on."""
    targets, inputs = listed(targets), listed(inputs)
    seeds = [None] * len(targets) if target_gradients is None else listed(target_gradients)
    if len(seeds) != len(targets):
        raise ValueError(f"there are {len(targets)} targets but {len(seeds)} target_gradients")
    block = targets[0].block
    weighted = {target.name: None if seed is None else seed.name for target, seed in zip(targets, seeds, strict=True)}
    found = _append(block, weighted, names_of(inputs), no_grad_set)
    return [found.get(var.name) for var in inputs]


def _append(block: Block, targets: dict[str, str | None], sources: list[str], no_grad_set: Any) -> dict[str, Variable]:
    found = append_gradients(block.program.ir, block.desc, targets, sources, names_of(no_grad_set))
    for source, gradient in found.items():
        if block._var_recursive(source).desc.parameter:
            block.var(gradient).desc.gradient_of = source
    return {source: block.var(gradient) for source, gradient in found.items()}


calc_gradient = gradients
