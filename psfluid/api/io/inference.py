"""Inference models: the part of a Program that leads from some feeds to some targets, and its parameters."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from psfluid.api.backward import listed
from psfluid.api.executor import global_scope
from psfluid.api.io.files import Location, drafting, opened
from psfluid.api.io.variables import as_program, chosen, read_variables, write_variables
from psfluid.api.layer import Layer
from psfluid.api.program import Program, program_guard
from psfluid.api.variable import Variable
from psfluid.passes import models
from psfluid.passes.lower import lower
from psfluid.ps.store import StoreError

__all__ = ["load_inference_model", "save_inference_model"]

_MODEL = "__model__"
_MAX_MODEL_BYTES = 2**31  # protobuf's limit


def save_inference_model(
    dirname: Location,
    feeded_var_names: str | Sequence[str],
    target_vars: Variable | Sequence[Variable],
    executor: object,
    main_program: Program | None = None,
    model_filename: str | None = None,
    params_filename: str | None = None,
    export_for_deployment: bool = True,
    program_only: bool = False,
) -> list[str]:
    """Save what computes `target_vars` from the named feeds, in test mode, and return the targets' names in it.

    Without `export_for_deployment` the whole Program is saved, as `__model__.main_program`.
    """
    feeds, targets = listed(feeded_var_names), listed(target_vars)
    if not all(isinstance(name, str) for name in feeds):
        raise ValueError("feeded_var_names must be the names of variables")
    if not targets or not all(isinstance(target, Variable) for target in targets):
        raise ValueError("target_vars must be one or more Variables")
    program = as_program(main_program).clone(for_test=export_for_deployment)
    with program_guard(program):
        fetches = [_output(index, program.global_block().var(var.name)).name for index, var in enumerate(targets)]
    model, name = models.Model(program.ir, feeds, fetches), os.path.basename(model_filename or _MODEL)
    if export_for_deployment:
        model = models.pruned(model)
        program = Program.wrapping(model.program)
        _warn_of_unfed(model)
    with drafting(dirname) as draft:
        if not program_only:
            write_variables(draft, params_filename and os.path.basename(params_filename), chosen(program, None))
        with draft.file(draft.folder / (name if export_for_deployment else f"{name}.main_program")) as file:
            file.write(models.serialize(model))
    return fetches


def _output(index: int, target: Variable) -> Variable:
    """A variable of its own for a target, named as in Fluid. Only floats survive `scale` unchanged."""
    return Layer("", f"save_infer_model/scale_{index}").emit("scale" if target.desc.type.is_float else "assign", target)


def _warn_of_unfed(model: models.Model) -> None:
    block = model.program.main
    if unfed := [name for name in lower(block.ops).inputs if not (name in model.feeds or block.vars[name].persistable)]:
        warnings.warn(f"the saved model also needs feeds for {', '.join(unfed)}", stacklevel=3)


def load_inference_model(
    dirname: Location | None,
    executor: object,
    model_filename: Any = None,
    params_filename: Any = None,
    pserver_endpoints: Sequence[str] | None = None,
) -> list[Any]:
    """Load the parameters into the global Scope, and return the Program, the names of its feeds, and its targets.

    Without `dirname`, the two file names are the files' bytes. Hash tables stay on disk, and are read by row.
    """
    if pserver_endpoints:
        raise NotImplementedError("pserver_endpoints is not supported: a saved model holds its own tables")
    if dirname is None:
        model = models.parse(model_filename)
    else:
        model = _read_model(Path(dirname, os.path.basename(model_filename or _MODEL)))
        params_filename = params_filename and os.path.basename(params_filename)
    program = Program.wrapping(model.program)
    targets = [program.global_block().var(name) for name in model.fetches]
    for name, value in read_variables(dirname, params_filename, chosen(program, None)).items():
        global_scope().put(name, value)
    return [program, model.feeds, targets]


def _read_model(path: Path) -> models.Model:
    with opened(path) as file:
        try:
            # Every Program begins with its first block, so most other files are refused unread.
            if file.read(1) != b"\n" or path.stat().st_size >= _MAX_MODEL_BYTES:
                raise ValueError("not a serialized Program")
            file.seek(0)
            model = models.parse(file.read())
            if not model.fetches:
                raise ValueError("it has no targets, so it is not an inference model")
            return model
        except ValueError as problem:
            raise StoreError(f"{path} cannot be loaded: {problem}") from None
