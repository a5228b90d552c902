"""psfluid on the peers' workloads, through its public API: Executor.run, or fluid.train on Ray."""

import copy
import json
import os
import sys

import fluid18
import harness
import workloads


def local(args):
    import psfluid as fluid

    loss, optimizer = fluid18.build(fluid, args)
    optimizer.minimize(loss)
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(fluid.default_startup_program())

    def step(feed):
        return executor.run(feed=feed, fetch_list=[loss])[0].item()

    feeds = [fluid18.to_feed(fluid, batch) for batch in harness.load_batches(args)]
    harness.train(args, fluid.__version__, step, feeds)


def driver(args):
    import psfluid as fluid

    version = fluid.__version__

    def data(rank, trainers, epoch):
        """Counts a step for each batch that is taken; `finish` checks that all were trained on.

        Reading ahead does not change the rate, but makes the first step look early.
        """
        mine = copy.copy(args)
        mine.index = rank
        feeds = [
            {name: value[..., None] if name == "ids" else value for name, value in batch.items()}
            for batch in harness.load_batches(mine)
        ]
        report = harness.reporter(mine, version)
        while not os.path.exists(os.path.join(args.dir, "stop")):
            for feed in feeds:
                yield feed
                report(0.0)

    loss, optimizer = fluid18.build(fluid, args, (None, workloads.SLOTS, 1))
    optimizer.minimize(loss)
    result = fluid.train(
        loss,
        data,
        trainers=args.trainers,
        pservers=args.pservers,
        mode=args.mode,
        **({"shared_memory": False} if args.tcp else {}),
    )
    with open(os.path.join(args.dir, "result"), "w") as f:
        json.dump({"losses": [float(x) for x in result.losses], "examples": int(result.examples)}, f)


def finish(job):
    open(os.path.join(job.dir, "stop"), "w").close()
    if job.processes["driver0"].wait(harness.STALL_SECONDS):
        with open(os.path.join(job.dir, "driver0.log")) as log:
            sys.exit(log.read()[-3000:])
    with open(os.path.join(job.dir, "result")) as f:
        result = json.load(f)
    taken = int(sum(r.steps for r in job.progress())) * workloads.WORKLOADS[job.args.workload].batch
    if result["examples"] != taken:
        sys.exit(f"{taken} examples were taken, but {result['examples']} trained on")
    last = result["losses"][-10:]
    return {"first_loss": round(result["losses"][0], 4), "last_loss": round(sum(last) / len(last), 4)}


if __name__ == "__main__":
    parser = harness.parser(__doc__, ["local", "sync", "async"])
    parser.add_argument("--tcp", action="store_true", help="no shared memory, as between hosts")
    args = harness.parse(parser, {"ctr": 2, "embed": 2, "mlp": 2, "lstm": 2})
    # Where these are set, they hold NumPy to older, slower kernels than a user's machine runs.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    os.environ["OPENBLAS_NUM_THREADS"] = str(args.threads)
    here = os.path.dirname(os.path.abspath(__file__))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [here, os.environ.get("PYTHONPATH")]))
    roles = {"trainer": local} if args.mode == "local" else {"driver": driver, "finish": finish}
    harness.run("psfluid", args, **roles)
