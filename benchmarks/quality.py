"""Every ready model on samples of Criteo's and Avazu's logs, with default settings, as a Markdown table.

DATA holds criteo/{train,test}.tsv.gz and avazu/{train,test}.csv. The test files are only scored.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from psfluid.models.networks import NETWORKS
from psfluid.models.settings import Settings
from psfluid.models.training import train_model

DATA_SETS = {"Criteo": ("criteo/{}.tsv.gz", {}), "Avazu": ("avazu/{}.csv", {"label": "click", "ignore": "id"})}


def cells(data, model, files, flags, seeds):
    """The AUC with its range, and the log loss."""
    found = []
    for seed in range(1, seeds + 1):
        with tempfile.TemporaryDirectory() as folder:
            trained = train_model(data / files.format("train"), folder, Settings(model, seed=seed, local=True, **flags))
            metrics = trained.model.evaluate(data / files.format("test")).metrics
        found.append((metrics["auc"], metrics["log_loss"]))
    auc, log_loss = np.transpose(found)
    return f"{auc.mean():.4f} ({auc.min():.4f} to {auc.max():.4f}) | {log_loss.mean():.4f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--models", nargs="+", default=list(NETWORKS))
    args = parser.parse_args()
    print("| Model |", *(f"{name} AUC | Log loss |" for name in DATA_SETS))
    print("| --- " * (1 + 2 * len(DATA_SETS)) + "|")
    for model in args.models:
        row = " | ".join(cells(args.data, model, *data_set, args.seeds) for data_set in DATA_SETS.values())
        print(f"| `{model}` | {row} |", flush=True)
