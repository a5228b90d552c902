"""Programs, blocks, variables, names, scopes, feeding and fetching."""

import numpy as np
from kit import F, V, case, floats, ints, layer, lod_tensor, parameters, raises, read, start, unpack, weights, write


def classifier(fluid):
    L = fluid.layers
    hidden = L.dropout(L.batch_norm(L.fc(L.data("x", [4]), 5), act="relu"), 0.5)
    predict = L.fc(hidden, 3, act="softmax")
    return predict, L.mean(L.cross_entropy(predict, L.data("label", [1], dtype="int64")))


def regression(fluid):
    L = fluid.layers
    out = L.fc(L.fc(L.data("x", [4]), 3, act="tanh"), 1)
    return out, L.mean(L.square_error_cost(out, L.data("y", [1])))


def feed(rows=6):
    return {"x": floats("x", rows, 4), "label": ints("label", 3, rows, 1)}


def pairs(rows=6):
    return {"x": floats("x", rows, 4), "y": floats("y", rows, 1)}


def persistable_names(program):
    return sorted(v.name for v in program.list_vars() if v.persistable)


@case
def empty_program(fluid):
    p = fluid.Program()
    return {
        "num_blocks": p.num_blocks,
        "seed": p.random_seed,
        "vars": list(p.list_vars()),
        "ops": len(p.global_block().ops),
        "idx": p.global_block().idx,
        "parent_idx": p.global_block().parent_idx,
        "one_block": p.global_block() is p.block(0) is p.current_block(),
        "block_1": raises(lambda: p.block(1)),
    }


@case
def program_guard(fluid):
    outer, main, startup = fluid.default_main_program(), fluid.Program(), fluid.Program()
    with fluid.program_guard(main_program=main, startup_program=startup):
        x = fluid.layers.data(name="x", shape=[-1, 784], dtype="float32")
        z = fluid.layers.fc(name="fc", input=x, size=10, act="relu")
        inside = fluid.default_main_program() is main and fluid.default_startup_program() is startup
    return {
        "inside": inside,
        "restored": fluid.default_main_program() is outer,
        "outer_ops": len(outer.global_block().ops),
        "main": persistable_names(main),
        "startup": persistable_names(startup),
        "shapes": [x.shape, z.shape],
        "owner": z.block.program is main,
        "not_a_program": raises(lambda: fluid.program_guard("main").__enter__()),
    }


@case
def to_string(fluid):
    classifier(fluid)
    p = fluid.default_main_program()
    brief, detailed = p.to_string(throw_on_error=True), p.to_string(True, with_details=True)
    return {
        "names": [name in brief for name in ("fc_0.w_0", "batch_norm", "label", "softmax")],
        "brief": "optimize_attr" in brief,
        "str": str(p) == brief,
        "detailed": [word in detailed for word in ("trainable", "optimize_attr")],
        "block": "fc_1.b_0" in str(p.global_block()),
        "variable": "label" in str(p.global_block().var("label")),
    }


@case
def list_vars(fluid):
    fluid.layers.data(name="img", shape=[1, 28, 28], dtype="float32")
    fluid.layers.data(name="label", shape=[128, 1], dtype="int64")
    p = fluid.default_main_program()
    return {
        "vars": [[v.name, v.shape, v.persistable, v.stop_gradient, v.lod_level] for v in p.list_vars()],
        "has_var": [p.global_block().has_var(n) for n in ("img", "nope")],
        "keys": sorted(p.block(0).vars),
        "unknown": raises(lambda: p.global_block().var("nope")),
    }


@case
def operators_can_be_inspected(fluid):
    x = fluid.data("x", [-1, 2])
    y = fluid.layers.scale(x, scale=3.0)
    (op,) = fluid.default_main_program().block(0).ops
    return {
        "type": op.type,
        "inputs": op.input_arg_names,
        "outputs": op.output_arg_names == [y.name],
        "slots": [op.input("X"), op.output_names],
        "attr": [op.attr("scale"), op.all_attrs()["bias"]],
        "has_attr": [op.has_attr("scale"), op.has_attr("nope")],
    }


@case
def append_op_by_hand(fluid):
    block = fluid.default_main_program().global_block()
    x, out = fluid.data("x", [-1, 2]), block.create_var(name="out", dtype="float32")
    block.append_op(type="elementwise_mul", inputs={"X": x, "Y": x}, outputs={"Out": out}, attrs={"axis": -1})
    return {
        "shape": out.shape,
        "out": start(fluid).run(feed={"x": floats("x", 2, 2)}, fetch_list=["out"]),
        "unknown_type": raises(lambda: block.append_op(type="no_such_op", inputs={"X": x}, outputs={"Out": out})),
    }


@case
def clone_is_independent(fluid):
    out, _ = regression(fluid)
    main = fluid.default_main_program()
    copy, count = main.clone(), len(main.global_block().ops)
    same = [op.type for op in copy.global_block().ops] == [op.type for op in main.global_block().ops]
    with fluid.program_guard(copy):
        doubled = copy.global_block().var(out.name) * 2
    return {
        "same_ops": same,
        "original_untouched": len(main.global_block().ops) == count,
        "parameters": sorted(p.name for p in copy.all_parameters()),
        "values": start(fluid).run(copy, feed=pairs(), fetch_list=[out, doubled]),
    }


@case
def clone_for_test(fluid):
    predict, loss = classifier(fluid)
    main = fluid.default_main_program()
    test_program = main.clone(for_test=True)
    fluid.optimizer.Momentum(learning_rate=0.01, momentum=0.9).minimize(loss)
    values = start(fluid).run(test_program, feed=feed(), fetch_list=[predict, loss])
    flags = [
        [op.attr("is_test") for op in p.global_block().ops if op.type in ("dropout", "batch_norm")]
        for p in (main, test_program)
    ]
    return dict(weights(fluid), values=values, is_test=flags)


@case
def clone_for_test_after_minimize(fluid):
    _, loss = regression(fluid)
    fluid.optimizer.SGD(0.5).minimize(loss)
    main, exe = fluid.default_main_program(), start(fluid)
    return {
        f"for_test_{flag}": [exe.run(p, feed=pairs(), fetch_list=[loss])[0] for _ in range(2)]
        for flag in (True, False)
        for p in [main.clone(for_test=flag)]
    }


@case
def parse_from_string(fluid):
    out, _ = regression(fluid)
    binary = fluid.default_main_program().desc.serialize_to_string()
    parsed = fluid.Program.parse_from_string(binary)
    return {
        "bytes": isinstance(binary, bytes),
        "persistable": persistable_names(parsed),
        "shape": parsed.global_block().var(out.name).shape,
        "out": start(fluid).run(parsed, feed=pairs(), fetch_list=[out.name]),
        "garbage": raises(lambda: fluid.Program.parse_from_string(b"\xff\xff not a program")),
    }


@case
def blocks_nest(fluid):
    L, p = fluid.layers, fluid.default_main_program()
    go, seen = L.fill_constant([1], "bool", False), []
    with L.While(go).block():
        seen.append([p.current_block().idx, p.current_block().parent_idx])
        with L.While(go).block():
            inner = L.fc(L.ones([1, 2], "float32"), 2)
            seen.append([p.current_block().idx, p.current_block().parent_idx])
    return {
        "seen": seen,
        "num_blocks": p.num_blocks,
        "after": p.current_block().idx,
        "owner": inner.block.idx,
        "global": [p.global_block().has_var(n) for n in (inner.name, "fc_0.w_0")],
        "clone": p.clone().num_blocks,
        "listed": inner.name in [v.name for v in p.list_vars()],
    }


@case
def random_seed(fluid):
    def initial(seed):
        main, startup = fluid.Program(), fluid.Program()
        main.random_seed = startup.random_seed = seed
        with fluid.program_guard(main, startup), fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
            regression(fluid)
            fluid.Executor(fluid.CPUPlace()).run(startup)
            return read(fluid, "fc_0.w_0")

    p = fluid.Program()
    p.random_seed = 7
    return {
        "repeats": (initial(3) == initial(3)).all(),
        "differs": (initial(3) != initial(4)).any(),
        "zero_is_random": (initial(0) != initial(0)).any(),
        "value": p.random_seed,
        "not_an_int": raises(lambda: setattr(p, "random_seed", "1")),
    }


@case
def unique_name(fluid):
    names = [fluid.unique_name.generate(key) for key in ("fc", "fc", "emb")]
    with fluid.unique_name.guard():
        names.append(fluid.unique_name.generate("fc"))
    with fluid.unique_name.guard("tower_"):
        fluid.layers.fc(fluid.data("x", [-1, 2]), 2)
    return {"names": [*names, fluid.unique_name.generate("fc")], "prefixed": [p.name for p in parameters(fluid)]}


@case
def name_scope_does_not_rename(fluid):
    with fluid.name_scope("outer"), fluid.name_scope("inner"):
        fluid.layers.fc(fluid.data("x", [-1, 2]), 2)
    return {"parameters": [p.name for p in parameters(fluid)]}


@case
def parameters_and_attributes(fluid):
    L = fluid.layers
    attr = fluid.ParamAttr(name="w", learning_rate=0.5, trainable=False, initializer=fluid.initializer.Constant(2.0))
    L.fc(L.data("x", [3]), 2, param_attr=attr, bias_attr=fluid.initializer.Constant(0.25))
    L.create_parameter([2], "float32", name="own", is_bias=True)
    L.create_parameter(
        [1, 2], "float32", default_initializer=fluid.initializer.NumpyArrayInitializer(floats("v", 1, 2))
    )
    L.create_global_var([2], 3, "int64", persistable=True, name="counter")
    fluid.Executor(fluid.CPUPlace()).run(fluid.default_startup_program())
    return dict(
        weights(fluid),
        counter=read(fluid, "counter"),
        attributes=[
            [p.name, p.shape, p.trainable, p.persistable, p.optimize_attr["learning_rate"]] for p in parameters(fluid)
        ],
    )


@case
def initializer_statistics(fluid):
    L, init = fluid.layers, fluid.initializer
    x = L.data("x", [200])
    spread = {
        "xavier": (None, (2 / 500) ** 0.5),
        "uniform": (init.Uniform(-0.3, 0.3), 0.3 / 3**0.5),
        "normal": (init.Normal(scale=2.0), 2.0),
        "truncated": (init.TruncatedNormal(scale=1.0), 0.88),
        "msra": (init.MSRA(), 0.1),
        "xavier_normal": (init.Xavier(uniform=False), (2 / 500) ** 0.5),
    }
    for name, (initializer, _) in spread.items():
        L.fc(x, 300, param_attr=fluid.ParamAttr(name, initializer))
    L.embedding(L.data("i", [1], dtype="int64"), [1000, 50], param_attr="embedding")
    L.conv2d(L.data("image", [50, 4, 4]), 100, 2, param_attr="conv")
    spread.update(embedding=(None, (2 / 1050) ** 0.5), conv=(None, 0.1))
    fluid.Executor(fluid.CPUPlace()).run(fluid.default_startup_program())
    result = {name: abs(read(fluid, name).std() / std - 1) < 0.03 for name, (_, std) in spread.items()}
    return dict(result, bias_is_zero=not read(fluid, "fc_0.b_0").any())


layer(
    "operators_with_variables",
    lambda L, x, y: [x + y, x - y, x * y, x / y, x**y, -x],
    x=F(2, 3, lo=0.5),
    y=F(2, 3, lo=0.5),
)
layer("operators_with_numbers", lambda L, x: [x + 1, 1 - x, x * 2.5, 3 / x, x / 4, x**2, 2**x], x=F(2, 3, lo=0.5))
layer("operators_on_integers", lambda L, i: [i + 1, i * i, i % 3, i // 2, 10 - i], i=V([[4, 5, 9]]))
layer(
    "operators_compare",
    lambda L, x, y: [x < y, x <= y, x > 0.5, x >= y, x == y, x != y],
    x=V([[0, 1, 2]], "float32"),
    y=V([[2, 1, 0]], "float32"),
)
layer(
    "operators_cast_to_the_left_dtype",
    lambda L, x, i: [x + i, i * x, i.astype("float32") / 2],
    None,
    x=V([[0.5, 2.5]], "float32"),
    i=V([[3, 5]]),
)
layer("slicing", lambda L, x: [x[0], x[:, 1], x[1:, :2, -1], x[:, 1:]], x=F(3, 3, 2, fixed=True))
layer("slicing_reversed_and_scalars", lambda L, x: [x[:, ::-1], x[1, 2], x[-1][0]], None, x=F(3, 4, fixed=True))


@case
def data_shapes(fluid):
    L = fluid.layers
    made = [
        L.data("a", [3]),
        L.data("b", [3], append_batch_size=False),
        L.data("c", [-1, 3]),
        L.data("d", [2, -1]),
        fluid.data("e", [3]),
        fluid.data("f", [None, 3]),
        fluid.data("g", [None, 1], "int64", lod_level=2),
    ]
    return {
        "shapes": [v.shape for v in made],
        "lod_level": made[-1].lod_level,
        "is_tuple": type(made[0].shape) is tuple,
        "dtypes_compare": [made[0].dtype == v.dtype for v in made[-2:]],
    }


@case
def inferred_shapes(fluid):
    L = fluid.layers
    image, text = L.data("image", [3, 32, 32]), L.data("text", [1], dtype="int64", lod_level=1)
    pooled, emb = L.pool2d(L.conv2d(image, 8, 5), 2, pool_stride=2), L.embedding(text, [50, 16])
    free = fluid.data("free", [-1, -1, 8])
    made = [
        pooled,
        L.flatten(pooled),
        L.fc(pooled, 10),
        emb,
        L.sequence_pool(emb, "max"),
        L.mean(emb),
        L.fc(free, 4, num_flatten_dims=2),
        L.matmul(free, free, transpose_y=True),
        L.concat([free, free], 2),
    ]
    return {
        "shapes": [v.shape for v in made],
        "lod_levels": [v.lod_level for v in made[3:5]],
        "mismatch": raises(lambda: L.matmul(L.data("p", [3]), L.ones([4, 2], "float32"))),
        "not_a_variable": raises(lambda: L.fc(np.ones((2, 2), "float32"), 2)),
    }


@case
def fluid_data_checks_feeds(fluid):
    out, exe = fluid.data("x", [-1, 3]) + 1, start(fluid)
    tries = {"good": floats("x", 2, 3), "columns": floats("x", 2, 4), "dtype": np.ones((2, 3))}
    result = {
        key: raises(lambda value=value: exe.run(feed={"x": value}, fetch_list=[out])) for key, value in tries.items()
    }
    return dict(result, missing=raises(lambda: exe.run(feed={}, fetch_list=[out])))


@case
def layers_data_does_not_check_feeds(fluid):
    out = fluid.layers.relu(fluid.layers.data("x", [3]))
    return {"out": start(fluid).run(feed={"x": floats("x", 2, 5)}, fetch_list=[out])}


@case
def append_backward(fluid):
    _, loss = regression(fluid)
    found = fluid.backward.append_backward(loss)
    grads = start(fluid).run(feed=pairs(), fetch_list=[g for _, g in sorted(found, key=lambda pair: pair[0].name)])
    return {
        "pairs": sorted([p.name, g.name, g.shape] for p, g in found),
        "grads": grads,
        "data_has_no_gradient": not fluid.default_main_program().global_block().has_var("x@GRAD"),
    }


@case
def append_backward_subsets(fluid):
    result = {}
    for key, names in (("parameter_list", ["fc_1.w_0"]), ("no_grad_set", {"fc_0.w_0", "fc_1.b_0"})):
        with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():
            result[key] = sorted(
                p.name for p, _ in fluid.backward.append_backward(regression(fluid)[1], **{key: names})
            )
    return result


@case
def stop_gradient(fluid):
    L = fluid.layers
    frozen = L.fc(L.data("x", [4]), 4)
    frozen.stop_gradient = True
    _, found = fluid.optimizer.SGD(0.1).minimize(L.mean(L.square(L.fc(frozen, 1))))
    start(fluid).run(feed={"x": floats("x", 3, 4)})
    return dict(weights(fluid), trained=sorted(p.name for p, _ in found))


@case
def gradients_with_target_gradients(fluid):
    x, seed, unused = (fluid.data(name, [-1, 2]) for name in ("x", "seed", "unused"))
    x.stop_gradient = unused.stop_gradient = False
    grad, none = fluid.gradients(x * x * x + x, [x, unused], target_gradients=seed)
    return {
        "none": none,
        "grad": start(fluid).run(feed={"x": floats("x", 3, 2), "seed": floats("s", 3, 2)}, fetch_list=[grad]),
    }


@case
def scopes_nest(fluid):
    parent = fluid.global_scope()
    parent.var("a").get_tensor().set(floats("a", 2), fluid.CPUPlace())
    child = parent.new_scope()
    seen = np.array(child.new_scope().find_var("a").get_tensor())
    for name in ("a", "b"):
        child.var(name).get_tensor().set(floats("b", 3), fluid.CPUPlace())
    return {
        "through_parents": seen,
        "shadowed": np.array(child.find_var("a").get_tensor()),
        "parent": read(fluid, "a"),
        "not_downwards": parent.find_var("b"),
        "shape": parent.find_var("a").get_tensor().shape(),
    }


@case
def scopes_hold_separate_models(fluid):
    out, loss = regression(fluid)
    fluid.optimizer.SGD(0.2).minimize(loss)
    exe, other = start(fluid), fluid.Scope()
    with fluid.scope_guard(other):
        start(fluid)
    exe.run(feed=pairs(), fetch_list=[out], scope=other)
    return {
        "global": read(fluid, "fc_1.w_0"),
        "other": np.array(other.find_var("fc_1.w_0").get_tensor()),
        "startup_not_run": raises(lambda: exe.run(feed=pairs(), fetch_list=[loss], scope=fluid.Scope())),
    }


@case
def fetching(fluid):
    out, loss = regression(fluid)
    fluid.optimizer.SGD(0.2).minimize(loss)
    exe = start(fluid)
    values = exe.run(feed=pairs(2), fetch_list=[loss, out.name, "x", "fc_1.w_0", "fc_1.w_0@GRAD", loss])
    return {
        "values": values,
        "nothing": exe.run(feed=pairs(2)),
        "list": type(values) is list,
        "cached": [exe.run(feed=pairs(n), fetch_list=[loss], use_program_cache=True)[0] for n in (2, 5)],
        "unknown": raises(lambda: exe.run(feed=pairs(2), fetch_list=["nope"])),
    }


@case
def every_operator_runs_unless_pruned(fluid):
    L = fluid.layers
    runs = L.create_global_var([1], 0, "int64", persistable=True, name="runs")
    L.increment(runs)
    a, _ = L.data("a", [1]) * 2, L.data("b", [1]) * 3
    exe, one = start(fluid), np.ones((1, 1), "float32")
    exe.run(feed={"a": one, "b": one}, fetch_list=[a])
    return {
        "pruned": exe.run(feed={"a": one}, fetch_list=[a], use_prune=True),
        "runs": read(fluid, "runs"),
        "unpruned": raises(lambda: exe.run(feed={"a": one}, fetch_list=[a])),
    }


@case
def values_are_copied(fluid):
    w = fluid.layers.create_global_var([2], 0, "float32", persistable=True, name="w")
    fluid.layers.assign(w + 1, w)
    exe, mine = start(fluid), floats("w", 2)
    write(fluid, "w", mine)
    mine += 100
    (first,) = exe.run(fetch_list=[w])
    (second,) = exe.run(fetch_list=[w])
    kept = second.copy()
    second += 100
    return {"first": first, "second": kept, "scope": read(fluid, "w")}


@case
def return_numpy(fluid):
    out = fluid.layers.data("x", [2], lod_level=1) * 2
    exe, data = start(fluid), {"x": lod_tensor(fluid, floats("x", 3, 2), [[1, 2]])}
    (tensor,) = exe.run(feed=data, fetch_list=[out], return_numpy=False)
    return dict(
        unpack("out", tensor),
        offsets=tensor.lod(),
        is_lod_tensor=isinstance(tensor, fluid.LoDTensor),
        numpy_with_lod=raises(lambda: exe.run(feed=data, fetch_list=[out])),
    )


@case
def create_lod_tensor(fluid):
    place = fluid.CPUPlace()
    nested = fluid.create_lod_tensor(floats("x", 6, 2), [[2, 1], [2, 1, 3]], place)
    random = fluid.create_random_int_lodtensor([[2, 3]], [1], place, low=0, high=4)
    return dict(
        unpack("nested", nested),
        offsets=nested.lod(),
        random=[random.shape(), random.lod()],
        wrong_total=raises(lambda: fluid.create_lod_tensor(floats("x", 6, 2), [[2, 2]], place)),
        **unpack("from_list", fluid.create_lod_tensor([[1, 2], [3, 4, 5]], [[2, 3]], place)),
    )


@case
def lod_tensor_methods(fluid):
    t = fluid.LoDTensor()
    t.set(ints("t", 9, 5, 1), fluid.CPUPlace())
    result = {"no_lod": t.lod()}
    t.set_lod([[0, 2, 5]])
    result["lengths"] = t.recursive_sequence_lengths()
    t.set_recursive_sequence_lengths([[1, 0, 4]])
    return dict(
        result,
        offsets=t.lod(),
        valid=t.has_valid_recursive_sequence_lengths(),
        array=np.array(t),
        bad_offsets=raises(lambda: t.set_lod([[1, 5]])),
    )


@case
def data_feeder(fluid):
    L = fluid.layers
    feeds = [
        L.data("image", [1, 2, 2]),
        L.data("label", [1], dtype="int64"),
        L.data("words", [1], dtype="int64", lod_level=1),
        L.data("document", [1], dtype="int64", lod_level=2),
    ]
    feeder = fluid.DataFeeder(feed_list=feeds, place=fluid.CPUPlace())
    batch = feeder.feed([(np.arange(4.0), 1, [3, 4], [[1], [2, 3]]), (np.ones(4), 0, [5], [[4, 5, 6]])])
    result = {"too_few_slots": raises(lambda: feeder.feed([(np.arange(4.0), 1)]))}
    for name, tensor in batch.items():
        result.update(unpack(name, tensor))
    return result


@case
def with_data_parallel(fluid):
    out, loss = regression(fluid)
    fluid.optimizer.SGD(0.2).minimize(loss)
    exe = start(fluid)
    compiled = fluid.CompiledProgram(fluid.default_main_program()).with_data_parallel(
        loss_name=loss.name,
        build_strategy=fluid.BuildStrategy(),
        exec_strategy=fluid.ExecutionStrategy(),
        places=fluid.cpu_places(2),
    )
    steps = [exe.run(compiled, feed=pairs(), fetch_list=[loss.name, out.name]) for _ in range(3)]
    return dict(weights(fluid), steps=steps)


@case
def compiled_program_on_one_place(fluid):
    _, loss = regression(fluid)
    fluid.optimizer.SGD(0.2).minimize(loss)
    exe, compiled = start(fluid), fluid.CompiledProgram(fluid.default_main_program())
    return {"loss": [exe.run(compiled, feed=pairs(), fetch_list=[loss])[0] for _ in range(3)]}


@case
def py_func(fluid):
    x = fluid.data("x", [-1, 2])
    x.stop_gradient = False
    out = fluid.default_main_program().current_block().create_var(name="cube", dtype="float32", shape=[-1, 2])
    fluid.layers.py_func(
        lambda v: np.array(v) ** 3, x, out, backward_func=lambda v, y, dy: 3 * np.array(v) ** 2 * np.array(dy)
    )
    (grad,) = fluid.gradients(fluid.layers.mean(fluid.layers.Print(out, message="cube")), x)
    return {"values": start(fluid).run(feed={"x": floats("x", 2, 2)}, fetch_list=[out, grad])}
