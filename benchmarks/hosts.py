"""Processes that stand for hosts: each has a network namespace of its own, and a veth pair to one bridge.

The bridge is in a private namespace too, so the machine's own network is untouched. Needs Linux, root and iproute2.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import time

import numpy as np
import psutil

CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _leave_network():
    if _libc.unshare(CLONE_NEWNET):
        sys.exit(f"This machine refuses a network namespace, which takes root: {os.strerror(ctypes.get_errno())}")


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _bring_up(link):
    return f"link set dev {link} addrgenmode none", f"link set dev {link} up"  # with no IPv6 chatter to count


def address(number):
    """The IP address of a host."""
    return f"10.0.{number // 250}.{number % 250 + 1}"


def _mac(number):
    return f"02:00:00:00:{number >> 8:02x}:{number & 255:02x}"


class Network:
    """Takes this process off the machine's network for good."""

    def __init__(self):
        _leave_network()
        _ip("link add name switch type bridge mcast_snooping 0", *_bring_up("switch"))
        self._hosts = []

    def start(self, roles):
        """Fork a host for each role, in place of any others. `role(pipe)` makes the object that it then serves."""
        self.stop()
        for number, role in enumerate(roles):
            self._hosts.append(Host(number, role, len(roles)))
        return list(self._hosts)

    def stop(self):
        while self._hosts:
            self._hosts.pop().stop()

    def counters(self):
        """For each host: its CPU seconds, and the bytes that it has received and sent."""
        ports = psutil.net_io_counters(pernic=True, nowrap=False)
        return np.array([(h.cpu_seconds(), ports[h.port].bytes_sent, ports[h.port].bytes_recv) for h in self._hosts])


class Host:
    """A forked process, which shares the modules and the compiled code that this one has loaded."""

    def __init__(self, number, role, count):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, number, role, count), daemon=True
        )
        self._process.start()
        theirs.close()
        self.answer()
        self.port = f"port{self._process.pid}"
        far_end = f"name eth0 address {_mac(number)} netns {self._process.pid}"
        _ip(f"link add name {self.port} master switch type veth peer {far_end}", *_bring_up(self.port))
        self._pipe.send(None)

    def ask(self, *call):
        """Begin a call: a method's name, and its arguments."""
        self._pipe.send(call)

    def answer(self):
        return self._pipe.recv()

    def cpu_seconds(self):
        """Of all its threads, in the kernel too. /proc counts in ticks, which are longer than some steps."""
        clock = ctypes.c_int()
        _libc.clock_getcpuclockid(self._process.pid, ctypes.byref(clock))
        return time.clock_gettime(clock.value)

    def stop(self):
        self._process.kill()
        self._process.join()


def _serve(pipe, number, role, count):
    _leave_network()
    pipe.send(None)
    pipe.recv()
    # All namespaces share one table of learned neighbours, which a hundred hosts would overflow.
    neighbours = (f"neighbour add {address(n)} lladdr {_mac(n)} dev eth0 nud permanent" for n in range(count))
    _ip(f"address add {address(number)}/16 dev eth0", *_bring_up("eth0"), *_bring_up("lo"), *neighbours)
    served = role(pipe)
    while True:
        method, *arguments = pipe.recv()
        pipe.send(getattr(served, method)(*arguments))
