"""limit.py WORKLOAD: samples a second if two cores ran only its matrix products, timed on one with NumPy."""

import json
import sys
import timeit
from functools import partial

import numpy as np

import workloads

w = workloads.WORKLOADS[sys.argv[1]]
seconds = 0.0
for depth, (inputs, outputs) in enumerate(zip(w.layers, w.layers[1:])):
    x, weight, grad = (
        np.ones(shape, "float32") for shape in [(w.batch, inputs), (inputs, outputs), (w.batch, outputs)]
    )
    products = [(x, weight), (x.T, grad)] + [(grad, weight.T)] * bool(depth or w.table)
    for a, b in products:
        out = a @ b
        seconds += min(timeit.repeat(partial(np.matmul, a, b, out=out), number=1, repeat=30))
print(json.dumps(2 * w.batch / seconds if sys.argv[1] in ("ctr", "embed", "mlp") else None))
