"""A cluster of real cores and trainers, in which a seeded scheduler decides what happens next, and what goes wrong.

A line keeps its messages in order, as a stream does, but any of them may wait any length of time. A push or its answer
may be dropped, which makes the trainer send the push again, or may come twice. To drop anything else breaks the line.
"""

from collections import Counter, deque
from functools import partial

from greenlet import getcurrent, greenlet

from psfluid.cluster.trainer import TrainerLoop
from psfluid.ps.core import Core
from psfluid.ps.message import Disconnected
from psfluid.ps.phases import EXCHANGING, Stopwatch
from psfluid.ps.transport.connection import AlternatingConnection
from psfluid.ps.transport.local import _copy
from psfluid.ps.transport.switchboard import Switchboard

MOST_EVENTS = 200_000


class Hang(AssertionError):
    pass


class PowerCut(BaseException):
    """Ends the driver, and with it every other process."""


class Fate:
    """One schedule's random numbers, and its count of the faults that it has dealt."""

    def __init__(self, rng, crashes):
        self.rng, self.faults, self.events, self._crashes = rng, Counter(), 0, crashes
        self._crash_rate, self._mishap_rate = rng.choice([0.002, 0.01, 0.03]), rng.choice([0, 0.05, 0.3])

    def mishap(self, kind):
        return self._deal(kind, self._mishap_rate)

    def crash(self, kind, weight=1.0):
        happens = self._crashes > 0 and self._deal(kind, self._crash_rate * weight)
        self._crashes -= happens
        return happens

    def _deal(self, kind, rate):
        happens = self.rng.random() < rate
        self.faults[kind] += happens
        return happens


class Line(AlternatingConnection):
    """Both ends of a connection, and the messages between them, which are numbered by request."""

    def __init__(self, cluster, server, peer):
        self.server, self.peer, self._cluster, self._fate = server, peer, cluster, cluster.fate
        self._switchboard, self._core = cluster.switchboards[server], cluster.cores[server]
        self.up, self.down, self.broken, self._reply = deque(), deque(), False, None
        self._number = self._handled = 0
        self._pushes = []
        self._switchboard.join(self)

    def deliver(self, reply):
        self.down.append((self._handled, _copy(reply)))

    def cut(self, reason=""):
        self.broken = True
        self.down.clear()

    def close(self):
        if not self.broken:
            self.cut()
            self.up.append(None)  # the server learns of it later

    def carry_up(self):
        if (item := self.up.popleft()) is None:
            return self._switchboard.leave(self)
        number, request = item
        if self._is_dropped(number, request):
            return None
        if request.kind == "push" and self._fate.mishap("repeated"):
            self.up.appendleft(item)
        if request.kind == "push" and request.step > 1 and self._fate.mishap("stale"):
            ((peer, reply),) = self._core.handle(self.peer, self._fate.rng.choice(self._pushes[: request.step - 1]))
            assert (peer, bool(reply.error)) == (self.peer, True), "an old push was not refused"
        self._handled = number
        return self._switchboard.request(self, request)

    def carry_down(self):
        number, reply = self.down.popleft()
        if number == self._number and self._awaiting_reply and not self._is_dropped(number, self._request):
            self._reply = self._reply or reply

    def _is_dropped(self, number, request):
        if request.kind != "push":
            if dropped := self._fate.crash("broken line", 0.2):
                self.close()
        elif (dropped := self._fate.mishap("dropped")) and number == self._number:
            self.up.append((number, request))
        return dropped

    def _send(self, message):
        self._number, self._request, self._reply = self._number + 1, _copy(message), None
        self._pushes += [self._request] * (message.kind == "push")
        if not self.broken:
            self.up.append((self._number, self._request))

    def _receive(self):
        self._cluster.wait(lambda: self._reply or self.broken)
        if self.broken:
            raise Disconnected(f"peer {self.peer} lost server {self.server}")
        return self._reply


class SlowNetwork(Stopwatch):
    """Only exchanges take time, so async trainers pair their pushes whatever this machine's speed."""

    def lap(self, phase):
        self.seconds[phase] += phase == EXCHANGING


class SimulatedCluster:
    """Things happen whenever the driver waits."""

    def __init__(self, data, fate):
        self._data, self.fate, self._driver = data, fate, getcurrent()

    def start(self, job):
        self.cores = [Core(job, index, threaded=False) for index in range(job.shape.servers)]
        self.switchboards = list(map(Switchboard, self.cores))
        self._trainers = [TrainerLoop(job, self.dial, rank, self._data, None) for rank in range(job.shape.trainers)]
        for trainer in self._trainers:
            trainer.worker.stopwatch = SlowNetwork()
        self._lines, self._tasks, self._dead_servers, self._dead_trainers, self._is_noticed = (
            [],
            {},
            set(),
            set(),
            False,
        )
        self._speeds = {}

    def blame(self, error):
        return str(error)

    def dial(self, server, peer):
        if server in self._dead_servers:
            raise Disconnected(f"server {server} is dead")
        self._lines.append(Line(self, server, peer))
        return self._lines[-1]

    def call(self, method, *arguments, poll=lambda: None):
        results = {}

        def run(rank):
            results[rank] = getattr(self._trainers[rank], method)(*arguments)

        ranks = range(len(self._trainers))
        self._tasks = {rank: (greenlet(partial(run, rank)), lambda: True) for rank in ranks}
        try:
            while len(results) < len(ranks):
                if self._is_noticed:
                    raise Disconnected("a process does not answer")
                self._step()
                if self.fate.rng.random() < 0.03:
                    poll()
        finally:
            for task, _ in list(self._tasks.values()):
                if task:
                    task.throw()
            self._tasks = {}
        return [results[rank] for rank in ranks]

    def wait(self, is_ready):
        if getcurrent() is self._driver:
            while not is_ready():
                self._step()
        elif not is_ready():
            self._driver.switch(is_ready)

    def _step(self):
        fate, events = self.fate, {}
        if fate.crash("driver", 0.3):
            raise PowerCut
        if fate.crash("server", 0.3):
            self._kill_server(fate.rng.randrange(len(self.cores)))
        if fate.crash("trainer", 0.3):
            self._dead_trainers.add(fate.rng.randrange(len(self._trainers)))
        for rank, (task, is_ready) in self._tasks.items():
            if not task.dead and rank not in self._dead_trainers and is_ready():
                events["trainer", rank] = partial(self._run, rank)
        for line in self._lines:
            if line.up and line.server not in self._dead_servers:
                events["up", line.server, line.peer] = line.carry_up
            if line.down:
                events["down", line.server, line.peer] = line.carry_down
            if line.peer in self._dead_trainers and not line.broken:  # until then it is as if frozen
                events["hang up", line.server, line.peer] = line.close
        for index, core in enumerate(self.cores):
            if core.saver._steps and index not in self._dead_servers:
                events["save", index] = core.saver.advance
        if (self._dead_servers or self._dead_trainers) and not self._is_noticed:
            events["notice",] = partial(setattr, self, "_is_noticed", True)
        fate.events += 1
        if not events or fate.events > MOST_EVENTS:
            raise Hang(f"after {fate.events} events, these can happen: {list(events)}")
        # Each kind of event keeps a speed of its own, so that some fall far behind.
        speeds = [self._speeds.setdefault(name, fate.rng.choice([1, 10, 100])) for name in events]
        fate.rng.choices(list(events.values()), speeds)[0]()

    def _run(self, rank):
        task = self._tasks[rank][0]
        self._tasks[rank] = task, task.switch()

    def _kill_server(self, index):
        self._dead_servers.add(index)
        for line in self._lines:
            if line.server == index:
                line.cut()
