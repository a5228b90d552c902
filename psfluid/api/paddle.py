"""What `import paddle` gives to a script under `psfluid run`."""

import sys

from psfluid.api.environment import FLUID_VERSION
from psfluid.api.readers.decorators import batch

__all__ = ["batch", "fluid"]
__version__ = FLUID_VERSION
fluid = sys.modules["psfluid"]
