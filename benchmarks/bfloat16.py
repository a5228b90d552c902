"""What bfloat16 on the wire does to the bytes of a step and to the AUC on a sample of Criteo's log, in Markdown.

DATA holds criteo/{train,test}.tsv.gz. Each seed trains for one epoch with either dtype, and the test file is scored.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from psfluid.models.settings import Settings
from psfluid.models.training import train_model
from psfluid.ps.rounding import WIRE_DTYPES


def measure(data, settings):
    """The bytes of tensors that servers receive and send in a step, and the AUC and log loss on the test file."""
    reports = []
    with tempfile.TemporaryDirectory() as folder:
        trained = train_model(data / "criteo/train.tsv.gz", folder, settings, progress=reports.append)
        metrics = trained.model.evaluate(data / "criteo/test.tsv.gz").metrics
    traffic, steps = reports[-1].traffic, len(trained.result.losses)
    return traffic["received"] / steps, traffic["sent"] / steps, metrics["auc"], metrics["log_loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--model", default=Settings.model)
    parser.add_argument("--mode", default=Settings.mode)
    args = parser.parse_args()
    print("| Wire | To servers, kB a step | From servers | AUC | Largest change of a seed's AUC | Log loss |")
    print("| --- " * 6 + "|")
    exact = None
    for dtype in WIRE_DTYPES:
        flags = {"mode": args.mode, "wire_dtype": dtype, "hold_out": 0, "local": True}
        found = [measure(args.data, Settings(args.model, seed=seed, **flags)) for seed in range(1, args.seeds + 1)]
        received, sent, auc, log_loss = np.transpose(found)
        change = "" if exact is None else f"{max(auc - exact, key=abs):+.5f}"
        exact = auc if exact is None else exact
        print(
            f"| `{dtype}` | {received.mean() / 1e3:,.0f} | {sent.mean() / 1e3:,.0f} |",
            f"{auc.mean():.4f} ({auc.min():.4f} to {auc.max():.4f}) | {change} | {log_loss.mean():.4f} |",
            flush=True,
        )
