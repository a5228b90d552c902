"""`fluid.layers`: functions that add operators to the default Program."""

from psfluid.api.clip import clip_by_norm as clip_by_norm
from psfluid.api.layers.activations import *
from psfluid.api.layers.cells import *
from psfluid.api.layers.control import *
from psfluid.api.layers.decoding import *
from psfluid.api.layers.dense import *
from psfluid.api.layers.indexing import *
from psfluid.api.layers.inputs import *
from psfluid.api.layers.layout import *
from psfluid.api.layers.losses import *
from psfluid.api.layers.math import *
from psfluid.api.layers.measures import *
from psfluid.api.layers.networks import *
from psfluid.api.layers.normalization import *
from psfluid.api.layers.python import *
from psfluid.api.layers.readers import *
from psfluid.api.layers.recurrent import *
from psfluid.api.layers.sampled import *
from psfluid.api.layers.schedules import *
from psfluid.api.layers.sequences import *
from psfluid.api.layers.step_blocks import *
from psfluid.api.layers.tagging import *
from psfluid.api.layers.tensor_arrays import *
from psfluid.api.layers.tensors import *
