"""PyTorch with FBGEMM's table, the kernel under TorchRec, which fuses backward and update."""

import harness
import pytorch
import workloads


def trainer(args):
    torch = pytorch.setup(args)
    import fbgemm_gpu
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    w = workloads.WORKLOADS[args.workload]
    table = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*w.table, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType.EXACT_ADAGRAD,
        learning_rate=w.lr,
        eps=workloads.ADAGRAD_EPS,
        stochastic_rounding=False,
    )
    table.init_embedding_weights_uniform(-workloads.TABLE_INIT, workloads.TABLE_INIT)
    offsets = torch.arange(w.batch * workloads.SLOTS + 1)  # every id is a bag of its own
    model = pytorch.dense_model(args.workload)
    optimizer = pytorch.dense_optimizer(w, model.parameters())

    def step(batch):
        loss = model(table(batch["ids"].view(-1), offsets), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    version = f"{fbgemm_gpu.__version__} (torch {torch.__version__})"
    harness.train(args, version, step, pytorch.load_batches(args))


if __name__ == "__main__":
    parser = harness.parser(__doc__, ["local"], ["embed"])  # rows must be a multiple of 4 wide
    harness.run("fbgemm", harness.parse(parser, {"embed": 2}), trainer)
