"""How bytes and CPU time change with the size of a cluster, each of whose processes is a host of its own.

Prints Markdown tables, and with --write puts them into docs/scaling.md, which gives the method. Needs root.
"""

import argparse
import gc
import itertools
import platform
import re
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import NormalDist
from types import SimpleNamespace

import numpy as np

import fluid18
import hosts
import psfluid as fluid
import workloads
from psfluid.cluster import transfer
from psfluid.cluster.actors import ParameterServer, Role, Trainer, Wiring
from psfluid.cluster.cluster import POLL_SECONDS
from psfluid.cluster.local import LocalCluster
from psfluid.cluster.progress import Progress
from psfluid.cluster.watching import Watch
from psfluid.kernels.threads import cores, limit_threads
from psfluid.passes.split import PEERS
from psfluid.ps.client import Client
from psfluid.ps.job import Job, Shape
from psfluid.ps.protocol import DRIVER
from psfluid.ps.transport import Token

PAGE = Path(__file__).resolve().parents[1] / "docs" / "scaling.md"
WIRING = Wiring(shared_memory=False, tls=None, silence_seconds=3600)  # a host may wait long for a core
TOKEN = Token("of a private network")
WARM_STEPS, JOINS, POLLS = 2, 3, 20
FEW_TRAINERS = 8  # beside the full size, whose thousands of threads slow each other down
LINK_BYTES = 25e9 / 8 * 1448 / 1538  # a second's worth of TCP's payload, in frames of 1,500 bytes
SPREAD = 0.05  # assumed: the standard deviation of a trainer's time, as a share of it
CPU, RECEIVED, SENT = range(3)


def job_of(name, trainers, servers):
    program, startup = fluid.Program(), fluid.Program()
    with fluid.program_guard(program, startup), fluid.unique_name.guard():
        loss, optimizer = fluid18.build(fluid, SimpleNamespace(workload=name), (None, workloads.SLOTS, 1))
        optimizer.minimize(loss)
    shape = Shape(trainers, servers)
    return Job(shape.split(program.ir, loss.name), shape, startup.ir, seed=1)


def warmed_feeds(name):
    """The workload's batches, once this process has loaded all that a step needs, for its forks to share."""
    feeds = [batch | {"ids": batch["ids"][..., None]} for batch in workloads.batches(name)]
    cluster = LocalCluster(lambda rank, trainers, epoch: feeds[:2], None)
    cluster.start(job_of(name, 2, 2))
    cluster.call("train", 0)
    return feeds


class TrainerHost(Trainer):
    """Stops in its reader before and after the steps that count, so that the counters are read between steps."""

    def __init__(self, pipe, job, rank, feeds):
        super().__init__()
        self._pipe, self._job, self._rank, self._feeds, self._epoch = pipe, job, rank, feeds, 0

    def meet(self, addresses):
        self.start(self._job, self._rank, self._data, None, addresses, WIRING, TOKEN, 1)

    def stretch(self, steps):
        self._steps, self._epoch = steps, self._epoch + 1
        self.call("train", self._epoch)

    def join(self):
        self._loop.worker.scope.get(PEERS)(np.ones(1))

    def _data(self, rank, trainers, epoch):
        places = itertools.count(rank + 41 * epoch, trainers + 1)
        for steps in (WARM_STEPS, self._steps) if self._steps else ():
            yield from (self._feeds[next(places) % len(self._feeds)] for _ in range(steps))
            self._pipe.send(None)
            self._pipe.recv()


class DriverHost(Role):
    """The driver's own requests."""

    def meet(self, job, addresses):
        self._client = Client(job, lambda server, peer: WIRING.dial(addresses[server], peer, TOKEN), DRIVER)
        self._watch = Watch(self._client, Progress(1, None), lambda _: None, None)
        self.poll()

    def poll(self):
        self._watch.poll()

    def load(self, name):
        """Returns the bytes of the table."""
        type = self._client.job.types[name]
        table = np.broadcast_to(np.ones(type.shape[1], type.dtype), type.shape)
        transfer.load(self._client, {name: table})
        return table.nbytes


def call(group, *method):
    for host in group:
        host.ask(*method)
    return [host.answer() for host in group]


class Cluster:
    """A sync job's servers, trainers and driver."""

    def __init__(self, network, name, feeds, trainers, servers):
        print(f"{name}: {trainers=}, {servers=}", file=sys.stderr)
        self._network, job = network, job_of(name, trainers, servers)
        roles = [
            *[lambda pipe: ParameterServer()] * servers,
            *(lambda pipe, rank=rank: TrainerHost(pipe, job, rank, feeds) for rank in range(trainers)),
            lambda pipe: DriverHost(),
        ]
        *started, self.driver = network.start(roles)
        self.servers, self.trainers = started[:servers], started[servers:]
        for index, host in enumerate(self.servers):
            host.ask("start", job, index, Session(index), WIRING, TOKEN)
        addresses = [host.answer() for host in self.servers]
        call(self.trainers, "meet", addresses)
        call([self.driver], "meet", job, addresses)
        self._idle = 0
        self.connect = self.repeat(1, self.trainers, "stretch", 0)
        call(self.trainers, "join")
        # A waiting stream wakes several times a second, and here a step lasts far longer than between real hosts.
        before, began = network.counters(), time.monotonic()
        time.sleep(1)
        self._idle = (network.counters() - before) / (time.monotonic() - began) * [1, 0, 0]

    @contextmanager
    def counted(self, times=1):
        """Gives what each of the `servers`, the `trainers` and the `driver` has used, for one of so many `times`."""
        before, began, used = self._network.counters(), time.monotonic(), SimpleNamespace()
        yield used
        each = (self._network.counters() - before - self._idle * (time.monotonic() - began)) / times
        servers = len(self.servers)
        used.servers, used.trainers, used.driver = each[:servers], each[servers:-1], each[-1]

    def step(self, trainers, steps):
        """What a step uses when so many trainers have data. The others rest."""
        active = self.trainers[:trainers]
        for host in self.trainers:
            host.ask("stretch", steps if host in active else 0)
        for host in active:
            host.answer()
        with self.counted(steps) as used:
            call(active)
        for host in active:
            host.ask()
        for host in self.trainers:
            host.answer()
        used.trainers = used.trainers[:trainers]
        return used

    def repeat(self, times, group, *method):
        """What one call of all hosts in `group` uses."""
        with self.counted(times) as used:
            for _ in range(times):
                used.answers = call(group, *method)
        return used


class Session:
    """What an actor asks of Ray."""

    embedded = False

    def __init__(self, number):
        self._number = number

    def host(self):
        return hosts.address(self._number)


def measure(network, name, args):
    feeds = warmed_feeds(name)
    gc.collect()
    gc.freeze()  # or a fork's first collection would copy all that it shares
    grid = measure_sizes(network, name, feeds, args)
    counts = sorted({min(FEW_TRAINERS, args.large[0]), args.large[0]})
    runs = [measure_large(network, name, feeds, trainers, args) for trainers in counts]
    return SimpleNamespace(name=name, grid=grid, runs=runs)


def measure_sizes(network, name, feeds, args):
    """A step, by the numbers of trainers and servers."""
    grid = {}
    for servers in args.servers:
        cluster = Cluster(network, name, feeds, max(args.trainers), servers)
        for trainers in args.trainers:
            grid[trainers, servers] = cluster.step(trainers, max(args.steps, 6 * args.steps // trainers))
    network.stop()
    return grid


def measure_large(network, name, feeds, trainers, args):
    """A step with the full number of servers, and all else that a job does."""
    cluster = Cluster(network, name, feeds, trainers, args.large[1])
    run = SimpleNamespace(
        trainers=trainers,
        connect=cluster.connect,
        step=cluster.step(trainers, max(args.steps, 16 * args.steps // trainers)),
        pause=cluster.repeat(1, cluster.trainers, "stretch", 0),
        join=cluster.repeat(JOINS, cluster.trainers, "join"),
        poll=cluster.repeat(POLLS, [cluster.driver], "poll"),
        load=cluster.repeat(1, [cluster.driver], "load", "table"),
    )
    network.stop()
    return run


def table(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ms(seconds):
    return f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f}"


def mean_of(used):
    cpu, received, sent = used.mean(0)
    return f"{ms(cpu)} ms, {received / 1e6:.2f} + {sent / 1e6:.2f} MB"


def grid_tables(results, args):
    machine = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"On {cores()} cores of {machine[1] if machine else platform.machine()}.\n\n" + "\n\n".join(
        table(
            [f"`{found.name}`, a {role[:-1]}'s step", *(f"{n} server{'s' * (n > 1)}" for n in args.servers)],
            [
                [f"{n} trainer{'s' * (n > 1)}", *(mean_of(getattr(found.grid[n, s], role)) for s in args.servers)]
                for n in args.trainers
            ],
        )
        for found in results
        for role in ("servers", "trainers")
    )


def by_run(title, heading, results, cells):
    """A table with a column for each workload and large run, of which `cells` gives a dict."""
    runs = [(found, run) for found in results for run in found.runs]
    columns = [cells(found, run) for found, run in runs]
    header = [title, *(f"`{found.name}`, {heading} {run.trainers} trainers" for found, run in runs)]
    return table(header, [[row, *(column[row] for column in columns)] for row in columns[0]])


def cpu(used):
    return used[..., CPU].mean()


def traffic(used):
    return used[:, RECEIVED] + used[:, SENT]


def large_table(results, args):
    def times(*used):
        return " and ".join(f"{ms(cpu(one))} ms" for one in used)

    def cells(found, run):
        step, moved = run.step, traffic(run.step.servers)
        return {
            "A server's step": mean_of(step.servers),
            "Its CPU for each push": f"{cpu(step.servers) / run.trainers * 1e3:.2f} ms",
            "The busiest server's bytes, of the mean": f"{moved.max() / moved.mean():.0%}",
            "A trainer's step": mean_of(step.trainers),
            "A join: server 0": times(run.join.servers[0]),
            "A poll: the driver and a server": times(run.poll.driver, run.poll.servers),
            "A pause: a trainer and a server": times(run.pause.trainers, run.pause.servers),
            "Connecting: a trainer and a server": times(run.connect.trainers, run.connect.servers),
            "Loading the table: the driver and a server": times(run.load.driver, run.load.servers),
        }

    return by_run(f"{args.large[1]} servers", "with", results, cells)


def projection(results, args):
    trainers, servers = args.large
    slowest = NormalDist().inv_cdf((trainers - 0.375) / (trainers + 0.25))  # in deviations, by Blom's formula

    def cells(found, run):
        step, more = run.step, trainers / run.trainers
        trainer, server = cpu(step.trainers), more * cpu(step.servers)
        alone = cpu(found.grid[max(args.trainers), min(args.servers)].trainers)
        link = max(more * traffic(step.servers).max(), traffic(step.trainers).max()) / LINK_BYTES
        parts = {
            "A trainer's CPU, as with one server": alone,
            f"What {servers} streams add to it": trainer - alone,
            "The barrier: waiting for the slowest": trainer * SPREAD * slowest,
            "The network: the busiest link, in and then out": link,
            "A server's CPU": server,
            "The driver's polls, on a server": cpu(run.poll.servers) / POLL_SECONDS * (trainer + server),
        }
        whole, (loaded,) = sum(parts.values()), run.load.answers
        pause = cpu(run.pause.trainers) + more * cpu(run.pause.servers) + link / 2
        loading = cpu(run.load.driver) + run.load.driver[SENT] / LINK_BYTES
        return {
            **{part: f"{ms(seconds)} ms ({seconds / whole:.0%})" for part, seconds in parts.items()},
            "**A step**": f"**{ms(whole)} ms**",
            "**Examples a second**": f"**{trainers * workloads.WORKLOADS[found.name].batch / whole:,.0f}**",
            "Each join of a loss adds": f"{ms(more * cpu(run.join.servers[0]))} ms",
            "Each pause adds, before any saving or evaluating": f"{ms(pause)} ms",
            "Loading 100 GB of tables takes": f"{loading * 100e9 / loaded:,.0f} s",
        }

    return by_run(f"Projected: {trainers} trainers, {servers} servers, 25 Gb/s", "from", results, cells)


def rewritten(page, sections):
    """The page, with each section between its markers."""
    for name, text in sections.items():
        page, count = re.subn(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>\n{text}\n\n\g<2>", page)
        if count != 1:
            raise ValueError(f"the page must have one section marked {name!r}")
    return page


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=["ctr", "embed"], default=["ctr", "embed"])
    parser.add_argument("--servers", nargs="+", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--trainers", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    parser.add_argument("--large", nargs=2, type=int, default=[100, 20], metavar=("TRAINERS", "SERVERS"))
    parser.add_argument("--steps", type=int, default=2, help="that count, and more with few trainers")
    parser.add_argument("--write", action="store_true", help="rewrite the tables of docs/scaling.md")
    args = parser.parse_args()
    network = hosts.Network()
    limit_threads(1, 1)
    results = [measure(network, name, args) for name in args.workloads]
    makers = {"sizes": grid_tables, "large": large_table, "projection": projection}
    sections = {name: make(results, args) for name, make in makers.items()}
    print(*sections.values(), sep="\n\n")
    if args.write:
        PAGE.write_text(rewritten(PAGE.read_text(), sections))
