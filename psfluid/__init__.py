"""Parameter-server training of Fluid-style Programs. `import psfluid as fluid` stands in for `paddle.fluid`."""

from psfluid.api import backward, initializer, layers, optimizer, unique_name
from psfluid.api.backward import gradients
from psfluid.api.executor import Executor, global_scope, scope_guard
from psfluid.api.feeder import DataFeeder, create_lod_tensor, create_random_int_lodtensor
from psfluid.api.layers.dense import appending_embedding as embedding
from psfluid.api.layers.inputs import checked_data as data
from psfluid.api.param_attr import ParamAttr
from psfluid.api.program import Block, Operator, Program, default_main_program, default_startup_program, program_guard
from psfluid.api.variable import Variable
from psfluid.runtime.place import CPUPlace
from psfluid.runtime.scope import Scope
from psfluid.runtime.tensor import Tensor as LoDTensor
from psfluid.version import __version__
