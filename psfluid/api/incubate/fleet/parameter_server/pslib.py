"""PSLib, which is not supported."""

from psfluid.api.incubate.fleet.base.refused import NO_PSLIB, Refused

fleet = PSLib = DownpourOptimizer = Refused(NO_PSLIB)
