"""`psfluid inspect`: what a saved model or a folder of checkpoints holds, and whether it is whole."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from psfluid.cli.messages import plain_errors

if TYPE_CHECKING:
    from psfluid.ps.store import Stored


def inspect(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A model or a checkpoint_dir: a path, or s3://.")],
    verify: Annotated[bool, typer.Option("--verify", help="Read every file, and check its checksum.")] = False,
) -> None:
    """Show a saved model or a job's checkpoints."""
    with plain_errors():
        from psfluid.ps.store import Stored, StoreError
        from psfluid.ps.store.checkpoint import Checkpoint, manifest_name, survey
        from psfluid.ps.store.folders import folder_at
        from psfluid.ps.store.manifest import MANIFEST

        folder = folder_at(directory)
        found: dict[str, Stored | StoreError] = {MANIFEST: Stored(directory)} if folder.exists(MANIFEST) else {}
        found |= {manifest_name(number): checkpoint for number, checkpoint in survey(directory).items()}
        if not found:
            raise StoreError(f"{folder.name()} holds neither a saved model nor a checkpoint")
        damaged, listed = 0, False
        for name, stored in found.items():
            try:
                if isinstance(stored, StoreError):
                    raise stored
                if verify:
                    stored.verify()
            except StoreError as error:
                damaged += 1
                print(f"{name}: {error}")
                continue
            print(f"{name}: {_summary(stored)}{', verified' if verify else ''}")
            if not isinstance(stored, Checkpoint):
                _list_variables(stored, {})
            elif not listed:  # the older ones have the same variables
                _list_variables(stored, stored.record.rows)
                listed = True
        if damaged:
            raise StoreError(f"{damaged} of the {len(found)} in {folder.name()} cannot be loaded")


def _summary(stored: "Stored") -> str:
    from psfluid.ps.store.checkpoint import Checkpoint
    from psfluid.tables.memory import in_units

    files = stored.manifest.files()
    size = f"{in_units(sum(file.size for file in files))} in {len(files):,} files"
    if not isinstance(stored, Checkpoint):
        return f"a model, {size}"
    record = stored.record
    within = record.position is not None or record.replay is not None
    parts = [
        f"step {record.step:,}{' (the best so far)' if record.step == record.best_step else ''}",
        f"in epoch {record.epoch + 1}" if within else f"after epoch {record.epoch}",
        f"{record.examples:,} examples",
        *(f"{metric} {value:.4f}" for metric, value in dict(record.evaluations).get(record.step, {}).items()),
    ]
    return ", ".join([*parts, size])


def _list_variables(stored: "Stored", rows: Mapping[str, int]) -> None:
    variables = getattr(stored, "state", stored.variables)
    width = max(map(len, variables), default=0)
    for name, variable in variables.items():
        count = rows.get(name, sum(chunk.count for chunk in variable.chunks))
        held = f"  {count:,} rows" if variable.is_table else ""
        print(f"  {name:{width}}  {variable.dtype}{list(variable.shape)}{held}")
