"""Starting the roles of a cluster script by hand."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

from psfluid.cli.stand_in import paddle_environment

SECONDS = 240


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Roles(ExitStack):
    """The processes of one job, in `folder`, which is also their home. None outlives the `with`."""

    def __init__(self, folder, script, trainers=2, servers=1):
        super().__init__()
        self.folder, self.script, self.ports = folder, script, free_ports(servers)
        self.env = {name: value for name, value in paddle_environment(os.environ).items() if name != "PSFLUID_TOKEN"}
        self.env |= {"HOME": str(folder), "PADDLE_TRAINERS_NUM": str(trainers), "OMP_NUM_THREADS": "1"}
        self.env["PADDLE_PSERVERS_IP_PORT_LIST"] = ",".join(f"127.0.0.1:{port}" for port in self.ports)

    def server(self, index, *arguments):
        return self._start(arguments, TRAINING_ROLE="PSERVER", POD_IP="127.0.0.1", PADDLE_PORT=str(self.ports[index]))

    def trainer(self, rank, *arguments):
        return self._start(arguments, TRAINING_ROLE="TRAINER", PADDLE_TRAINER_ID=str(rank))

    def _start(self, arguments, **env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(
            [sys.executable, self.script, *arguments], cwd=self.folder, env=self.env | env, **pipes
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process


def output(process, status=0):
    """What the process printed, once it has ended with `status`."""
    text = process.communicate(timeout=SECONDS)[0]
    assert process.returncode == status, text
    return text
