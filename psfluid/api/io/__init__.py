"""`fluid.io`: saving and loading in Fluid's formats, and reading data."""

from psfluid.api.io.checkpoints import *
from psfluid.api.io.inference import *
from psfluid.api.io.state import *
from psfluid.api.io.variables import *
from psfluid.api.readers.decorators import *
from psfluid.api.readers.loaders import *
