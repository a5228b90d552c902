"""Paddle Fluid 1.8.5: the local Executor, and the parameter server in sync and async mode."""

import harness
import workloads


def build(fluid, args, id_shape=(None, 1)):
    """Returns the loss and the optimizer, with the model in the default programs."""
    layers = fluid.layers
    w = workloads.WORKLOADS[args.workload]
    sequences = args.workload == "lstm"
    parts = []
    if w.table:
        # One lookup for all slots. With is_sparse, trainers prefetch rows and hold no table.
        ids = fluid.data("ids", list(id_shape), "int64", lod_level=int(sequences))
        init = fluid.initializer.Uniform(-workloads.TABLE_INIT, workloads.TABLE_INIT)
        rows = layers.embedding(ids, w.table, is_sparse=True, param_attr=fluid.ParamAttr("table", initializer=init))
        if sequences:
            gates = 4 * workloads.LSTM_HIDDEN
            states, _ = layers.dynamic_lstm(layers.fc(rows, gates, bias_attr=False), gates, use_peepholes=False)
            parts.append(layers.sequence_pool(states, "max"))
        else:
            parts.append(layers.reshape(rows, [-1, workloads.SLOTS * w.table[1]]))
    features = w.layers[0] - sum(part.shape[1] for part in parts)
    if features:
        parts.append(fluid.data("x", [None, features], "float32"))
    h = layers.concat(parts, axis=1) if len(parts) > 1 else parts[0]
    for width in w.layers[1:-1]:
        h = layers.fc(h, width, act="relu")
    out = layers.fc(h, w.layers[-1])
    y = fluid.data("y", [None, 1], "int64" if w.loss == "softmax" else "float32")
    cost = {
        "softmax": layers.softmax_with_cross_entropy,
        "logistic": layers.sigmoid_cross_entropy_with_logits,
        "squared": layers.square_error_cost,
    }[w.loss]
    optimizer = {
        "adam": lambda: fluid.optimizer.Adam(w.lr, lazy_mode=True),
        "adagrad": lambda: fluid.optimizer.Adagrad(w.lr, epsilon=workloads.ADAGRAD_EPS),
        "momentum": lambda: fluid.optimizer.Momentum(w.lr, workloads.MOMENTUM),
        "sgd": lambda: fluid.optimizer.SGD(w.lr),
    }[w.optimizer]()
    return layers.mean(cost(out, y)), optimizer


def to_feed(fluid, batch):
    feed = {}
    for name in set(batch) - {"lengths"}:
        feed[name] = fluid.LoDTensor()
        feed[name].set(batch[name].reshape(-1, 1) if name == "ids" else batch[name], fluid.CPUPlace())
    if "lengths" in batch:
        feed["ids"].set_recursive_sequence_lengths([batch["lengths"].tolist()])
    return feed


def transpile(args, loss, optimizer):
    from paddle import fluid

    optimizer.minimize(loss)
    config = fluid.DistributeTranspilerConfig()
    config.sync_mode = args.mode == "sync"
    config.wait_port = False
    transpiler = fluid.DistributeTranspiler(config)
    transpiler.transpile(
        args.index, pservers=",".join(args.server_addresses), trainers=args.trainers, sync_mode=config.sync_mode
    )
    return transpiler


def init_fleet(args, loss, optimizer):
    from paddle.fluid.incubate.fleet.base.role_maker import Role, UserDefinedRoleMaker
    from paddle.fluid.incubate.fleet.parameter_server.distribute_transpiler import distributed_strategy, fleet

    role = Role.SERVER if args.role == "server" else Role.WORKER
    fleet.init(UserDefinedRoleMaker(args.index, role, args.trainers, args.server_addresses))
    if args.mode == "sync":
        strategy = distributed_strategy.SyncStrategy()
    else:
        strategy = distributed_strategy.AsyncStrategy()
        strategy.set_trainer_runtime_config(
            {
                "communicator_max_merge_var_num": args.merge,
                "communicator_send_queue_size": args.merge,
                "communicator_min_send_grad_num_before_recv": args.merge,
            }
        )
    strategy.get_program_config().wait_port = False
    fleet.distributed_optimizer(optimizer, strategy).minimize(loss)
    return fleet


def server(args):
    from paddle import fluid

    if args.api == "fleet":
        fleet = init_fleet(args, *build(fluid, args))
        fleet.init_server()
        fleet.run_server()
    else:
        transpiler = transpile(args, *build(fluid, args))
        main, startup = transpiler.get_pserver_programs(args.server_addresses[args.index])
        executor = fluid.Executor(fluid.CPUPlace())
        executor.run(startup)
        executor.run(main)


def trainer(args):
    import paddle
    from paddle import fluid

    loss, optimizer = build(fluid, args)
    executor = fluid.Executor(fluid.CPUPlace())
    program = fluid.default_main_program()
    if args.mode == "local":
        optimizer.minimize(loss)
        executor.run(fluid.default_startup_program())
    elif args.api == "fleet":
        fleet = init_fleet(args, loss, optimizer)
        harness.wait_for_servers(args)
        executor.run(fleet.startup_program)
        fleet.init_worker()
        program = fleet.main_program
    else:
        program = transpile(args, loss, optimizer).get_trainer_program(wait_port=False)
        harness.wait_for_servers(args)
        executor.run(fluid.default_startup_program())
    if args.compiled:
        strategy, execution = fluid.BuildStrategy(), fluid.ExecutionStrategy()
        strategy.fuse_elewise_add_act_ops = True
        execution.num_threads = 1
        program = fluid.CompiledProgram(program).with_data_parallel(loss.name, strategy, execution)
    fetch = [loss.name]

    def step(feed):
        return float(executor.run(program, feed, fetch, use_program_cache=True)[0])

    feeds = [to_feed(fluid, batch) for batch in harness.load_batches(args)]
    harness.train(args, paddle.__version__, step, feeds)


if __name__ == "__main__":
    parser = harness.parser(__doc__, ["local", "sync", "async"])
    parser.add_argument(
        "--api",
        choices=["transpiler", "fleet"],
        help="send and receive inside the step, or through fleet's communicator",
    )
    parser.add_argument("--compiled", type=int, choices=[0, 1], help="use a CompiledProgram")
    parser.add_argument(
        "--merge", type=int, default=1, help="fleet async: gradients that the communicator may merge in one send"
    )
    args = harness.parse(parser, {"ctr": 2, "mlp": 2, "lstm": 2})
    if args.api is None:
        args.api = "fleet" if args.mode == "async" and args.workload != "ctr" else "transpiler"
    if args.compiled is None:
        args.compiled = args.mode == "local" and args.workload != "tiny"
    harness.run(
        "fluid18",
        args,
        trainer,
        server,
        env={"CPU_NUM": "1", "FLAGS_paddle_num_threads": str(args.threads), **harness.old_mkl_env()},
    )
