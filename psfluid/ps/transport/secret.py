"""The secret that the roles of a job share."""

import hmac
import os

MAX_TOKEN_BYTES = 1024  # gRPC drops calls with much metadata


class Token(str):
    """A string that no repr shows, and so no debugger or traceback that lists a frame's variables."""

    def __repr__(self) -> str:
        return "<token>"

    def on_wire(self) -> bytes:
        """What a call carries."""
        if len(os.fsencode(self)) > MAX_TOKEN_BYTES:
            raise ValueError(f"the token is over the limit of {MAX_TOKEN_BYTES} bytes")
        return os.fsencode(self)

    def admits(self, offered: bytes) -> bool:
        """Whether a call carries this token. The time taken does not tell how much of it was right."""
        return hmac.compare_digest(offered, self.on_wire())
