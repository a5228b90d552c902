"""How roles that no driver has started find and trust each other."""

import ipaddress
import itertools
import os
import secrets
import socket
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from psfluid.ps.message import Message
from psfluid.ps.transport import Token

HELLO = "hello"
"""A verb that hand-started servers add to the core's. Its reply has the job's seed and outline."""


def host_and_port(endpoint: str) -> tuple[str, int]:
    """The parts of `host:port`."""
    host, _, port = endpoint.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"a server's endpoint is host:port, such as 127.0.0.1:6174, not {endpoint!r}")
    return host.strip("[]"), int(port)


def job_token(endpoints: Sequence[str]) -> Token:
    """PSFLUID_TOKEN, or if every server is on loopback, the user's own token."""
    if token := os.environ.get("PSFLUID_TOKEN"):
        return Token(token)
    for endpoint in endpoints:
        if not _is_loopback(host_and_port(endpoint)[0]):
            raise PermissionError(
                f"the server {endpoint} is not on loopback, so the job needs a token: "
                "set PSFLUID_TOKEN to the same secret for every role"
            )
    return Token(_own_token(Path.home() / ".psfluid" / "token"))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # any other name could come to mean another address before it is bound
        return host == "localhost" and ipaddress.ip_address(socket.gethostbyname(host)).is_loopback


def _own_token(path: Path) -> str:
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        # Of the roles that start at once, one links its whole file into place, and the others read that.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            print(secrets.token_urlsafe(32), file=draft, flush=True)
            os.link(draft.name, path)
    with path.open() as file:
        status, token = os.fstat(file.fileno()), file.read().strip()
    if status.st_uid != os.getuid() or status.st_mode & 0o077 or not token:
        raise PermissionError(f"{path} must hold a token that only you can read: delete it, and a new one is made")
    return token


def greeting(seed: int, outline: str) -> Message:
    """A server's reply to `HELLO`."""
    text = f"{seed}\n{outline}".encode()
    return Message(HELLO, tensors={HELLO: np.frombuffer(text, np.uint8)})


def agreed_seed(reply: Message, outline: str, endpoint: str) -> int:
    """The seed in the greeting of the server at `endpoint`, if its job is this role's."""
    seed, *theirs = reply.tensors[HELLO].tobytes().decode().split("\n")
    for here, there in itertools.zip_longest(outline.split("\n"), theirs, fillvalue="nothing more"):
        if here != there:
            raise ValueError(
                f"this role's Program or cluster differs from that of the server at {endpoint}: "
                f"where this has {here}, the server has {there}"
            )
    return int(seed)
