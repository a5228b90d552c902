import numpy as np

import psfluid as fluid
from support.samples import floats, scenario


def product(x, y):
    out = x.block.create_var(shape=x.shape, dtype=x.dtype)
    return fluid.layers.py_func(np.multiply, [x, y], out, lambda x, y, d: (np.multiply(d, y), np.multiply(d, x)), out)


scenario("py_func", product, floats(3, 2, lod=[[1, 2]]), floats(3, 2))
scenario("print", fluid.layers.Print, floats(3, 2, lod=[[1, 2]]))
