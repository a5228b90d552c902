"""Paddle 2.6.2: the fleet parameter server (brpc, sparse_embedding), async.

The server has no dense Adagrad, so embed's two dense layers use Adam. Its table is a hash map
that grows as ids arrive. Trainers must use train_from_dataset, so startup includes writing the
batches as text and loading them into memory.
"""

import os

import numpy as np

import harness
import workloads


def build(args):
    """Returns the fleet and the input variables, with the model in the default programs."""
    os.environ.update(
        TRAINING_ROLE="PSERVER" if args.role == "server" else "TRAINER",
        POD_IP="127.0.0.1",
        PADDLE_PSERVERS_IP_PORT_LIST=",".join(args.server_addresses),
        PADDLE_TRAINER_ENDPOINTS=",".join(args.trainer_addresses),
        PADDLE_TRAINERS_NUM=str(args.trainers),
        PADDLE_TRAINER_ID=str(args.index),
        PADDLE_WITH_GLOO="1",
        PADDLE_GLOO_RENDEZVOUS="2",
        PADDLE_GLOO_FS_PATH=os.path.join(args.dir, "gloo"),
    )
    addresses = args.server_addresses if args.role == "server" else args.trainer_addresses
    os.environ["PADDLE_PORT"] = addresses[args.index].split(":")[1]
    import paddle
    from paddle import static
    from paddle.distributed import fleet
    from paddle.nn import functional as F

    paddle.enable_static()
    fleet.init()
    w = workloads.WORKLOADS[args.workload]
    inputs, parts = [], []
    if w.table:
        inputs.append(static.data("ids", [None, 1], "int64", lod_level=1))
        init = paddle.nn.initializer.Uniform(-workloads.TABLE_INIT, workloads.TABLE_INIT)
        rows = static.nn.sparse_embedding(inputs[0], w.table, param_attr=paddle.ParamAttr("table", initializer=init))
        parts.append(paddle.reshape(rows, [-1, workloads.SLOTS * w.table[1]]))
    features = w.layers[0] - sum(part.shape[1] for part in parts)
    if features:
        inputs.append(static.data("x", [None, features], "float32"))
        parts.append(inputs[-1])
    h = paddle.concat(parts, axis=1) if len(parts) > 1 else parts[0]
    for width in w.layers[1:-1]:
        h = static.nn.fc(h, width, activation="relu")
    out = static.nn.fc(h, w.layers[-1])
    inputs.append(static.data("y", [None, 1], "int64" if w.loss == "softmax" else "float32"))
    cost = {"softmax": F.cross_entropy, "logistic": F.binary_cross_entropy_with_logits, "squared": F.mse_loss}[w.loss]
    loss = cost(out, inputs[-1])

    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    if w.optimizer == "adagrad":
        rule = {"name": "StdAdaGradSGDRule", "adagrad": {"learning_rate": w.lr, "initial_range": workloads.TABLE_INIT}}
        strategy.sparse_table_configs = {"table": {"accessor": {"embed_sgd_param": rule, "embedx_sgd_param": rule}}}
    optimizer = {
        "adam": lambda: paddle.optimizer.Adam(w.lr, lazy_mode=True),
        "adagrad": lambda: paddle.optimizer.Adam(1e-3),
        "sgd": lambda: paddle.optimizer.SGD(w.lr),
    }[w.optimizer]()
    fleet.distributed_optimizer(optimizer, strategy).minimize(loss)
    return fleet, inputs, loss


def server(args):
    fleet, _, _ = build(args)
    fleet.init_server()
    fleet.run_server()


def write_slots(path, batches, names):
    """One sample per line; for each input, the number of values and then the values."""
    with open(path, "w") as f:
        for batch in batches:
            arrays = [batch[n] + 1 if n == "ids" else batch[n] for n in names]  # id 0 is dropped
            line = (
                " ".join(str(a.shape[1]) + (" %d" if a.dtype == np.int64 else " %.7g") * a.shape[1] for a in arrays)
                + "\n"
            )
            f.writelines(line % tuple(sample) for sample in np.hstack(arrays).tolist())


def trainer(args):
    fleet, inputs, loss = build(args)
    import paddle

    report = harness.reporter(args, paddle.__version__)
    paddle.static.py_func(lambda value: report(np.array(value).item()), loss, None)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    path = os.path.join(args.dir, f"slots{args.index}")
    write_slots(path, harness.load_batches(args), [v.name for v in inputs])
    dataset = paddle.distributed.InMemoryDataset()
    dataset.init(batch_size=workloads.WORKLOADS[args.workload].batch, thread_num=1, use_var=inputs, pipe_command="cat")
    dataset.set_filelist([path])
    dataset.load_into_memory()
    fleet.init_worker()
    while True:
        executor.train_from_dataset(paddle.static.default_main_program(), dataset)


if __name__ == "__main__":
    parser = harness.parser(__doc__, ["async"], ["ctr", "embed", "tiny"])
    harness.run("paddle_fleet", harness.parse(parser), trainer, server, env={"CPU_NUM": "1", **harness.old_mkl_env()})
