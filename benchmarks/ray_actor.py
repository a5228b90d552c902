"""The parameter server that Ray's documentation teaches, sending only the touched table rows.

A server actor holds the model and the optimizer. PyTorch workers compute gradients, which travel
as numpy arrays through the object store. The tutorial's driver schedules every step; here each
worker calls the server itself, once per step, to push its gradients and pull the next weights.
"""

import asyncio
import os

import harness
import pytorch
import workloads


class Server:
    def __init__(self, args):
        self.torch = pytorch.setup(args)
        self.args = args
        w = workloads.WORKLOADS[args.workload]
        self.parameters = list(pytorch.dense_model(args.workload).parameters())
        self.optimizer = pytorch.dense_optimizer(w, self.parameters)
        self.table = pytorch.Table(w) if w.table else None

    def _apply(self, pushes):
        """Each push is (dense gradients, ids, row gradients), already scaled for averaging."""
        torch = self.torch
        for parameter, *grads in zip(self.parameters, *(push[0] for push in pushes)):
            parameter.grad = torch.from_numpy(sum(grads[1:], grads[0]))
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.table:
            ids, grad = ([torch.from_numpy(push[i]) for push in pushes] for i in (1, 2))
            if len(pushes) == 1:
                self.table.update(ids[0], grad[0])
            else:
                ids, positions = pytorch.unique(torch.cat(ids))
                self.table.update(ids, pytorch.sum_rows(torch.cat(grad), positions, len(ids)))

    def _pull(self, ids):
        rows = None
        if self.table:
            rows = self.table.weight.index_select(0, self.torch.from_numpy(ids)).numpy()
        return [p.detach().numpy() for p in self.parameters], rows

    def exchange(self, push, ids):
        """Applies the last step's gradients and returns what the next step needs."""
        if push:
            self._apply([push])
        return self._pull(ids)


class SyncServer(Server):
    """Holds every reply until all workers have pushed."""

    def __init__(self, args):
        super().__init__(args)
        self.pushed, self.applied = [], asyncio.Event()

    async def exchange(self, push, ids):
        if push:
            self.pushed.append(push)
            if len(self.pushed) < self.args.trainers:
                await self.applied.wait()
            else:
                self._apply(self.pushed)
                self.applied.set()
                self.pushed, self.applied = [], asyncio.Event()
        return self._pull(ids)


def work(args, index, server):
    import ray

    torch = pytorch.setup(args)
    args.index = index
    model = pytorch.dense_model(args.workload)
    parameters = list(model.parameters())
    scale = torch.tensor(1 / args.trainers if args.mode == "sync" else 1.0)
    push = None

    def step(batch):
        nonlocal push
        ids = row_grad = None
        if "ids" in batch:
            ids, positions = pytorch.unique(batch["ids"])
            ids = ids.numpy()
        weights, rows = ray.get(server.exchange.remote(push, ids))
        for parameter, weight in zip(parameters, weights):
            parameter.data, parameter.grad = torch.from_numpy(weight), None  # no copy
        if rows is not None:
            rows = torch.from_numpy(rows).index_select(0, positions).requires_grad_()
        loss = model(rows, batch)
        loss.backward(scale)
        if rows is not None:
            row_grad = pytorch.sum_rows(rows.grad, positions, len(ids)).numpy()
        push = [p.grad.numpy() for p in parameters], ids, row_grad
        return loss.item()

    version = f"{ray.__version__} (torch {torch.__version__})"
    harness.train(args, version, step, pytorch.load_batches(args))


def driver(args):
    import ray

    ray.init(
        address="local",
        num_cpus=args.trainers + 1,
        include_dashboard=False,
        object_store_memory=2**30,
        _node_ip_address="127.0.0.1",
        _temp_dir=os.path.join(args.dir, "ray"),
    )
    server = ray.remote(num_cpus=1)(SyncServer if args.mode == "sync" else Server).remote(args)
    task = ray.remote(max_retries=0)(work)
    ray.get([task.remote(args, i, server) for i in range(args.trainers)])


if __name__ == "__main__":
    parser = harness.parser(__doc__, ["sync", "async"], ["ctr", "embed", "mlp", "tiny"])
    args = harness.parse(parser)
    if args.pservers != 1:
        parser.error("this pattern has one server")
    harness.run(
        "ray_actor",
        args,
        driver=driver,
        env={
            "PYTHONPATH": os.path.dirname(os.path.abspath(__file__)),
            "RAY_USAGE_STATS_ENABLED": "0",
        },
    )
