"""Matrix factorization, trained with DistributeTranspiler. It runs as it is under Fluid 1.8 too.

psfluid launch --trainers 2 --pservers 2 examples/transpiler_ratings.py
"""

import os

import numpy as np
import paddle.fluid as fluid

USERS, ITEMS, RANK, BATCH, STEPS = 300, 200, 4, 256, 600


def ratings(seed):
    """Endless batches of made-up ratings. Their noise alone makes a mean squared error of 0.01."""
    truth, random = np.random.RandomState(0), np.random.RandomState(1 + seed)
    tastes, traits = truth.randn(USERS, RANK), truth.randn(ITEMS, RANK) / RANK**0.5
    while True:
        users, items = random.randint(USERS, size=(BATCH, 1)), random.randint(ITEMS, size=(BATCH, 1))
        scores = (tastes[users] * traits[items]).sum(2) + 0.1 * random.randn(BATCH, 1)
        yield {"user": users, "item": items, "rating": scores.astype("float32")}


def factors(name, count):
    start = fluid.initializer.NumpyArrayInitializer(
        0.1 * np.random.RandomState(count).randn(count, 8).astype("float32")
    )
    ids = fluid.data(name, [None, 1], "int64")
    return fluid.layers.embedding(ids, [count, 8], param_attr=fluid.ParamAttr(f"{name}_factors", start))


def main():
    guess = fluid.layers.reduce_sum(factors("user", USERS) * factors("item", ITEMS), dim=1, keep_dim=True)
    loss = fluid.layers.mean(fluid.layers.square_error_cost(guess, fluid.data("rating", [None, 1], "float32")))
    test_program = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.Adam(0.02).minimize(loss)

    port, rank = os.environ["PADDLE_PORT"], int(os.environ["PADDLE_TRAINER_ID"])
    servers = ",".join(f"{host}:{port}" for host in os.environ["PADDLE_PSERVERS"].split(","))
    transpiler = fluid.DistributeTranspiler()
    transpiler.transpile(rank, pservers=servers, trainers=int(os.environ["PADDLE_TRAINERS_NUM"]))

    exe = fluid.Executor(fluid.CPUPlace())
    if os.environ["TRAINING_ROLE"] == "PSERVER":
        endpoint = f"{os.environ['POD_IP']}:{port}"
        program = transpiler.get_pserver_program(endpoint)
        exe.run(transpiler.get_startup_program(endpoint, program))
        exe.run(program)
        return

    program, batches = transpiler.get_trainer_program(), ratings(1 + rank)
    exe.run(fluid.default_startup_program())
    for step in range(STEPS):
        (error,) = exe.run(program, next(batches), [loss])
        if step % 200 == 0:
            print(f"step {step}: loss {error[0]:.5f}")
    if rank == 0:
        (error,) = exe.run(test_program, next(ratings(0)), [loss])
        print(f"test error {error[0]:.5f}")
    exe.close()


if __name__ == "__main__":
    main()
