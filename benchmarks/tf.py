"""TensorFlow: one process, or between-graph parameter-server training, sync or async."""

import harness
import workloads


def setup(args):
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(args.threads)
    tf.config.threading.set_inter_op_parallelism_threads(args.inter)
    return tf


def make_optimizer(w):
    """The v1 optimizers, which call the fused kernels. Sparse gradients arrive without repeats."""
    import tensorflow as tf

    train = tf.compat.v1.train

    class Adagrad(train.AdagradOptimizer):
        def _resource_apply_sparse_duplicate_indices(self, grad, var, indices):
            return self._resource_apply_sparse(grad, var, indices)

    class LazyAdam(train.AdamOptimizer):
        """TensorFlow's own Adam decays the moments of every row of the table on every step."""

        def _resource_apply_sparse_duplicate_indices(self, grad, var, indices):
            beta1, beta2 = workloads.ADAM_BETAS
            power1, power2 = self._get_beta_accumulators()
            m, v = self.get_slot(var, "m"), self.get_slot(var, "v")
            mean = beta1 * m.sparse_read(indices) + (1 - beta1) * grad
            square = beta2 * v.sparse_read(indices) + (1 - beta2) * tf.square(grad)
            rate = w.lr * tf.sqrt(1 - power2) / (1 - power1)
            change = rate * mean / (tf.sqrt(square) + workloads.ADAM_EPS)
            ops = tf.raw_ops
            return tf.group(
                ops.ResourceScatterUpdate(resource=m.handle, indices=indices, updates=mean),
                ops.ResourceScatterUpdate(resource=v.handle, indices=indices, updates=square),
                ops.ResourceScatterSub(resource=var.handle, indices=indices, updates=change),
            )

    return {
        "adam": lambda: LazyAdam(w.lr),
        "adagrad": lambda: Adagrad(w.lr, initial_accumulator_value=workloads.ADAGRAD_EPS**2),
        "momentum": lambda: train.MomentumOptimizer(w.lr, workloads.MOMENTUM),
        "sgd": lambda: train.GradientDescentOptimizer(w.lr),
    }[w.optimizer]()


def make_model(args):
    """Creates the variables. Returns a function: batch -> (loss, gradient and variable pairs)."""
    import tensorflow as tf

    w = workloads.WORKLOADS[args.workload]
    shapes = list(zip(w.layers, w.layers[1:]))
    if args.workload == "lstm":
        shapes.append((w.table[1] + workloads.LSTM_HIDDEN, 4 * workloads.LSTM_HIDDEN))
    variables = []
    for shape in shapes:
        limit = (6 / sum(shape)) ** 0.5
        variables += [tf.Variable(tf.random.uniform(shape, -limit, limit)), tf.Variable(tf.zeros(shape[1]))]
    if w.table:
        table = tf.Variable(tf.random.uniform(w.table, -workloads.TABLE_INIT, workloads.TABLE_INIT))

    def pooled_lstm(rows, mask, kernel, bias):
        """Faster than the BlockLSTM kernel, because one product covers all the inputs."""

        def cell(state, gates):
            i, f, g, o = tf.split(gates + state[0] @ recurrent, 4, 1)
            c = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(g)
            return tf.sigmoid(o) * tf.tanh(c), c

        recurrent = kernel[w.table[1] :]
        gates = tf.nn.bias_add(rows @ kernel[: w.table[1]], bias)
        gates = tf.reshape(gates, [-1, mask.shape[1], 4 * workloads.LSTM_HIDDEN])
        zero = tf.zeros([mask.shape[1], workloads.LSTM_HIDDEN])
        return tf.reduce_max(tf.scan(cell, gates, (zero, zero))[0] + mask, 0)

    def forward(weights, rows, batch):
        parts = [batch["x"]] if "x" in batch else []
        if "mask" in batch:
            parts = [pooled_lstm(rows, batch["mask"], *weights[-2:])]
        elif w.table:
            parts.insert(0, tf.reshape(rows, [w.batch, -1]))
        h = tf.concat(parts, 1)
        for i in range(len(w.layers) - 1):
            h = tf.nn.bias_add((tf.nn.relu(h) if i else h) @ weights[2 * i], weights[2 * i + 1])
        y = batch["y"]
        if w.loss == "softmax":
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y[:, 0], h))
        if w.loss == "logistic":
            return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, h))
        return tf.reduce_mean(tf.square(h - y))

    def backward(weights, rows, batch):
        sources = weights + ([rows] if w.table else [])
        with tf.GradientTape() as tape:
            tape.watch(sources)
            loss = forward(weights, rows, batch)
        return loss, tape.gradient(loss, sources)

    def backward_by_block(weights, rows, batch):
        masks = batch["masks"]
        blocks = zip(
            tf.split(rows, tf.stack([tf.size(mask) for mask in masks])), masks, tf.split(batch["y"], len(masks))
        )
        losses, grads = zip(*(backward(weights, x, {"mask": m, "y": y}) for x, m, y in blocks))
        *dense, sparse = zip(*grads)
        totals = [tf.add_n(g) for g in dense] + [tf.concat(sparse, 0)]
        return tf.reduce_mean(losses), [total / len(masks) for total in totals]

    def gradients(batch):
        rows = None
        if w.table:  # only distinct rows travel, in both directions
            ids, positions = tf.unique(tf.reshape(batch["ids"], [-1]))
            with tf.compat.v1.colocate_with(table):
                rows = tf.raw_ops.ResourceGather(resource=table.handle, indices=ids, dtype=tf.float32)
            rows = tf.gather(rows, positions)
        differentiate = backward_by_block if "masks" in batch else backward
        loss, grads = differentiate([v.value() for v in variables], rows, batch)
        pairs = list(zip(grads, variables))
        if w.table:
            summed = tf.math.unsorted_segment_sum(grads[-1], positions, tf.size(ids))
            pairs.append((tf.IndexedSlices(summed, ids, tf.constant(w.table, tf.int64)), table))
        return loss, pairs

    return gradients


def load_batches(args):
    """Returns the batches and their tensor specs."""
    import tensorflow as tf

    batches = harness.load_batches(args)
    if args.workload != "lstm":
        return batches, {k: tf.TensorSpec(v.shape, v.dtype) for k, v in batches[0].items()}
    batches = [workloads.padded(batch, args.groups) for batch in batches]
    mask = tf.TensorSpec([None, len(batches[0]["y"]) // args.groups, 1])
    return batches, {
        "ids": tf.TensorSpec([None], tf.int64),
        "y": tf.TensorSpec([None, 1], tf.int64),
        "masks": [mask] * args.groups,
    }


def function_trainer(args):
    tf = setup(args)
    gradients = make_model(args)
    optimizer = make_optimizer(workloads.WORKLOADS[args.workload])
    batches, specs = load_batches(args)

    @tf.function
    def step(*tensors):
        loss, pairs = gradients(tf.nest.pack_sequence_as(specs, tensors))
        optimizer.apply_gradients(pairs)
        return loss

    step = step.get_concrete_function(*tf.nest.flatten(specs))
    batches = [[tf.constant(array) for array in tf.nest.flatten(batch)] for batch in batches]
    harness.train(args, tf.__version__, lambda batch: float(step(*batch)), batches)


def session_config(args):
    import tensorflow as tf

    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=args.threads, inter_op_parallelism_threads=args.inter
    )
    if args.role == "trainer" and args.mode != "local":
        config.device_filters.extend(["/job:ps", f"/job:worker/task:{args.index}"])
    return config


def start_server(args, job):
    import tensorflow as tf

    cluster = {"ps": args.server_addresses, "worker": args.trainer_addresses}
    return tf.distribute.Server(cluster, job, args.index, config=session_config(args))


def server(args):
    setup(args)
    start_server(args, "ps").join()


def graph_trainer(args):
    tf = setup(args)
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    v1 = tf.compat.v1
    v1.disable_eager_execution()
    chief, master, device, hooks = args.index == 0, "", None, []
    if args.mode != "local":
        master = start_server(args, "worker").target
        device = v1.train.replica_device_setter(args.pservers, worker_device=f"/job:worker/task:{args.index}")
    batches, specs = load_batches(args)
    with v1.device(device):
        inputs = tf.nest.map_structure(lambda s: v1.placeholder(s.dtype, s.shape), specs)
        loss, pairs = make_model(args)(inputs)
        optimizer = make_optimizer(workloads.WORKLOADS[args.workload])
        if args.mode == "sync":
            optimizer = v1.train.SyncReplicasOptimizer(optimizer, args.trainers, args.trainers)
            update = optimizer.apply_gradients(pairs, v1.train.get_or_create_global_step())
            hooks.append(optimizer.make_session_run_hook(chief, num_tokens=0))
        else:
            update = optimizer.apply_gradients(pairs)
    harness.wait_for_servers(args)
    scaffold = v1.train.Scaffold(ready_for_local_init_op=getattr(optimizer, "ready_for_local_init_op", None))
    for hook in hooks:
        hook.begin()
    scaffold.finalize()
    # What MonitoredTrainingSession does, without its 30 s polls and its cost on every step.
    manager = v1.train.SessionManager(
        scaffold.local_init_op, scaffold.ready_op, scaffold.ready_for_local_init_op, recovery_wait_secs=0.1
    )
    if chief:
        session = manager.prepare_session(master, scaffold.init_op, config=session_config(args))
    else:
        session = manager.wait_for_session(master, config=session_config(args))
    for hook in hooks:
        hook.after_create_session(session, tf.train.Coordinator())
    step = session._make_callable_from_options(
        CallableOptions(  # the path that Keras 2 used
            feed=[t.name for t in tf.nest.flatten(inputs)], fetch=[loss.name], target=[update.name]
        )
    )
    batches = [tf.nest.flatten(batch) for batch in batches]
    harness.train(args, tf.__version__, lambda batch: float(step(*batch)[0]), batches)


if __name__ == "__main__":
    parser = harness.parser(__doc__, ["local", "sync", "async"])
    parser.add_argument(
        "--api",
        choices=["session", "function"],
        default="session",
        help="local mode only; the parameter server always uses a session",
    )
    parser.add_argument("--inter", type=int, default=1, help="inter-op threads")
    parser.add_argument("--groups", type=int, default=4, help="lstm: padded blocks per batch")
    args = harness.parse(parser, {"ctr": 2, "embed": 2, "mlp": 2})
    eager = args.mode == "local" and args.api == "function"
    harness.run("tf", args, function_trainer if eager else graph_trainer, server)
