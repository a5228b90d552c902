"""Parameter-server training of Fluid-style Programs. `import psfluid as fluid` stands in for `paddle.fluid`."""

# The package `psfluid.data` is loaded first, since loading it later would put it in place of the function `data`.
import psfluid.data
from psfluid.api import (
    average,
    backward,
    clip,
    contrib,
    core,
    debug,
    evaluation,
    initializer,
    io,
    layer_helper,
    layers,
    metrics,
    nets,
    optimizer,
    profiler,
    regularizer,
    transpiler,
    unique_name,
)
from psfluid.api import paths as _paths
from psfluid.api.backward import gradients
from psfluid.api.compiled import BuildStrategy, CompiledProgram, ExecutionStrategy
from psfluid.api.core import LoDTensorArray
from psfluid.api.custom import operator
from psfluid.api.environment import CUDAPlace, cpu_places, cuda_places, is_compiled_with_cuda, require_version
from psfluid.api.executor import Executor, global_scope, scope_guard
from psfluid.api.feeder import DataFeeder, create_lod_tensor, create_random_int_lodtensor
from psfluid.api.flags import get_flags, set_flags
from psfluid.api.framework import in_dygraph_mode, name_scope
from psfluid.api.io.state import load, load_program_state, save, set_program_state
from psfluid.api.layers.dense import appending_embedding as embedding
from psfluid.api.layers.indexing import appending_one_hot as one_hot
from psfluid.api.layers.inputs import checked_data as data
from psfluid.api.parallel_executor import ParallelExecutor
from psfluid.api.param_attr import ParamAttr
from psfluid.api.program import (
    Block,
    Operator,
    Program,
    default_main_program,
    default_startup_program,
    device_guard,
    program_guard,
)
from psfluid.api.readers.datasets import DatasetFactory, InMemoryDataset, QueueDataset
from psfluid.api.readers.running import FetchHandler
from psfluid.api.train import train
from psfluid.api.transpiler import DistributeTranspiler, DistributeTranspilerConfig, memory_optimize, release_memory
from psfluid.api.variable import Variable
from psfluid.cluster.stopping import EarlyStopping
from psfluid.ir.types import VarType
from psfluid.models import load_model
from psfluid.ps.transport.tls import Tls
from psfluid.runtime.place import CPUPlace
from psfluid.runtime.scope import Scope
from psfluid.runtime.tensor import Tensor
from psfluid.runtime.tensor import Tensor as LoDTensor
from psfluid.version import __version__

_paths.install()
