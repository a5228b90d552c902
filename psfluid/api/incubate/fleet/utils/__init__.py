"""`fluid.incubate.fleet.utils`."""
