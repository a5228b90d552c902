"""job.py FOLDER [OPTION=JSON...]: a small job that writes its result to FOLDER/result.json.

While FOLDER/hold exists, it stops at batch 30 and makes FOLDER/held. While FOLDER/slow exists, it goes slowly.
"""

import json
import socket
import sys
import time
from pathlib import Path

import numpy as np

import psfluid as fluid

folder = Path(sys.argv[1]).resolve()
options = {name: json.loads(value) for name, value in (word.split("=", 1) for word in sys.argv[2:])}
batches = options.pop("batches", 60)


def data(rank, trainers, epoch):
    (folder / f"trainer-{rank}").write_text(socket.gethostname())
    rng = np.random.default_rng([rank, epoch])
    for index in range(batches):
        while index == 30 and (folder / "hold").exists():
            (folder / "held").touch()
            time.sleep(0.05)
        if (folder / "slow").exists():
            time.sleep(0.05)
        batch = rng.integers(500, size=(16, 3))
        yield {"ids": batch, "click": (batch[:, :1] % 2).astype("float32")}


fluid.default_startup_program().random_seed = 1
ids, click = fluid.data("ids", [None, 3], "int64"), fluid.data("click", [None, 1])
logit = fluid.layers.fc(fluid.embedding(ids, size=[None, 4], param_attr="table"), 1)
loss = fluid.layers.mean(fluid.layers.sigmoid_cross_entropy_with_logits(logit, click))
fluid.optimizer.Adam(0.05).minimize(loss)

if options.pop("joined", False):
    import ray

    ray.init()
result = fluid.train(loss, data, checkpoint_dir=folder / "checkpoints", **{"checkpoint_steps": 10, **options})
rows = fluid.global_scope().get("table").read(np.arange(500)).ravel().tolist()
(folder / "result.json").write_text(json.dumps({"losses": result.losses, "rows": rows, "restarts": result.restarts}))
print(f"trained for {len(result.losses)} steps")
