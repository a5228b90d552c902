"""Timings through Fluid's own interface, which run as they are under Fluid 1.8.5 and under `psfluid run`.

`fluid_probes.py NAME ARG...` calls the probe of that name, and prints what it measured as one line of JSON.
"""

import contextlib
import json
import os
import sys
import tempfile
import time

import numpy as np
import paddle.fluid as fluid

layers = fluid.layers
OURS = "psfluid" in sys.modules
SLOTS, NUMBERS, ROWS, DIM = 26, 13, 500_000, 12
CLUSTER_BATCH, CLUSTER_STEPS = 256, 32


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def pace(function, at_least=0.2):
    """The median seconds of a call, after one that compiles."""
    function()
    times = [seconds(function)]
    while sum(times) < at_least or len(times) < 3:
        times.append(seconds(function))
    return float(np.median(times))


def started():
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(fluid.default_startup_program())
    return executor


def stack(x, depth):
    """Two parameters for every three operators."""
    for _ in range(depth):
        x = layers.fc(x, 8, act="tanh")
    return x


def branches(x, width):
    """One value that all layers read, a term of the loss for each, and one operator that reads them all."""
    return layers.concat([layers.mean(layers.fc(x, 2)) for _ in range(width)])


def program_stages(shape, size, folder):
    """All that is done to a Program, in order, starting from empty default ones."""
    main, feed, made = fluid.default_main_program(), {"x": np.ones((4, 8), "float32")}, {}
    optimizer = fluid.optimizer.Adam(1e-3, grad_clip=fluid.clip.GradientClipByGlobalNorm(1.0))
    executor = fluid.Executor(fluid.CPUPlace())

    def step():
        executor.run(main, feed, [made["loss"]], use_program_cache=True)

    stages = {
        "build": lambda: made.update(loss=layers.mean(globals()[shape](fluid.data("x", [None, 8]), size))),
        "minimize": lambda: optimizer.minimize(made["loss"]),
        "clone": main.clone,
        "clone for testing": lambda: main.clone(for_test=True),
        "serialize and parse": lambda: fluid.Program.parse_from_string(main.desc.serialize_to_string()),
        "run the startup Program": started,
        "compile, and first step": step,
        "second step": step,
        "prune and save": lambda: fluid.io.save_inference_model(folder, ["x"], [made["loss"]], executor),
        "load": lambda: fluid.io.load_inference_model(folder, executor),
    }
    if OURS:
        stages["split, and a step on 2 trainers"] = lambda: fluid.train(made["loss"], lambda *_: [feed], local=True)
    return stages


def program(shape, size):
    """Milliseconds for each stage, and how many operators the minimized Program has."""
    for each in (2, int(size)):  # the first loads the kernels
        with fluid.program_guard(fluid.Program(), fluid.Program()), tempfile.TemporaryDirectory() as folder:
            times = {name: 1e3 * seconds(stage) for name, stage in program_stages(shape, each, folder).items()}
            operators = len(fluid.default_main_program().global_block().ops)
    return {"(operators)": f"{operators:,}", **times}


def click_network(rows=ROWS, pooled=False):
    """A variable and a lookup for each slot, all in one table. Returns the inputs and the loss."""
    slots = [fluid.data(f"slot{i}", [None, 1], "int64", lod_level=1) for i in range(SLOTS)]
    numbers, label = fluid.data("numbers", [None, NUMBERS]), fluid.data("label", [None, 1], "int64")
    table = fluid.ParamAttr("table", fluid.initializer.Uniform(-0.05, 0.05))
    vectors = [layers.embedding(slot, [rows, DIM], is_sparse=True, param_attr=table) for slot in slots]
    vectors = [layers.sequence_pool(vector, "sum") for vector in vectors] if pooled else vectors
    chances = layers.fc(layers.fc(layers.concat([*vectors, numbers], axis=1), 96, act="relu"), 2, act="softmax")
    return [*slots, numbers, label], layers.mean(layers.cross_entropy(chances, label))


def click_optimizer():
    return fluid.optimizer.Adam(1e-3, lazy_mode=True)


def click_ids(random, slot, count):
    return (random.zipf(1.2, (count, 1)) * 7919 + slot) % ROWS


def click_samples(count, seed=0):
    """Lists of Python's numbers, as a reader that parses text gives."""
    random = np.random.RandomState(seed)
    slots = [click_ids(random, slot, count) for slot in range(SLOTS)]
    return list(zip(*(field.tolist() for field in [*slots, random.rand(count, NUMBERS).round(3), slots[0] % 2])))


def click_feeds(batch, count, seed=0, longest=1):
    """Batches in which each slot has from one to `longest` ids."""
    random = np.random.RandomState(seed)

    def slot(number):
        lengths = random.randint(1, longest + 1, batch)
        return fluid.create_lod_tensor(click_ids(random, number, lengths.sum()), [lengths.tolist()], fluid.CPUPlace())

    def feed():
        slots = {f"slot{number}": slot(number) for number in range(SLOTS)}
        numbers = random.rand(batch, NUMBERS).astype("float32")
        return {**slots, "numbers": numbers, "label": (numbers[:, :1] > 0.5).astype("int64")}

    return [feed() for _ in range(count)]


@contextlib.contextmanager
def multislot_file(samples):
    with tempfile.NamedTemporaryFile("w") as file:
        for sample in samples:
            print(*(value for field in sample for value in (len(field), *field)), file=file)
        file.flush()
        yield file.name


def dataset(kind, path, inputs, batch):
    made = fluid.DatasetFactory().create_dataset(kind)
    made.set_use_var(inputs)
    made.set_batch_size(batch)
    made.set_pipe_command("cat")
    made.set_filelist([path])
    return made


def batches(kind):
    """Examples a second at each batch size, from feeds that are ready."""
    _, loss = click_network(None if kind == "hashed" else ROWS, kind == "pooled")
    click_optimizer().minimize(loss)
    executor, rates = started(), {}
    for batch in (32, 256, 2048, 16384):
        feeds = click_feeds(batch, max(1, 1024 // batch), longest=3 if kind == "pooled" else 1)
        each = pace(lambda feeds=feeds: [executor.run(None, feed, [loss], use_program_cache=True) for feed in feeds])
        rates[f"batch {batch:,}"] = batch * len(feeds) / each
    return rates


def feeding(batch):
    """Examples a second through each way to feed the click network."""
    (inputs, loss), batch, place = click_network(), int(batch), fluid.CPUPlace()
    click_optimizer().minimize(loss)
    executor, feeder, samples = started(), fluid.DataFeeder(inputs, place), click_samples(4096)
    lists = [samples[start : start + batch] for start in range(0, len(samples), batch)]
    loader = fluid.io.DataLoader.from_generator(inputs, capacity=8)
    loader.set_sample_generator(lambda: iter(samples), batch, places=[place])

    def run(feeds):
        for feed in feeds:
            executor.run(None, feed[0] if isinstance(feed, list) else feed, [loss], use_program_cache=True)

    def shuffled(memory):
        memory.local_shuffle()
        executor.train_from_dataset(fluid.default_main_program(), memory)

    with multislot_file(samples) as path:
        queue, memory = (dataset(kind, path, inputs, batch) for kind in ("QueueDataset", "InMemoryDataset"))
        memory.load_into_memory()
        ready = [feeder.feed(each) for each in lists]
        ways = {
            "ready feeds": lambda: run(ready),
            "DataFeeder": lambda: run(map(feeder.feed, lists)),
            "DataLoader": lambda: run(loader()),
            "QueueDataset": lambda: executor.train_from_dataset(fluid.default_main_program(), queue),
            "InMemoryDataset": lambda: shuffled(memory),
        }
        return {name: len(samples) / pace(way) for name, way in ways.items()}


def saving(rows):
    """Milliseconds to save, load and predict with the click network, whose table has that many rows."""
    inputs, loss = click_network(int(rows))
    main, names = fluid.default_main_program(), [var.name for var in inputs]
    click_optimizer().minimize(loss)
    executor, loaded = started(), []
    one = fluid.DataFeeder(inputs, fluid.CPUPlace()).feed([[[7]] * SLOTS + [[0.5] * NUMBERS, [1]]])
    with tempfile.TemporaryDirectory() as folder:
        state, whole, model = (os.path.join(folder, name) for name in ("state", "whole", "model"))
        stages = {
            "save_persistables": lambda: fluid.io.save_persistables(executor, state),
            "load_persistables": lambda: fluid.io.load_persistables(executor, state),
            "fluid.save": lambda: fluid.save(main, whole),
            "fluid.load": lambda: fluid.load(main, whole, executor),
            "save_inference_model": lambda: fluid.io.save_inference_model(model, names, [loss], executor),
            "load_inference_model": lambda: loaded.append(fluid.io.load_inference_model(model, executor)),
            "predict one row": lambda: executor.run(loaded[-1][0], one, loaded[-1][2], use_program_cache=True),
        }
        return {name: 1e3 * pace(stage, 0.05) for name, stage in stages.items()}


def transpiled():
    """A role of a synchronous cluster, whose trainers call `run`. Returns a trainer's examples a second."""
    (_, loss), rank, place = click_network(), int(os.environ["PADDLE_TRAINER_ID"]), fluid.CPUPlace()
    click_optimizer().minimize(loss)
    transpiler, servers = fluid.DistributeTranspiler(), os.environ["PADDLE_PSERVER_ENDPOINTS"]
    transpiler.transpile(rank, pservers=servers, trainers=int(os.environ["PADDLE_TRAINERS_NUM"]))
    if os.environ["TRAINING_ROLE"] == "PSERVER":
        for each in reversed(transpiler.get_pserver_programs(os.environ["PADDLE_CURRENT_ENDPOINT"])):
            fluid.Executor(place).run(each)
        return None
    main, feeds = transpiler.get_trainer_program(), click_feeds(CLUSTER_BATCH, CLUSTER_STEPS, rank)
    executor = started()
    rate = cluster_rate(lambda: [executor.run(main, feed, [loss], use_program_cache=True) for feed in feeds])
    executor.close()
    return rate


def with_fleet():
    """A role of an asynchronous cluster, whose trainers read a Dataset. Returns a trainer's examples a second."""
    from paddle.fluid.incubate.fleet.base.role_maker import PaddleCloudRoleMaker
    from paddle.fluid.incubate.fleet.parameter_server.distribute_transpiler import distributed_strategy, fleet

    fleet.init(PaddleCloudRoleMaker())
    inputs, loss = click_network()
    fleet.distributed_optimizer(click_optimizer(), distributed_strategy.AsyncStrategy()).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return None
    executor = fluid.Executor(fluid.CPUPlace())
    with multislot_file(click_samples(CLUSTER_BATCH * CLUSTER_STEPS, fleet.worker_index())) as path:
        queue = dataset("QueueDataset", path, inputs, CLUSTER_BATCH)
        executor.run(fleet.startup_program)
        fleet.init_worker()
        rate = cluster_rate(lambda: executor.train_from_dataset(fleet.main_program, queue))
    fleet.stop_worker()
    return rate


def cluster_rate(epoch):
    """Of three epochs after the first. Every trainer must make as many."""
    epoch()
    return 3 * CLUSTER_BATCH * CLUSTER_STEPS / sum(seconds(epoch) for _ in range(3))


if __name__ == "__main__":
    print("measured", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
