"""psfluid beside eager PyTorch, one process each on the same card, in float32 without TF32.

Both keep the whole model on the card, take each batch from the host, and read the loss back at every step.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time

import fluid18
import pytorch
import workloads

NAMES = ("ctr", "mlp", "lstm")


def psfluid_step(args):
    """A function that trains on one batch and returns the loss, and the batches."""
    sys.path.append(os.path.join(os.path.dirname(os.path.abspath(__file__)), os.pardir, "tests"))
    from support.optional import do_without_pyarrow

    do_without_pyarrow()
    import psfluid as fluid

    loss, optimizer = fluid18.build(fluid, args)
    optimizer.minimize(loss)
    executor = fluid.Executor(fluid.CUDAPlace(0) if args.device == "gpu" else fluid.CPUPlace())
    executor.run(fluid.default_startup_program())
    feeds = [fluid18.to_feed(fluid, batch) for batch in workloads.batches(args.workload)]
    return lambda feed: executor.run(feed=feed, fetch_list=[loss])[0].item(), feeds


def pytorch_step(args):
    import torch

    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    w, device = workloads.WORKLOADS[args.workload], torch.device("cuda" if args.device == "gpu" else "cpu")
    with device:
        dense, table = pytorch.dense_model(args.workload), pytorch.Table(w) if w.table else None
    optimizer = pytorch.dense_optimizer(w, dense.parameters())

    def each(function, batch):
        return {key: list(map(function, value)) if key == "masks" else function(value) for key, value in batch.items()}

    def step(batch):
        batch = each(lambda tensor: tensor.to(device, non_blocking=True), batch)
        rows = table.weight.index_select(0, batch["ids"].view(-1)).requires_grad_() if table else None
        loss = dense(rows, batch)
        loss.backward()
        if table:
            ids, positions = torch.unique(batch["ids"].view(-1), return_inverse=True)
            table.update(ids, pytorch.sum_rows(rows.grad, positions, len(ids)))
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    batches = workloads.batches(args.workload)
    if args.workload == "lstm":  # one padded block, which cuDNN runs in one call
        batches = [workloads.padded(batch, 1) for batch in batches]
    batches = [each(torch.from_numpy, batch) for batch in batches]
    return step, [each(torch.Tensor.pin_memory, batch) for batch in batches] if args.device == "gpu" else batches


SYSTEMS = {"psfluid": psfluid_step, "pytorch": pytorch_step}


def measure(args):
    step, batches = SYSTEMS[args.system](args)
    stream = itertools.cycle(batches)
    first = step(next(stream))
    for seconds in (args.seconds / 2, args.seconds):  # the first stretch warms up
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - start < seconds:
            last, steps = step(next(stream)), steps + 1
    rate = steps * workloads.WORKLOADS[args.workload].batch / (time.perf_counter() - start)
    return {"rate": rate, "first": first, "last": last}


def compare(args):
    print(f"Examples per second on the {args.device.upper()}, and the first and last loss.\n")
    print("| Workload | psfluid | PyTorch | Ratio | psfluid's loss | PyTorch's loss |")
    print("| --- | ---: | ---: | ---: | --- | --- |")
    for name in [args.workload] if args.workload else NAMES:
        results = []
        for system, python in {"psfluid": sys.executable, "pytorch": args.torch_python}.items():
            options = ["--system", system, "--device", args.device, "--seconds", str(args.seconds)]
            output = subprocess.check_output([python, __file__, name, *options], env={**os.environ, "CUPY_TF32": "0"})
            results.append(json.loads(output.splitlines()[-1]))
        ours, theirs = (result["rate"] for result in results)
        losses = " | ".join(f"{result['first']:.3f} to {result['last']:.3f}" for result in results)
        print(f"| `{name}` | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} | {losses} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=NAMES)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--torch-python", default=sys.executable, help="the Python that has PyTorch")
    parser.add_argument("--system", choices=SYSTEMS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.system:
        print(json.dumps(measure(args)))
    else:
        compare(args)
