import psfluid as fluid
from support.samples import floats, ints, sample, scenario

sample("accuracy", ints(3, 6, 2), ints(3, 6, 1))
scenario(
    "auc", lambda p, y: fluid.layers.auc(p, y, num_thresholds=7, slide_steps=2), floats(9, 2, low=0), ints(2, 9, 1)
)
scenario("ctr_metric_bundle", fluid.contrib.layers.ctr_metric_bundle, floats(4, 1), floats(4, 1))
