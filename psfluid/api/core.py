"""`fluid.core`: the names that scripts take from Fluid's C++ half."""

import numpy as np

from psfluid.api.environment import CUDAPlace, get_cuda_device_count, is_compiled_with_cuda
from psfluid.api.readers import EOFException
from psfluid.ir.types import Kind
from psfluid.runtime.place import CPUPlace, Place
from psfluid.runtime.scope import Scope
from psfluid.runtime.tensor import Tensor

__all__ = [
    "CPUPlace",
    "CUDAPlace",
    "EOFException",
    "EnforceNotMet",
    "LoDTensor",
    "LoDTensorArray",
    "Place",
    "Scope",
    "Tensor",
    "VarDesc",
    "get_cuda_device_count",
    "is_compiled_with_cuda",
]

LoDTensor = Tensor
LoDTensorArray = list
EnforceNotMet = ValueError


class VarDesc:
    """The namespace of `VarType`."""

    class VarType:
        """What `Variable.dtype` and `Variable.type` are compared with."""

        BOOL, UINT8, INT8 = map(np.dtype, ("bool", "uint8", "int8"))
        INT16, INT32, INT64 = map(np.dtype, ("int16", "int32", "int64"))
        FP16, FP32, FP64 = map(np.dtype, ("float16", "float32", "float64"))
        LOD_TENSOR, SELECTED_ROWS, LOD_TENSOR_ARRAY, RAW = Kind.TENSOR, Kind.ROWS, Kind.ARRAY, Kind.OPAQUE
        # Scripts test for these to leave them out. No variable here is of such a type.
        FEED_MINIBATCH, FETCH_LIST, READER, STEP_SCOPES = "feed", "fetch", "reader", "step scopes"
