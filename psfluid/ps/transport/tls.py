"""TLS as a setting. It holds paths and never keys, so each host reads its own files and no key travels."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import grpc

_FILES = ("certificate", "key", "authority")
_PREFIX = "PSFLUID_TLS_"


@dataclass(frozen=True)
class Tls:
    """The PEM files that encrypt a job's connections. A role reads only those that it needs."""

    certificate: str | os.PathLike  # a server's, followed by any intermediate ones
    key: str | os.PathLike
    authority: str | os.PathLike  # the certificates that are trusted
    server_name: str = ""  # the name in the servers' certificates; by default, the address that is dialled
    mutual: bool = False  # whether trainers and the driver must show a certificate too

    def __post_init__(self) -> None:
        for name in _FILES:
            path = getattr(self, name)
            if not isinstance(path, str | os.PathLike) or not path or "-----" in str(path) or len(str(path)) > 1024:
                raise ValueError(f"the TLS {name} must be the path of a PEM file, and not its contents")
            object.__setattr__(self, name, os.path.abspath(os.path.expanduser(path)))  # actors start elsewhere

    @classmethod
    def from_environment(cls) -> "Tls | None":
        """What the PSFLUID_TLS_* variables say, if any is set. A slip in them is an error, and never means no TLS."""
        given = {
            name.removeprefix(_PREFIX).lower(): value
            for name, value in os.environ.items()
            if name.startswith(_PREFIX) and value
        }
        if not given:
            return None
        if unknown := given.keys() - {*_FILES, "server_name", "mutual"}:
            raise ValueError(
                f"{_PREFIX}{min(unknown).upper()} is no setting: "
                "those of TLS are CERTIFICATE, KEY, AUTHORITY, SERVER_NAME and MUTUAL"
            )
        if missing := [_PREFIX + name.upper() for name in _FILES if name not in given]:
            raise ValueError(f"TLS is partly set up: it also needs {' and '.join(missing)}")
        if (mutual := given.pop("mutual", "0")) not in ("0", "1"):
            raise ValueError(f"{_PREFIX}MUTUAL must be 0 or 1")
        return cls(**given, mutual=mutual == "1")

    def check(self) -> None:
        """Raise unless a client with these files would accept a server with them. gRPC would not say why not."""
        client, server = self._context(ssl.PROTOCOL_TLS_CLIENT, self.mutual), self._context(ssl.PROTOCOL_TLS_SERVER)
        client.check_hostname = bool(self.server_name)
        server.verify_mode = ssl.CERT_REQUIRED if self.mutual else ssl.CERT_NONE
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        ends = client.wrap_bio(down, up, False, self.server_name or None), server.wrap_bio(up, down, True)
        with _explained(f"the TLS certificate {self.certificate} is refused under the authority {self.authority}"):
            for end in ends * 2:
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()

    def for_server(self) -> "grpc.ServerCredentials":
        """The credentials to listen with."""
        import grpc

        self.check()
        authority = self._read("authority") if self.mutual else None
        return grpc.ssl_server_credentials([(self._read("key"), self._read("certificate"))], authority, self.mutual)

    def for_client(self) -> "grpc.ChannelCredentials":
        """The credentials to dial with."""
        import grpc

        self._context(ssl.PROTOCOL_TLS_CLIENT, self.mutual)
        return grpc.ssl_channel_credentials(
            *map(self._read, ["authority", "key", "certificate"] if self.mutual else ["authority"])
        )

    def _context(self, side: int, shows_certificate: bool = True) -> ssl.SSLContext:
        for name in _FILES if shows_certificate else ["authority"]:
            self._read(name)  # `ssl` does not say which file is missing
        context = ssl.SSLContext(side)
        with _explained(f"the TLS authority {self.authority} holds no PEM certificate"):
            context.load_verify_locations(self.authority)
        if shows_certificate:
            with _explained(f"{self.certificate} and {self.key} are not a PEM certificate and its unencrypted key"):
                context.load_cert_chain(self.certificate, self.key, password="")  # None would ask at the terminal
        return context

    def _read(self, name: str) -> bytes:
        path = getattr(self, name)
        try:
            return Path(path).read_bytes()
        except OSError as problem:
            raise type(problem)(f"cannot read the TLS {name} {path}: {problem.strerror}") from None


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as problem:
        why = getattr(problem, "verify_message", None) or (problem.reason or "unreadable").replace("_", " ").lower()
        raise ValueError(f"{what}: {why}") from None
