"""A click model, trained with fleet from MultiSlot files. It runs as it is under Fluid 1.8 too.

psfluid launch --trainers 2 --pservers 2 examples/fleet_ctr.py --mode async --output model
"""

import argparse
import os
import tempfile

import numpy as np
import paddle.fluid as fluid
from paddle.fluid.incubate.fleet.base import role_maker
from paddle.fluid.incubate.fleet.parameter_server.distribute_transpiler import fleet
from paddle.fluid.incubate.fleet.parameter_server.distribute_transpiler.distributed_strategy import StrategyFactory

SLOTS, IDS_PER_SLOT, DENSE, PARTS, ROWS_PER_PART = 6, 200, 4, 8, 4096
STRATEGIES = {
    "sync": StrategyFactory.create_sync_strategy,
    "half_async": StrategyFactory.create_half_async_strategy,
    "async": StrategyFactory.create_async_strategy,
    "geo": lambda: StrategyFactory.create_geo_strategy(16),
}


def clicks(part):
    """Made-up rows, in which every id and every number sways the chance of a click."""
    truth, random = np.random.RandomState(0), np.random.RandomState(1 + part)
    ids = random.randint(IDS_PER_SLOT, size=(ROWS_PER_PART, SLOTS)) + IDS_PER_SLOT * np.arange(SLOTS)
    dense = random.randn(ROWS_PER_PART, DENSE).astype("float32")
    logits = 0.7 * truth.randn(SLOTS * IDS_PER_SLOT)[ids].sum(1) + 0.5 * dense.dot(truth.randn(DENSE))
    return ids, dense, (random.logistic(size=ROWS_PER_PART) < logits).astype("int64")


def write_part(folder, part):
    path = os.path.join(folder, f"part-{part}")
    with open(path, "w") as file:
        for ids, dense, label in zip(*clicks(part)):  # noqa: B905
            print(SLOTS, *ids, DENSE, *dense, 1, label, file=file)
    return path


def network():
    ids = fluid.data("ids", [None, 1], "int64", lod_level=1)
    dense = fluid.data("dense", [None, DENSE], "float32")
    label = fluid.data("label", [None, 1], "int64")
    rows = fluid.layers.embedding(ids, [SLOTS * IDS_PER_SLOT, 8], is_sparse=True, param_attr="table")
    features = fluid.layers.concat([fluid.layers.sequence_pool(rows, "sum"), dense], axis=1)
    chances = fluid.layers.fc(fluid.layers.fc(features, 32, act="relu"), 2, act="softmax")
    loss = fluid.layers.mean(fluid.layers.cross_entropy(chances, label))
    return [ids, dense, label], chances, loss


def train(exe, inputs, loss, epochs):
    dataset = fluid.DatasetFactory().create_dataset()
    dataset.set_use_var(inputs)
    dataset.set_pipe_command("cat")
    dataset.set_batch_size(64)
    parts = range(fleet.worker_index(), PARTS, fleet.worker_num())
    with tempfile.TemporaryDirectory() as folder:
        dataset.set_filelist([write_part(folder, part) for part in parts])
        for _ in range(epochs):
            exe.train_from_dataset(
                fleet.main_program, dataset, fetch_list=[loss], fetch_info=["loss"], print_period=200
            )


def evaluate(exe, folder):
    """The AUC of the saved model on rows that no trainer has seen."""
    ids, dense, labels = clicks(PARTS)
    ids = fluid.create_lod_tensor(ids.reshape(-1, 1), [[SLOTS] * len(ids)], fluid.CPUPlace())
    with fluid.scope_guard(fluid.Scope()):
        program, _, targets = fluid.io.load_inference_model(folder, exe)
        (chances,) = exe.run(program, {"ids": ids, "dense": dense}, targets, return_numpy=False)
    auc = fluid.metrics.Auc("auc")
    auc.update(np.array(chances), labels)
    return auc.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=STRATEGIES, default="sync")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", default="fleet_ctr_model")
    args = parser.parse_args()

    fleet.init(role_maker.PaddleCloudRoleMaker())
    inputs, chances, loss = network()
    fleet.distributed_optimizer(fluid.optimizer.SGD(0.3), STRATEGIES[args.mode]()).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return

    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fleet.startup_program)
    fleet.init_worker()
    train(exe, inputs, loss, args.epochs)
    if fleet.is_first_worker():
        fleet.save_inference_model(exe, args.output, ["ids", "dense"], [chances])
        print(f"test AUC {evaluate(exe, args.output):.4f}")
    fleet.stop_worker()


if __name__ == "__main__":
    main()
