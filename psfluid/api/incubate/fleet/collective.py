"""Collective mode, which is not supported."""

from psfluid.api.incubate.fleet.base.refused import Refused
from psfluid.api.transpiler import NO_COLLECTIVE

fleet = DistributedStrategy = CollectiveOptimizer = Refused(NO_COLLECTIVE)
