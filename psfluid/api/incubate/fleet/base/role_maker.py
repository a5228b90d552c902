"""Role makers: who this process is in its cluster."""

import os
from collections.abc import Sequence
from typing import Any

from psfluid.api.incubate.fleet.base.refused import Refused
from psfluid.api.transpiler import NO_COLLECTIVE


class Role:
    """A process trains or serves."""

    WORKER = 1
    SERVER = 2


class RoleMakerBase:
    """A subclass calls `_assign`, at the latest in `generate_role`."""

    _fleet: Any = None  # the one that was initialized with it
    _role: int | None = None
    _worker_endpoints: Sequence[str] = ()

    def generate_role(self) -> None:
        """Find out the role, if it is not known yet."""

    def is_worker(self) -> bool:
        return self._known()._role == Role.WORKER

    def is_server(self) -> bool:
        return self._known()._role == Role.SERVER

    def is_first_worker(self) -> bool:
        return self.is_worker() and self._current_id == 0

    def worker_index(self) -> int:
        """This process's index among those of its role."""
        return self._known()._current_id

    server_index = worker_index

    def worker_num(self) -> int:
        return self._known()._worker_num

    def server_num(self) -> int:
        return len(self.get_pserver_endpoints())

    def get_trainer_endpoints(self) -> list[str]:
        return list(self._known()._worker_endpoints)

    def get_pserver_endpoints(self) -> list[str]:
        return self._known()._server_endpoints

    def barrier_worker(self) -> None:
        self._fleet.barrier_worker()

    _barrier_worker = barrier_worker

    def all_reduce_worker(self, input: Any, output: Any, mode: str = "sum") -> None:
        if mode != "sum":
            raise NotImplementedError(f"all_reduce_worker has only the mode 'sum', not {mode!r}")
        self._fleet.all_reduce_worker(input, output)

    def to_string(self) -> str:
        return f"{'trainer' if self.is_worker() else 'server'} {self._current_id}, servers {self._server_endpoints}"

    def _known(self) -> "RoleMakerBase":
        self.generate_role()
        return self

    def _assign(self, role: int, index: int, trainers: int, endpoints: list[str]) -> None:
        if role not in (Role.WORKER, Role.SERVER):
            raise TypeError(f"role must be Role.WORKER or Role.SERVER, not {role!r}")
        if not isinstance(trainers, int) or trainers < 1:
            raise ValueError(f"the number of trainers must be 1 or more, not {trainers!r}")
        name, count = ("trainer", trainers) if role == Role.WORKER else ("server", len(endpoints))
        if index not in range(count):
            raise ValueError(f"a {name}'s id must be from 0 to {count - 1}, not {index!r}")
        self._role, self._current_id, self._worker_num, self._server_endpoints = role, index, trainers, endpoints


class UserDefinedRoleMaker(RoleMakerBase):
    """The role that the script states."""

    def __init__(
        self,
        current_id: int = 0,
        role: int = Role.WORKER,
        worker_num: int = 0,
        server_endpoints: list[str] | None = None,
    ) -> None:
        if not isinstance(server_endpoints, list | tuple) or not server_endpoints:
            raise TypeError(f'server_endpoints must be a list such as ["127.0.0.1:6174"], not {server_endpoints!r}')
        self._assign(role, current_id, worker_num, list(server_endpoints))


class PaddleCloudRoleMaker(RoleMakerBase):
    """The role that the environment gives, as `psfluid launch` sets it."""

    def __init__(self, is_collective: bool = False) -> None:
        if is_collective:
            raise NotImplementedError(NO_COLLECTIVE)

    def generate_role(self) -> None:
        if self._role is not None:
            return
        endpoints = [endpoint.strip() for endpoint in _variable("PADDLE_PSERVERS_IP_PORT_LIST").split(",")]
        trainers, role = _number("PADDLE_TRAINERS_NUM"), _variable("TRAINING_ROLE")
        self._worker_endpoints = list(filter(None, os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")))
        if role == "TRAINER":
            self._assign(Role.WORKER, _number("PADDLE_TRAINER_ID"), trainers, endpoints)
        elif role != "PSERVER":
            raise ValueError(f"TRAINING_ROLE must be TRAINER or PSERVER, not {role!r}")
        elif (own := f"{_variable('POD_IP')}:{_variable('PADDLE_PORT')}") in endpoints:
            self._assign(Role.SERVER, endpoints.index(own), trainers, endpoints)
        else:
            raise ValueError(f"POD_IP and PADDLE_PORT make {own}, which is not in PADDLE_PSERVERS_IP_PORT_LIST")


class GeneralRoleMaker(PaddleCloudRoleMaker):
    """The same. Its settings say where Fluid's roles meet, and these meet at the servers."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()


MPISymetricRoleMaker = Refused("psfluid does not support MPI: use PaddleCloudRoleMaker, with `psfluid launch`")
UserDefinedCollectiveRoleMaker = Refused(NO_COLLECTIVE)


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise ValueError(f"the environment variable {name} is not set: set it, or use `psfluid launch`")
    return os.environ[name].strip()


def _number(name: str) -> int:
    if not (text := _variable(name)).isdecimal():
        raise ValueError(f"the environment variable {name} must be a whole number, not {text!r}")
    return int(text)
