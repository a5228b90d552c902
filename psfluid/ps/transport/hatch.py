"""A pipe through which a server hands a peer on its own host the header of a reply.

The tensors are in shared memory already. On the stream the header would wake four threads in turn, and here one.
"""

import io
import os
import select
from collections.abc import Callable

_ON_THE_STREAM = b"\0"  # in place of a frame that a pipe cannot take at once
_LOOK_MILLISECONDS = 100


class OwnHatch:
    """The server's end."""

    def __init__(self) -> None:
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        self._reading, self._writing = io.FileIO(reading), io.FileIO(writing, "w")
        self.fd = reading

    def hand_over(self, frames: list[bytes]) -> list[bytes]:
        """Pass on a reply without waiting, and return those of its frames that must go on the stream.

        Requests and replies alternate, so the pipe is empty. A peer that breaks that rule garbles only its own replies.
        """
        fits = len(frames[0]) <= select.PIPE_BUF
        self._writing.write(frames[0] if fits else _ON_THE_STREAM)
        return frames[fits:]

    def close(self) -> None:
        self._writing.close()
        self._reading.close()


class PeerHatch:
    """The peer's end. `pid` is known to be the server's. Raises OSError if the pipe does not open."""

    def __init__(self, pid: int, fd: int) -> None:
        self._file = io.FileIO(os.open(f"/proc/{pid}/fd/{fd}", os.O_RDONLY | os.O_NONBLOCK))
        self._poll = select.poll()
        self._poll.register(self._file, select.POLLIN)

    def take(self, has_ended: Callable[[], bool]) -> bytes | None:
        """The next reply's frame, or None if it is the stream that has it, or that knows why there is none."""
        while not self._poll.poll(_LOOK_MILLISECONDS):
            if has_ended():
                return None
        try:
            frame = self._file.read(select.PIPE_BUF)
        except ValueError:  # another thread has closed it
            return None
        return frame if frame and frame != _ON_THE_STREAM else None

    def close(self) -> None:
        self._file.close()
