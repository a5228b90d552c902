"""Room for a job on a Ray cluster: all that it needs at once, or none, with its servers on different nodes."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

PLACEMENT_SECONDS = 300.0
SERVER, TRAINER = "psfluid_server", "psfluid_trainer"
"""If any node has one of these Ray resources, that role runs only on such nodes, and takes one unit."""

_QUIET_SECONDS = 3.0
_NODE_GROUP = "ray.io/node-group"  # a label of the nodes that KubeRay or an autoscaler starts

Resources = Mapping[str, float]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Need:
    """So many processes of one role, and what each takes."""

    role: str
    count: int
    each: Resources

    def room(self, node: Resources) -> int:
        """How many fit on an idle node."""
        return min(math.floor(node.get(name, 0) / amount) for name, amount in self.each.items())

    def __str__(self) -> str:
        return f"{self.count} {self.role}(s) with {_listed(self.each)} each"


def needs_of(servers: int, trainers: int, gpus: int, nodes: Sequence[Resources]) -> tuple[Need, Need]:
    """What a job takes of a cluster with these nodes."""

    def need(role: str, count: int, marker: str, gpus: int) -> Need:
        each = {"CPU": 1, "GPU": gpus, marker: int(any(marker in node for node in nodes))}
        return Need(role, count, {name: amount for name, amount in each.items() if amount})

    return need("server", servers, SERVER, 0), need("trainer", trainers, TRAINER, gpus)


def misfit(needs: tuple[Need, Need], nodes: Sequence[Resources]) -> str | None:
    """Why a job would not fit on these nodes even if they were idle, or None if it would."""
    rooms = [[need.room(node) for need in needs] for node in nodes]
    limits = [(f"{need.role}(s)", need.count, sum(room[at] for room in rooms)) for at, need in enumerate(needs)]
    # The roles compete for CPUs alone, so these three limits are all that there are.
    both = sum(min(int(node.get("CPU", 0)), sum(room)) for node, room in zip(nodes, rooms, strict=True))
    for what, count, room in [*limits, ("servers and trainers together", needs[0].count + needs[1].count, both)]:
        if count > room:
            total = {name: sum(node.get(name, 0) for node in nodes) for need in needs for name in need.each}
            return (
                f"the job does not fit: it needs {needs[0]} and {needs[1]}. The Ray cluster has {_listed(total)} on "
                f"{len(nodes)} node(s), which is room for {room} {what}, {count - room} too few"
            )
    return None


def live_nodes() -> list[dict[str, Any]]:
    """Ray's record of each node that is up."""
    return [node for node in ray.nodes() if node["Alive"]]


class Placement:
    """A slot for each server and trainer. Ray moves the slots of a lost node to the others.

    A job that does not fit is refused, unless the cluster is one that adds and replaces its own nodes.
    """

    def __init__(self, servers: int, trainers: int, gpus: int = 0) -> None:
        nodes = live_nodes()
        self.servers, self.trainers = needs_of(servers, trainers, gpus, [node["Resources"] for node in nodes])
        if (reason := self._misfit()) and not any(_NODE_GROUP in node["Labels"] for node in nodes):
            raise ValueError(reason)
        self._bundles = [dict(need.each) for need in (self.servers, self.trainers) for _ in range(need.count)]
        self._slots = list(range(len(self._bundles)))
        self._group: PlacementGroup | None = None

    def reserve(self) -> None:
        """Wait until all slots are free at once, so that two jobs never hold half of what each needs."""
        self._group = group = ray.util.placement_group(self._bundles, strategy="SPREAD")
        began, has_said = time.monotonic(), False
        while not group.wait(1):  # briefly, since Ctrl-C cannot interrupt it
            if (waited := time.monotonic() - began) > PLACEMENT_SECONDS:
                raise TimeoutError(f"found no room in {PLACEMENT_SECONDS:g} seconds: {self._shortage()}")
            if waited > _QUIET_SECONDS and not has_said:
                awaited = "the cluster to add nodes" if self._misfit() else "other jobs to make room"
                _log.warning("Waiting for %s: %s", awaited, self._shortage())
                has_said = True
        if self.servers.each == self.trainers.each:  # Ray cannot tell the roles apart, so the servers choose first
            nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
            on_node = [nodes[slot] for slot in self._slots]
            self._slots.sort(key=lambda slot: on_node[:slot].count(on_node[slot]))

    def options(self, process: int) -> dict[str, Any]:
        """The Ray options of an actor, given its number among the servers and then the trainers."""
        slot = self._slots[process]
        each = dict(self._bundles[slot])
        strategy = PlacementGroupSchedulingStrategy(self._group, slot) if self._group else "DEFAULT"
        cpus, gpus = each.pop("CPU"), each.pop("GPU", 0)
        return {"num_cpus": cpus, "num_gpus": gpus, "resources": each, "scheduling_strategy": strategy}

    def close(self) -> None:
        """Give the slots back, or stop waiting for them."""
        if self._group:
            with suppress(ray.exceptions.RayError):
                ray.util.remove_placement_group(self._group)
            self._group = None

    def _misfit(self) -> str | None:
        return misfit((self.servers, self.trainers), [node["Resources"] for node in live_nodes()])

    def _shortage(self) -> str:
        if reason := self._misfit():
            return reason
        free, total = ray.available_resources(), ray.cluster_resources()
        names = {**self.servers.each, **self.trainers.each}
        has = ", ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in names)
        return f"the job needs {self.servers} and {self.trainers}, and the Ray cluster has {has} free"


def _listed(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items())
