"""The one stored format of models and checkpoints: versioned, chunked, checksummed, and keyed by variable and id."""

from psfluid.ps.store.manifest import StoreError
from psfluid.ps.store.reader import Stored
from psfluid.ps.store.writer import check_writable, save

__all__ = ["StoreError", "Stored", "check_writable", "save"]
