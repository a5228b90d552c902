"""`psfluid train`: from a team's logs to a saved model."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from itertools import count
from pathlib import Path
from shutil import move
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Context, Option
from typer.core import TyperCommand

from psfluid.cli.messages import notes, plain_errors, say
from psfluid.data.layout import FORMATS, TASKS
from psfluid.models.networks import NETWORKS
from psfluid.models.settings import Settings
from psfluid.ps.job import MODES

GENERATED_ROWS = 100_000
SAMPLE, SAMPLE_ROWS = "sample.tsv", 1_000


class ListsOfFiles(TyperCommand):
    """Reads `--train a b` as `--train a --train b`, so that a shell's wildcards work."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {flag for parameter in self.params if parameter.multiple for flag in parameter.opts}
        spelled_out: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("-"):
                flag = word.partition("=")[0]
            elif flag in lists and spelled_out[-1] != flag:
                spelled_out.append(flag)
            spelled_out.append(word)
        return super().parse_args(ctx, spelled_out)


def _panel(title: str) -> Any:
    """Makes the options of one part of the help."""
    return lambda metavar, help, *flag: Option(*flag, metavar=metavar, help=help, rich_help_panel=title)


_columns, _training, _tables, _cluster = map(_panel, ("Columns", "Training", "Tables", "Cluster"))


def train(
    context: Context,
    files: Annotated[list[str] | None, Option("--train", metavar="FILE...", help="Default: a generated log.")] = None,
    eval_files: Annotated[list[str] | None, Option("--eval", metavar="FILE...", help="Default: held-out rows.")] = None,
    output: Annotated[str | None, Option(metavar="DIR", help="Default: a new psfluid-model-N.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what DIR holds if the run succeeds.")] = False,
    model: Annotated[str, Option(metavar="NAME", help=f"{', '.join(NETWORKS)}, or file.py:function.")] = Settings.model,
    label: Annotated[str | None, _columns("NAME", "What to predict. Default: by name.")] = None,
    task: Annotated[str | None, _columns("NAME", f"{' or '.join(TASKS)}. Default: by the label's values.")] = None,
    weight: Annotated[str | None, _columns("NAME", "How much each row counts.")] = None,
    ignore: Annotated[list[str] | None, _columns("A,B", "Columns not to learn from.")] = None,
    numeric: Annotated[list[str] | None, _columns("A,B", "Columns of quantities.")] = None,
    categorical: Annotated[list[str] | None, _columns("A,B", "Columns of ids.")] = None,
    lists: Annotated[list[str] | None, _columns("A,B", "Columns of lists of ids.")] = None,
    columns: Annotated[list[str] | None, _columns("A,B", "The names, for files with no header.")] = None,
    format: Annotated[str | None, _columns("NAME", f"{', '.join(FORMATS)}. Default: by content.")] = None,
    skip_bad_rows: Annotated[bool, _columns(None, "Count bad rows instead of stopping.", "--skip-bad-rows")] = False,
    epochs: Annotated[int | None, _training("N", "Passes over the data. Default: while they help.")] = None,
    batch_size: Annotated[int | None, _training("N", "Rows for each trainer and step. Default: by data size.")] = None,
    lr: Annotated[float, _training("X", "Learning rate.")] = Settings.lr,
    seed: Annotated[int, _training("N", "Decides starting values, shuffling and held-out rows.")] = Settings.seed,
    hold_out: Annotated[float | None, _training("SHARE", "Of the rows, to measure on. Default: by data size.")] = None,
    eval_steps: Annotated[int | None, _training("N", "Steps between evaluations. Default: by data size.")] = None,
    patience: Annotated[int | None, _training("N", "Stop after N evaluations with no gain. Default: 2.")] = None,
    keep_last: Annotated[bool, _training(None, "Save the last state instead of the best.", "--keep-last")] = False,
    warm_start: Annotated[str | None, _training("DIR", "A model whose weights and encoding to start from.")] = None,
    admit_after: Annotated[int | None, _tables("N", "Give an id a row at the Nth step that has it.")] = None,
    expire_after: Annotated[int | None, _tables("N", "Drop an id after N steps without it.")] = None,
    max_bytes: Annotated[int | None, _tables("N", "Keep each table within N bytes.")] = None,
    trainers: Annotated[int, _cluster("N", "Trainer processes.")] = Settings.trainers,
    pservers: Annotated[int, _cluster("N", "Parameter servers.")] = Settings.pservers,
    mode: Annotated[str, _cluster("NAME", f"{', '.join(MODES)}.")] = Settings.mode,
    staleness: Annotated[int | None, _cluster("N", "In async mode, how far a trainer may get ahead.")] = None,
    geo_steps: Annotated[int, _cluster("N", "In geo mode, the batches between exchanges.")] = Settings.geo_steps,
    wire_dtype: Annotated[str, _cluster("NAME", "float32, or bfloat16 for slow links.")] = Settings.wire_dtype,
    device: Annotated[str, _cluster("NAME", "cpu, or gpu to give each trainer one.")] = Settings.device,
    local: Annotated[bool, _cluster(None, "Run in this process, without Ray.", "--local")] = False,
    address: Annotated[str | None, _cluster("ADDRESS", "A Ray cluster to join. Default: start one here.")] = None,
    checkpoint_dir: Annotated[str | None, _cluster("DIR", "A path or s3://. Default: within the output.")] = None,
    checkpoint_steps: Annotated[int | None, _cluster("N", "Steps between checkpoints. Default: by time.")] = None,
    max_restarts: Annotated[int, _cluster("N", "How often to replace lost processes.")] = Settings.max_restarts,
    stall_seconds: Annotated[float, _cluster("X", "Stop after this long with no step.")] = Settings.stall_seconds,
) -> None:
    """Train a model on your logs, measure it and save it. The same command resumes a run that was cut off."""
    with plain_errors(), notes(), ExitStack() as stack:
        from psfluid.data.generate import generate_click_log
        from psfluid.models.output import REPORT, AlreadyTrainedError
        from psfluid.models.training import train_model

        chosen = {field.name: context.params[field.name] for field in fields(Settings)}
        names = ("ignore", "numeric", "categorical", "lists", "columns")
        chosen.update({flag: ",".join(chosen[flag] or ()) for flag in names})
        settings = Settings(**chosen)
        output = output or str(stack.enter_context(_new_folder()))
        sample, kept_sample = None, Path(output, SAMPLE)
        if not files:
            say(f"No --train files were given, so this trains on a generated click log of {GENERATED_ROWS:,} rows.")
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix="psfluid-")))
            files, sample = [str(scratch / "clicks.tsv")], scratch / SAMPLE
            generate_click_log(files[0], GENERATED_ROWS, seed)
            generate_click_log(sample, SAMPLE_ROWS, seed + 1)
        say(f"Training {model} in {mode} mode {'in this process' if local else 'on Ray'}: {trainers=}, {pservers=}")
        try:
            trained = train_model(files, output, settings, eval_files=eval_files, overwrite=overwrite, progress=True)
        except AlreadyTrainedError as done:
            print(f"Already done: {done}")
            return
        if sample and not kept_sample.exists():
            move(sample, kept_sample)
        run, to_score = trained.summary, [str(kept_sample)] if sample else eval_files or files
        kept = f"kept step {run['best_step']:,} of {run['steps']:,}"
        print(f"Trained on {run['examples']:,} examples in {run['seconds']:.1f} s, and {kept}")
        if trained.evaluation.metrics:
            print(f"{trained.evaluation} of {'the --eval files' if eval_files else 'the training data, held out'}")
        else:
            print("Not measured: no rows were held out. Give --eval files.")
        print(f"Saved the model in {output}, and its report as {Path(output, REPORT)}. To score rows with it:")
        print("  " + shlex.join(["psfluid", "predict", output, *to_score, "--output", "scores.csv"]))


@contextmanager
def _new_folder() -> Iterator[Path]:
    """Claim the first free psfluid-model-N, so that no run beside this one does, and give it up if it stays empty."""
    for folder in (Path(f"psfluid-model-{number}") for number in count(1)):
        with suppress(FileExistsError):
            folder.mkdir()
            break
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()
