"""Saving, loading, readers and datasets. Each case starts in an empty working directory."""

import hashlib
import os

import numpy as np
from kit import FIXTURES, case, floats, fresh, ints, lod_tensor, raises, read, rng, start, unpack, weights, words


def regression(fluid, train=True):
    """The same network as fixtures/adam_checkpoint."""
    L = fluid.layers
    out = L.fc(L.fc(L.data("x", [4]), 3, act="tanh"), 1)
    loss = L.mean(L.square_error_cost(out, L.data("y", [1])))
    if train:
        fluid.optimizer.Adam(L.exponential_decay(0.1, 2, 0.5)).minimize(loss)
    return out, loss


def train(exe, loss, steps):
    return np.concatenate(
        [exe.run(feed={"x": floats(f"x{s}", 5, 4), "y": floats(f"y{s}", 5, 1)}, fetch_list=[loss])[0] for s in steps]
    )


def digest(path):
    with open(path, "rb") as source:
        return hashlib.sha256(source.read()).hexdigest()[:16]


def resumes(name, save, load):
    def function(fluid):
        _, loss = regression(fluid)
        exe = start(fluid)
        train(exe, loss, range(3))
        save(fluid, exe)
        with fresh(fluid):
            _, loss = regression(fluid)
            exe = start(fluid)
            load(fluid, exe)
            return {"files": sorted(os.listdir("saved")), "resumed": train(exe, loss, range(3, 6))}

    case(function, name)


resumes("params_round_trip", lambda f, e: f.io.save_params(e, "saved"), lambda f, e: f.io.load_params(e, "saved"))
resumes(
    "persistables_round_trip",
    lambda f, e: f.io.save_persistables(e, "saved", f.default_main_program()),
    lambda f, e: f.io.load_persistables(e, "saved", f.default_main_program()),
)
resumes(
    "persistables_in_one_file",
    lambda f, e: f.io.save_persistables(e, "saved", filename="all"),
    lambda f, e: f.io.load_persistables(e, "saved", filename="all"),
)
resumes(
    "vars_by_predicate",
    lambda f, e: f.io.save_vars(e, "saved", predicate=lambda v: v.name == "fc_1.w_0"),
    lambda f, e: f.io.load_vars(e, "saved", predicate=lambda v: os.path.exists(os.path.join("saved", v.name))),
)
resumes(
    "fluid_save_and_load",
    lambda f, e: f.save(f.default_main_program(), "saved/model"),
    lambda f, e: f.load(f.default_main_program(), "saved/model", e),
)


@case
def parameter_files_are_byte_identical(fluid):
    regression(fluid, train=False)
    exe = start(fluid)
    fluid.io.save_params(exe, "saved")
    fluid.io.save_params(exe, "saved", filename="combined")
    return {name: digest(os.path.join("saved", name)) for name in sorted(os.listdir("saved"))}


@case
def loading_refuses_bad_files(fluid):
    regression(fluid, train=False)
    exe = start(fluid)
    fluid.io.save_params(exe, "saved")
    result = {
        "good": raises(lambda: fluid.io.load_params(exe, "saved")),
        "no_folder": raises(lambda: fluid.io.load_params(exe, "nowhere")),
        "no_model": raises(lambda: fluid.io.load_inference_model("saved", exe)),
    }
    with fresh(fluid):
        fluid.layers.fc(fluid.layers.data("x", [4]), 7)
        result["other_shape"] = raises(lambda: fluid.io.load_params(start(fluid), "saved"))
    os.remove("saved/fc_1.b_0")
    return dict(result, missing_file=raises(lambda: fluid.io.load_params(exe, "saved")))


def infer(fluid, folder, feed, **files):
    exe = fluid.Executor(fluid.CPUPlace())
    with fluid.scope_guard(fluid.Scope()):
        program, names, targets = fluid.io.load_inference_model(folder, exe, **files)
        return {"feed_names": names, "outputs": exe.run(program, feed=feed, fetch_list=targets)}


@case
def inference_model_round_trip(fluid):
    out, loss = regression(fluid)
    exe = start(fluid)
    train(exe, loss, range(2))
    fluid.io.save_inference_model("saved", ["x"], [out], exe)
    return dict(
        infer(fluid, "saved", {"x": floats("x", 2, 4)}),
        files=sorted(os.listdir("saved")),
        still_trains=train(exe, loss, [2]),
    )


@case
def inference_model_is_in_test_mode(fluid):
    L = fluid.layers
    hidden = L.batch_norm(L.fc(L.data("b", [3]) * L.data("a", [3]), 4))
    targets = [L.dropout(hidden, 0.4), hidden]
    files = {"model_filename": "net", "params_filename": "weights"}
    fluid.io.save_inference_model("saved", ["b", "a"], targets, start(fluid), **files)
    return dict(
        infer(fluid, "saved", {"a": floats("a", 2, 3), "b": floats("b", 2, 3)}, **files),
        files=sorted(os.listdir("saved")),
    )


@case
def inference_model_with_blocks(fluid):
    L = fluid.layers
    x, rnn = L.data("x", [2], lod_level=1), L.DynamicRNN()
    with rnn.block():
        step, previous = rnn.step_input(x), rnn.memory(shape=[3])
        hidden = L.fc([step, previous], 3, act="tanh")
        rnn.update_memory(previous, hidden)
        rnn.output(hidden)
    fluid.io.save_inference_model("saved", ["x"], [L.sequence_last_step(rnn())], start(fluid))
    return infer(fluid, "saved", {"x": lod_tensor(fluid, floats("x", 5, 2), [[2, 3]])})


def ids(fluid, name, lengths):
    return lod_tensor(fluid, ints(name, 20, sum(lengths), 1), [lengths])


def saved_by_fluid(name, feed, **files):
    case(lambda fluid: infer(fluid, os.path.join(FIXTURES, name), feed(fluid), **files), "saved_by_fluid_" + name)


saved_by_fluid("mlp", lambda f: {"x": floats("x", 3, 4)})
saved_by_fluid(
    "convnet_combined",
    lambda f: {"image": floats("image", 2, 1, 6, 6)},
    model_filename="model",
    params_filename="params",
)
saved_by_fluid(
    "ctr",
    lambda f: {"user": ids(f, "user", [1, 3, 2]), "item": ids(f, "item", [2, 1, 1]), "dense": floats("dense", 3, 3)},
)
saved_by_fluid("text_lstm", lambda f: {"words": ids(f, "words", [4, 1, 3])}, params_filename="__params__")


@case
def saved_by_fluid_checkpoint(fluid):
    _, loss = regression(fluid)
    result = {}
    for folder, filename in (("adam_checkpoint", None), ("adam_checkpoint_combined", "all")):
        exe = start(fluid)
        fluid.io.load_persistables(exe, os.path.join(FIXTURES, folder), filename=filename)
        result[folder] = [read(fluid, "fc_0.w_0"), train(exe, loss, range(3, 6))]
    return result


def click_model(fluid, kind, files=1):
    """A CTR network and a dataset over MultiSlot text: each slot is a count followed by that many values."""
    L, r = fluid.layers, rng("clicks")
    slots = [L.data("label", [1], dtype="int64"), L.data("dense", [2]), L.data("ids", [1], dtype="int64", lod_level=1)]
    pooled = L.sequence_pool(L.embedding(slots[2], [12, 3], is_sparse=True), "sum")
    loss = L.mean(L.cross_entropy(L.fc([pooled, slots[1]], 2, act="softmax"), slots[0]))
    for i in range(files):
        with open(f"part-{i}", "w") as out:
            for _ in range(10):
                row = [[r.randint(2)], r.uniform(-1, 1, 2).round(3).tolist(), [1 + w for w in words(r, 11, 1, 3)]]
                out.write(" ".join(str(v) for slot in row for v in [len(slot), *slot]) + "\n")
    dataset = fluid.DatasetFactory().create_dataset(kind)
    dataset.set_use_var(slots)
    dataset.set_pipe_command("cat")
    dataset.set_batch_size(4)
    dataset.set_thread(1)
    dataset.set_filelist([f"part-{i}" for i in range(files)])
    return dataset, loss


@case
def queue_dataset(fluid):
    dataset, loss = click_model(fluid, "QueueDataset", files=2)
    fluid.optimizer.SGD(0.3).minimize(loss)
    start(fluid).train_from_dataset(
        fluid.default_main_program(), dataset, fetch_list=[loss], fetch_info=["loss"], print_period=2
    )
    return weights(fluid)


@case
def in_memory_dataset(fluid):
    dataset, loss = click_model(fluid, "InMemoryDataset")
    fluid.optimizer.Adagrad(0.2).minimize(loss)
    exe = start(fluid)
    dataset.load_into_memory()
    size = dataset.get_memory_data_size()
    for _ in range(2):
        exe.train_from_dataset(program=fluid.default_main_program(), dataset=dataset)
    dataset.release_memory()
    return dict(weights(fluid), size=int(size))


@case
def infer_from_shuffled_dataset(fluid):
    dataset, _ = click_model(fluid, "InMemoryDataset", files=2)
    L, block = fluid.layers, fluid.default_main_program().global_block()
    total = L.create_global_var([2], 0.0, "float32", persistable=True, name="total")
    L.assign(total + L.reduce_sum(block.var("dense"), dim=0), total)
    dataset.load_into_memory()
    dataset.local_shuffle()
    start(fluid).infer_from_dataset(fluid.default_main_program(), dataset)
    return {"total": read(fluid, "total")}


def samples():
    r = rng("samples")
    for _ in range(7):
        yield words(r, 9), r.uniform(-1, 1, 2).astype("float32")


def loader_model(fluid, **options):
    L = fluid.layers
    feeds = [fluid.data("ids", [None, 1], "int64", lod_level=1), fluid.data("x", [None, 2])]
    loader = fluid.io.DataLoader.from_generator(feed_list=feeds, capacity=4, **options)
    return loader, L.reduce_sum(L.sequence_pool(L.embedding(feeds[0], [9, 2]), "sum") * feeds[1], dim=1)


@case
def data_loader_iterable(fluid):
    loader, out = loader_model(fluid, iterable=True)
    loader.set_sample_list_generator(fluid.io.batch(samples, 3), places=fluid.CPUPlace())
    exe = start(fluid)
    return {"epochs": [[exe.run(feed=data, fetch_list=[out])[0] for data in loader()] for _ in range(2)]}


@case
def data_loader_sample_generator(fluid):
    loader, _ = loader_model(fluid)
    loader.set_sample_generator(samples, batch_size=3, places=fluid.cpu_places(1))
    batches = list(loader)
    return dict(unpack("ids", batches[1][0]["ids"]), batches=len(batches), places=len(batches[0]))


@case
def data_loader_until_eof(fluid):
    loader, out = loader_model(fluid, iterable=False)
    loader.set_sample_list_generator(fluid.io.batch(samples, 4))
    exe, outs = start(fluid), []
    for _ in range(2):
        loader.start()
        try:
            while len(outs) < 20:
                outs.append(exe.run(fetch_list=[out])[0])
        except fluid.core.EOFException:  # the documented end-of-epoch signal
            loader.reset()
    return {"outs": outs}


@case
def reader_decorators(fluid):
    io = fluid.io

    def numbers():
        return iter(range(5))

    readers = {
        "batch": io.batch(numbers, 2),
        "drop_last": io.batch(numbers, 2, drop_last=True),
        "chain": io.firstn(io.chain(numbers, numbers), 7),
        "buffered": io.buffered(io.cache(numbers), 2),
        "compose": io.compose(numbers, io.map_readers(lambda n: n * n, numbers)),
    }
    return dict({name: list(reader()) for name, reader in readers.items()}, shuffle=sorted(io.shuffle(numbers, 3)()))
