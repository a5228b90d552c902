"""`fluid.debug`: looking inside a Program as it runs."""

import contextlib
import pdb
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from psfluid.runtime.generated import FILE_PREFIX
from psfluid.runtime.profile import Profile

__all__ = ["Profile", "stepping"]


@contextlib.contextmanager
def stepping() -> Iterator[None]:
    """Open pdb at the top of the first compiled block that runs inside the `with`. Each `next` runs one line of it."""

    def wait_for_a_block(frame: FrameType, event: str, argument: Any) -> Any:
        if not frame.f_code.co_filename.startswith(FILE_PREFIX) or frame.f_code.co_name == "<module>":
            return None
        pdb.Pdb().set_trace(frame)
        return frame.f_trace

    before = sys.gettrace()
    sys.settrace(wait_for_a_block)
    try:
        yield
    finally:
        sys.settrace(before)
