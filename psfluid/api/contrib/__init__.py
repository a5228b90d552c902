"""`fluid.contrib`."""

from psfluid.api.contrib import layers as layers
from psfluid.api.contrib import reader as reader
from psfluid.api.contrib.memory import memory_usage as memory_usage
