"""`fluid.contrib.reader`."""

from psfluid.api.readers.decorators import distributed_batch_reader

__all__ = ["distributed_batch_reader"]
