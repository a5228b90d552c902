"""A barrier that Fluid builds from files on HDFS."""

from psfluid.api.incubate.fleet.parameter_server.distribute_transpiler import fleet


def check_all_trainers_ready(ready_path: str, epoch: int) -> None:
    """Wait for all trainers. They meet at the servers, so no file is written."""
    fleet.barrier_worker()
