"""`fluid.save` and `fluid.load`: parameters in `.pdparams`, other state in `.pdopt`, the Program in `.pdmodel`."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from psfluid.api.executor import global_scope
from psfluid.api.io.files import STAGING, Location, drafting, is_table, opened
from psfluid.api.io.pickles import read_arrays, write_arrays
from psfluid.api.io.records import read_records
from psfluid.api.io.values import checked, held, install, is_hashed, read_table, write_tables
from psfluid.api.io.variables import as_program, chosen, read_variables
from psfluid.api.program import Program
from psfluid.api.variable import Variable
from psfluid.ir.program import VarDesc
from psfluid.ir.serialize import serialize
from psfluid.passes.models import without_origins
from psfluid.ps.store import StoreError
from psfluid.runtime.tensor import Tensor
from psfluid.tables.mapped import MappedTable

__all__ = ["load", "load_program_state", "save", "set_program_state"]


def _paths(model_path: Location) -> tuple[Path, ...]:
    """Where the parameters, the other state, the hash tables and the Program are."""
    return tuple(Path(f"{model_path}.pd{suffix}") for suffix in ("params", "opt", "tables", "model"))


def _prefix(model_path: Location) -> str:
    return re.sub(r"\.pd(params|opt|model)$", "", os.fspath(model_path))


def _pickled(variables: list[VarDesc]) -> tuple[list[VarDesc], list[VarDesc]]:
    """The variables of `.pdparams`, and those of `.pdopt`."""
    tensors = [var for var in variables if not is_hashed(var)]
    return [var for var in tensors if var.parameter], [var for var in tensors if not (var.parameter or var.check_feed)]


def save(program: Program, model_path: Location) -> None:
    """Save the Program and all its state, in files whose names begin with `model_path`."""
    if not os.path.basename(model_path):
        raise ValueError(f"model_path must be a folder and the start of a file name, such as {model_path}model")
    variables, scope = chosen(program, None), global_scope()
    *pickles, tables, model = _paths(model_path)
    with drafting(model.parent) as draft:
        for path, group in zip(pickles, _pickled(variables), strict=True):
            with draft.file(path) as file:
                write_arrays(file, {var.name: np.array(Tensor.holding(held(scope, var))) for var in group})
        write_tables(draft, tables, scope, variables)
        with draft.file(model) as file:
            file.write(serialize(without_origins(as_program(program).ir)))


def load(
    program: Program, model_path: Location, executor: object = None, var_list: Iterable[Variable] | None = None
) -> None:
    """Load what `save` saved; or the Program's variables that a folder has files for; or `var_list` from one file."""
    variables, values = chosen(program, None), {}
    *pickles, tables, _ = _paths(_prefix(model_path))
    if pickles[0].exists():
        for path, group in zip(pickles, _pickled(variables), strict=True):
            found = read_arrays(path) if group else {}
            if missing := [var.name for var in group if var.name not in found]:
                raise StoreError(f"{path} has no array for {', '.join(map(repr, missing))}")
            values.update({var.name: checked(var, found[var.name], path) for var in group})
        for var in filter(is_hashed, variables):
            values[var.name] = checked(var, read_table(tables, var.name), tables / var.name)
    else:
        if os.path.isdir(model_path):
            present = set(_names(Path(model_path)))
            variables = [var for var in variables if var.name in present]
            if not variables:
                raise StoreError(f"{model_path} has no file for any variable of the Program")
        values = _read_variables(Path(model_path), variables if os.path.isdir(model_path) else None, var_list)
    install(global_scope(), values)


def load_program_state(model_path: Location, var_list: Iterable[Variable] | None = None) -> dict[str, Any]:
    """The arrays that `save` or `save_vars` saved, by name. A hash table comes as a read-only table."""
    parameters, optimizer, tables, _ = _paths(_prefix(model_path))
    if parameters.exists():
        values = read_arrays(parameters) | (read_arrays(optimizer) if optimizer.exists() else {})
        return values | _read_folder(tables)
    if var_list is None and os.path.isdir(model_path):
        values = _read_folder(Path(model_path))
    else:
        values = _read_variables(Path(model_path), None, var_list)
    return {name: Tensor.holding(value).data for name, value in values.items()}


def set_program_state(program: Program, state_dict: Mapping[str, Any]) -> None:
    """Give the Program's variables the values that `state_dict` has for them, in the global Scope."""
    values = {}
    for var in chosen(program, None):
        if var.name in state_dict:
            given = state_dict[var.name]
            value = given if isinstance(given, MappedTable) else np.array(given, order="C", ndmin=1)
            values[var.name] = checked(var, value, "state_dict")
    if unused := [name for name in state_dict if name not in values]:
        warnings.warn(f"the Program has no persistable variable for {', '.join(unused)}", stacklevel=2)
    install(global_scope(), values)


def _read_variables(path: Path, variables: list[VarDesc] | None, var_list: Iterable[Variable] | None) -> dict[str, Any]:
    """What `save_vars` saved in a folder or a combined file: `variables`, or else `var_list`."""
    if not path.exists():
        raise StoreError(f"nothing is saved at {path}: it and {_prefix(path)}.pdparams are missing")
    if variables is None and var_list is None:
        raise ValueError(f"{path} does not name its tensors: give var_list")
    variables = chosen(None, var_list) if variables is None else variables
    return read_variables(path, None, variables) if path.is_dir() else read_variables(path.parent, path.name, variables)


def _read_folder(folder: Path) -> dict[str, Any]:
    values = {}
    for name in _names(folder):
        if is_table(folder / name):
            values[name] = read_table(folder, name)
        else:
            with opened(folder / name) as file:
                values.update(read_records(file, str(folder / name), [name]))
    return values


def _names(folder: Path) -> Iterator[str]:
    """The names of the variables that are saved in `folder`."""
    for root, folders, files in os.walk(folder):
        tables = [name for name in folders if is_table(Path(root, name))]
        folders[:] = [name for name in folders if name not in tables and not name.startswith(STAGING)]
        for name in sorted({*files, *tables} - {"__model__", ".DS_Store"}):
            yield Path(root, name).relative_to(folder).as_posix()
