"""What `import paddle` gives to a script under `psfluid run`."""

import pkgutil

from psfluid.api.environment import FLUID_VERSION

__version__ = FLUID_VERSION
fluid = pkgutil.resolve_name("psfluid")
batch = fluid.io.batch
