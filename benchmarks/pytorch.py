"""PyTorch: one process, or sync data parallelism (DDP over gloo, sparse table gradients)."""

import os

import harness
import workloads


def setup(args):
    import torch

    torch.set_num_threads(args.threads)
    torch.set_num_interop_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    return torch


def load_batches(args):
    import torch

    batches = harness.load_batches(args)
    if args.workload == "lstm":
        batches = [workloads.padded(batch, args.groups) for batch in batches]
    return [
        {k: [torch.from_numpy(m) for m in v] if k == "masks" else torch.from_numpy(v) for k, v in batch.items()}
        for batch in batches
    ]


def dense_model(name):
    """Everything above the table, as a module that maps (looked-up rows, batch) to the loss."""
    import torch
    from torch import nn
    from torch.nn import functional as F

    w = workloads.WORKLOADS[name]

    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            stack = []
            for inputs, outputs in zip(w.layers, w.layers[1:]):
                stack += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
                nn.init.xavier_uniform_(stack[-2].weight)
                nn.init.zeros_(stack[-2].bias)
            self.stack = nn.Sequential(*stack[:-1])
            if name == "lstm":
                self.lstm = nn.LSTM(w.table[1], workloads.LSTM_HIDDEN)

        def forward(self, rows, batch):
            y = batch["y"]
            if name == "lstm":  # padded input takes oneDNN's fused kernel; packed input does not
                blocks = rows.split([mask.numel() for mask in batch["masks"]])
                h = torch.cat(
                    [
                        (self.lstm(block.view(*mask.shape[:2], -1))[0] + mask).max(0)[0]
                        for block, mask in zip(blocks, batch["masks"])
                    ]
                )
            elif rows is None:
                h = batch["x"]
            else:
                h = rows.view(len(y), -1)
                if "x" in batch:
                    h = torch.cat([h, batch["x"]], 1)
            out = self.stack(h)
            if w.loss == "softmax":
                return F.cross_entropy(out, y.view(-1))
            if w.loss == "logistic":
                return F.binary_cross_entropy_with_logits(out, y)
            return F.mse_loss(out, y)

    return Dense()


def dense_optimizer(w, parameters):
    from torch import optim

    if w.optimizer == "adam":
        return optim.Adam(parameters, w.lr, fused=True)
    if w.optimizer == "adagrad":
        return optim.Adagrad(parameters, w.lr, eps=workloads.ADAGRAD_EPS, fused=True)
    momentum = workloads.MOMENTUM if w.optimizer == "momentum" else 0
    return optim.SGD(parameters, w.lr, momentum, fused=True)


class Table:
    """An embedding table whose optimizer gathers the touched rows, updates and scatters them.

    The arithmetic is that of torch.optim's SparseAdam and sparse Adagrad, which are slower.
    """

    def __init__(self, w):
        import torch

        self.w, self.steps = w, 0
        self.weight = torch.empty(w.table).uniform_(-workloads.TABLE_INIT, workloads.TABLE_INIT)
        self.state = [torch.zeros(w.table) for _ in range(2 if w.optimizer == "adam" else 1)]

    def update(self, ids, grad):
        """ids holds no repeats."""
        tensors = [self.weight, *self.state]
        rows = [tensor.index_select(0, ids) for tensor in tensors]
        self.steps += 1
        if self.w.optimizer == "adam":
            weight, mean, square = rows
            beta1, beta2 = workloads.ADAM_BETAS
            mean.lerp_(grad, 1 - beta1)
            square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            rate = self.w.lr * (1 - beta2**self.steps) ** 0.5 / (1 - beta1**self.steps)
            weight.addcdiv_(mean, square.sqrt().add_(workloads.ADAM_EPS), value=-rate)
        else:
            weight, square = rows
            square.addcmul_(grad, grad)
            weight.addcdiv_(grad, square.sqrt().add_(workloads.ADAGRAD_EPS), value=-self.w.lr)
        for tensor, new in zip(tensors, rows):
            if tensor.is_cuda:
                tensor.index_copy_(0, ids, new)
            else:
                tensor.numpy()[ids.numpy()] = new.numpy()  # whole rows; faster than index_copy_


def unique(ids):
    """Returns the distinct ids and, for each id, its position among them."""
    import numpy as np
    import torch

    return map(torch.from_numpy, np.unique(ids.numpy().ravel(), return_inverse=True))


def sum_rows(grad, positions, count):
    return grad.new_zeros(count, grad.shape[1]).index_add_(0, positions, grad)


def trainer(args):
    torch = setup(args)
    w = workloads.WORKLOADS[args.workload]
    dense = dense_model(args.workload)
    optimizers = [dense_optimizer(w, dense.parameters())]
    table = Table(w) if w.table and args.table == "rows" else None

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = torch.compile(dense) if args.compile else dense
            self.embedding = None
            if w.table and args.table == "optim":
                self.embedding = torch.nn.Embedding.from_pretrained(
                    torch.empty(w.table).uniform_(-workloads.TABLE_INIT, workloads.TABLE_INIT),
                    freeze=False,
                    sparse=True,
                )

        def forward(self, rows, batch):
            return self.dense(self.embedding(batch["ids"]) if self.embedding else rows, batch)

    model = Model()
    if model.embedding:
        weight = [model.embedding.weight]
        optimizers.append(
            torch.optim.SparseAdam(weight, w.lr)
            if w.optimizer == "adam"
            else torch.optim.Adagrad(weight, w.lr, eps=workloads.ADAGRAD_EPS)
        )
    if args.mode == "sync":
        torch.distributed.init_process_group(
            "gloo", "file://" + os.path.join(args.dir, "store"), rank=args.index, world_size=args.trainers
        )
        # All replicas start from one seed, so nothing needs to be broadcast.
        model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False, gradient_as_bucket_view=True)

    def all_reduce_rows(ids, grad):
        """The sparse all-reduce that DDP does for nn.Embedding(sparse=True)."""
        sparse = torch.sparse_coo_tensor(
            ids[None], grad.div_(args.trainers), w.table, is_coalesced=True, check_invariants=False
        )
        torch.distributed.all_reduce(sparse)
        return sparse._indices()[0], sparse._values()

    def step(batch):
        rows = None
        if table:
            rows = table.weight.index_select(0, batch["ids"].view(-1)).requires_grad_()
        loss = model(rows, batch)
        loss.backward()
        if table:
            ids, positions = unique(batch["ids"])
            grad = sum_rows(rows.grad, positions, len(ids))
            table.update(*(all_reduce_rows(ids, grad) if args.mode == "sync" else (ids, grad)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    harness.train(args, torch.__version__, step, load_batches(args))


if __name__ == "__main__":
    parser = harness.parser(__doc__, ["local", "sync"])
    parser.add_argument(
        "--table",
        choices=["rows", "optim"],
        default="rows",
        help="optim: plain nn.Embedding(sparse=True) with torch.optim",
    )
    parser.add_argument("--compile", type=int, default=0)
    parser.add_argument("--groups", type=int, default=4, help="lstm: padded blocks per batch")
    args = harness.parse(parser, {"ctr": 2, "embed": 2, "mlp": 2, "lstm": 2})
    harness.run("pytorch", args, trainer, env={"GLOO_SOCKET_IFNAME": "lo"})
