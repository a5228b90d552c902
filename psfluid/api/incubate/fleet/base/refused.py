"""Names that a script may import, as many do whatever mode they run in, but not use."""

from typing import Any, NoReturn

NO_PSLIB = "psfluid does not support PSLib: use the fleet of incubate.fleet.parameter_server.distribute_transpiler"


class Refused:
    """Calling it, or asking it for anything, raises NotImplementedError with `reason`."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(self._reason)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else NotImplementedError(self._reason)
