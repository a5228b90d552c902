"""Saving and loading variables: a file for each, or all in one."""

import io
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from psfluid.api.executor import global_scope
from psfluid.api.io.files import Draft, Location, drafting, inside, opened
from psfluid.api.io.records import read_records, write_record
from psfluid.api.io.values import checked, held, install, is_hashed, read_table, write_tables
from psfluid.api.program import Program, default_main_program
from psfluid.api.variable import Parameter, Variable
from psfluid.ir.program import VarDesc

__all__ = [
    "get_program_parameter",
    "get_program_persistable_vars",
    "is_parameter",
    "is_persistable",
    "load_params",
    "load_persistables",
    "load_vars",
    "save_params",
    "save_persistables",
    "save_vars",
]

Predicate = Callable[[Variable], Any]


def is_parameter(var: Variable) -> bool:
    """Whether `var` is a Parameter."""
    return isinstance(var, Parameter)


def is_persistable(var: Variable) -> bool:
    """Whether `var` lives in the Scope from run to run, as parameters, optimizer state and counters do."""
    return var.persistable


def get_program_parameter(program: Program) -> list[Variable]:
    """The Parameters of `program`."""
    return list(filter(is_parameter, program.list_vars()))


def get_program_persistable_vars(program: Program) -> list[Variable]:
    """The persistable variables of `program`."""
    return list(filter(is_persistable, program.list_vars()))


def as_program(program: Any) -> Program:
    """The Program that was given, the one inside a CompiledProgram, or the default."""
    program = getattr(program, "_program", program) or default_main_program()
    if not isinstance(program, Program):
        raise TypeError(f"expected a Program, not {type(program).__name__}")
    return program


def chosen(program: Any, vars: Iterable[Variable] | None, predicate: Predicate | None = None) -> list[VarDesc]:
    """`vars`, or else those of the Program that `predicate` accepts: once each, in a combined file's order."""
    found = filter(predicate or is_persistable, as_program(program).list_vars()) if vars is None else vars
    return [desc for _, desc in sorted({var.name: var.desc for var in found}.items())]


def _tables_folder(folder: Path, filename: Location | None) -> Path:
    return folder if filename is None else folder / f"{filename}.tables"


def _tensors(variables: list[VarDesc], in_memory: bool = False) -> list[VarDesc]:
    if in_memory and (hashed := [var.name for var in variables if is_hashed(var)]):
        raise NotImplementedError(f"the hash table {hashed[0]!r} cannot be held in a string of bytes: use a folder")
    return [var for var in variables if not is_hashed(var)]


def _files(folder: Path, filename: Location | None, variables: list[VarDesc]) -> dict[Path, list[VarDesc]]:
    tensors = _tensors(variables)
    if filename is None:
        return {inside(folder, var.name): [var] for var in tensors}
    return {folder / filename: tensors} if tensors else {}


def write_variables(draft: Draft, filename: Location | None, variables: list[VarDesc]) -> None:
    """Add the global Scope's values of `variables` to a draft."""
    for path, group in _files(draft.folder, filename, variables).items():
        with draft.file(path) as file:
            for var in group:
                write_record(file, held(global_scope(), var))
    write_tables(draft, _tables_folder(draft.folder, filename), global_scope(), variables)


def read_variables(dirname: Location | None, filename: Any, variables: list[VarDesc]) -> dict[str, Any]:
    """The saved values, checked against `variables`. Without `dirname`, `filename` is a combined file's bytes."""

    def read(file: Any, source: object, group: list[VarDesc]) -> dict[str, Any]:
        found = read_records(file, str(source), [var.name for var in group])
        return {var.name: checked(var, found[var.name], source) for var in group}

    if dirname is None:
        if not isinstance(filename, bytes):
            raise ValueError("without dirname, the parameters must be given as bytes")
        return read(io.BytesIO(filename), "the string of parameters", _tensors(variables, in_memory=True))
    values, tables = {}, _tables_folder(Path(dirname), filename)
    for path, group in _files(Path(dirname), filename, variables).items():
        with opened(path) as file:
            values.update(read(file, path, group))
    for var in filter(is_hashed, variables):
        values[var.name] = checked(var, read_table(tables, var.name), tables / var.name)
    return values


def save_vars(
    executor: object,
    dirname: Location | None,
    main_program: Program | None = None,
    vars: Iterable[Variable] | None = None,
    predicate: Predicate | None = None,
    filename: Location | None = None,
) -> bytes | None:
    """Save `vars`, or else the variables that `predicate` accepts, in a file each or all in `filename`.

    With neither `dirname` nor `filename`, return the bytes of a combined file.
    """
    variables = chosen(main_program, vars, predicate)
    if not variables:
        warnings.warn("there are no variables to save", stacklevel=2)
    elif dirname is None and filename is None:
        memory = io.BytesIO()
        for var in _tensors(variables, in_memory=True):
            write_record(memory, held(global_scope(), var))
        return memory.getvalue()
    else:
        with drafting(dirname or ".") as draft:
            write_variables(draft, filename, variables)
    return None


def save_params(
    executor: object, dirname: Location | None, main_program: Program | None = None, filename: Location | None = None
) -> bytes | None:
    """Save the parameters, without optimizer state."""
    return save_vars(executor, dirname, main_program, None, is_parameter, filename)


def save_persistables(
    executor: object, dirname: Location | None, main_program: Program | None = None, filename: Location | None = None
) -> bytes | None:
    """Save all that training needs to go on: parameters, optimizer state and counters."""
    return save_vars(executor, dirname, main_program, None, is_persistable, filename)


def load_vars(
    executor: object,
    dirname: Location | None,
    main_program: Program | None = None,
    vars: Iterable[Variable] | None = None,
    predicate: Predicate | None = None,
    filename: Location | bytes | None = None,
) -> None:
    """Load what `save_vars` saved into the global Scope, which stays as it is if anything is wrong."""
    install(global_scope(), read_variables(dirname, filename, chosen(main_program, vars, predicate)))


def load_params(
    executor: object, dirname: Location | None, main_program: Program | None = None, filename: Any = None
) -> None:
    """Load the parameters."""
    load_vars(executor, dirname, main_program, None, is_parameter, filename)


def load_persistables(
    executor: object, dirname: Location | None, main_program: Program | None = None, filename: Any = None
) -> None:
    """Load what `save_persistables` saved."""
    load_vars(executor, dirname, main_program, None, is_persistable, filename)
