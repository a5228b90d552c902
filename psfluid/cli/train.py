"""`psfluid train`: from click logs to a saved model."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from shutil import move
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option
from typer.core import TyperCommand

from psfluid.cli.messages import plain_errors, say
from psfluid.models.networks import NETWORKS
from psfluid.models.settings import Settings
from psfluid.ps.job import MODES

if TYPE_CHECKING:
    from psfluid.models.model import Evaluation

GENERATED_ROWS = 100_000
SAMPLE, SAMPLE_ROWS = "sample.tsv", 1_000

_CLUSTER = "Cluster"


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


def train(
    files: Annotated[
        list[Path] | None, Option("--train", metavar="FILE...", help="Click logs. Default: a generated one.")
    ] = None,
    eval_files: Annotated[
        list[Path] | None, Option("--eval", metavar="FILE...", help="Logs to measure on. Default: held-out rows.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="Where to save the model. Default: a new psfluid-model-N.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the model in DIR if the run succeeds.")] = False,
    model: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(NETWORKS)}.")] = Settings.model,
    epochs: Annotated[int, Option(help="Passes over the data.")] = Settings.epochs,
    batch_size: Annotated[int | None, Option(help="Rows for each trainer and step. Default: by data size.")] = None,
    lr: Annotated[float, Option(help="Learning rate.")] = Settings.lr,
    seed: Annotated[int, Option(help="Decides starting values, shuffling and held-out rows.")] = Settings.seed,
    trainers: Annotated[int, Option(help="Trainer processes.", rich_help_panel=_CLUSTER)] = Settings.trainers,
    pservers: Annotated[int, Option(help="Parameter servers.", rich_help_panel=_CLUSTER)] = Settings.pservers,
    mode: Annotated[
        str, Option(metavar="NAME", help=f"One of {', '.join(MODES)}.", rich_help_panel=_CLUSTER)
    ] = Settings.mode,
    device: Annotated[
        str, Option(metavar="NAME", help="cpu, or gpu to give each trainer one.", rich_help_panel=_CLUSTER)
    ] = Settings.device,
    local: Annotated[
        bool, Option("--local", help="Run in this process, without Ray.", rich_help_panel=_CLUSTER)
    ] = False,
    address: Annotated[
        str | None, Option(help="A Ray cluster to join. Default: start one here.", rich_help_panel=_CLUSTER)
    ] = None,
) -> None:
    """Train a click model on logs in Criteo's format, measure it and save it."""
    with plain_errors(), ExitStack() as stack:
        from psfluid.data.generate import generate_click_log
        from psfluid.models.training import train_model

        settings = Settings(model, trainers, pservers, mode, epochs, batch_size, lr, seed, local, address, device)
        output = output or stack.enter_context(_new_folder())
        sample = None
        if not files:
            say(f"No --train files were given, so this trains on a generated click log of {GENERATED_ROWS:,} rows.")
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix="psfluid-")))
            files, sample = [scratch / "clicks.tsv"], scratch / SAMPLE
            generate_click_log(files[0], GENERATED_ROWS, seed)
            generate_click_log(sample, SAMPLE_ROWS, seed + 1)
        say(f"Training {model} in {mode} mode {'in this process' if local else 'on Ray'}: {trainers=}, {pservers=}")
        trained = train_model(files, output, settings, eval_files=eval_files, overwrite=overwrite, progress=True)
        if sample and not (output / SAMPLE).exists():
            move(sample, output / SAMPLE)
        to_score = [output / SAMPLE] if sample else eval_files or files
        print(f"Trained on {trained.result.examples:,} examples in {trained.result.seconds:.1f} s")
        print(_describe(trained.evaluation, "the --eval files" if eval_files else "the training data, held out"))
        print(f"Saved the model in {output}. To score rows with it:")
        print("  " + shlex.join(["psfluid", "predict", *map(str, [output, *to_score]), "--output", "scores.csv"]))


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


def _describe(evaluation: Evaluation, origin: str) -> str:
    if not evaluation.rows:
        return "Not measured: there were too few rows to hold any out. Give --eval files."
    auc = "undefined (all labels are the same)" if math.isnan(evaluation.auc) else f"{evaluation.auc:.4f}"
    return f"AUC {auc}, log loss {evaluation.log_loss:.4f}, on {evaluation.rows:,} rows of {origin}"
