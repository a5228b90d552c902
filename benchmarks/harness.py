"""The launcher and stopwatch that every peer script shares (Linux, Python 3.7+).

The launcher makes the batches, then starts the script again once per process. Trainers run
without end and publish their step count in a shared file. The launcher reads all counts at the
start and end of one window, so every trainer is timed over the same seconds, then kills the job.
"""

import argparse
import contextlib
import glob
import itertools
import json
import mmap
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections import namedtuple

import workloads

Progress = namedtuple("Progress", "steps time loss first_time first_loss")
RECORD = struct.Struct("5d")
WARMUP_STEPS = 10
STALL_SECONDS = float(os.environ.get("STALL_SECONDS", 120))
# Every peer gets huge pages, and a malloc that keeps its memory between steps (glibc 2.35+).
ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432"
    ":glibc.malloc.trim_threshold=1073741824"
}


def parser(doc, modes, names=tuple(workloads.WORKLOADS)):
    p = argparse.ArgumentParser(description=doc)
    p.add_argument("workload", choices=names)
    p.add_argument("--mode", choices=modes, default=modes[0])
    p.add_argument("--trainers", type=int, default=2)
    p.add_argument("--pservers", type=int, default=1)
    p.add_argument("--seconds", type=float, default=8)
    p.add_argument("--warmup", type=float, default=2, help="seconds to run before timing")
    p.add_argument("--threads", type=int, help="compute threads per process")
    for internal in ("--role", "--dir", "--ports"):
        p.add_argument(internal, help=argparse.SUPPRESS)
    p.add_argument("--index", type=int, help=argparse.SUPPRESS)
    return p


def parse(p, local_threads=None):
    """local_threads maps a workload to its best thread count in local mode."""
    args = p.parse_args()
    if args.mode == "local":
        args.trainers, args.pservers = 1, 0
        args.threads = args.threads or (local_threads or {}).get(args.workload)
    elif args.workload == "lstm":
        p.error("lstm runs in local mode only")
    args.threads = args.threads or 1
    if args.ports:
        addresses = ["127.0.0.1:" + port for port in args.ports.split(",")]
        args.server_addresses = addresses[: args.pservers]
        args.trainer_addresses = addresses[args.pservers :]
    return args


def load_batches(args):
    with open(os.path.join(args.dir, f"batches{args.index}"), "rb") as f:
        return pickle.load(f)


def wait_for_servers(args):
    for address in args.server_addresses:
        host, port = address.split(":")
        while True:
            try:
                socket.create_connection((host, int(port))).close()
                break
            except ConnectionRefusedError:
                time.sleep(0.05)


def reporter(args, version):
    """Returns the function that a trainer calls with the loss after every step."""
    with open(os.path.join(args.dir, "version"), "w") as f:
        f.write(version)
    with open(os.path.join(args.dir, f"progress{args.index}"), "r+b") as f:
        shared = mmap.mmap(f.fileno(), 0)
    steps, smooth, first = 0, 0.0, None

    def report(loss):
        nonlocal steps, smooth, first
        now = time.monotonic()
        steps += 1
        smooth += max(0.1, 1 / steps) * (loss - smooth)
        first = first or (now, loss)
        shared[:] = RECORD.pack(steps, now, smooth, *first)

    return report


def train(args, version, step, batches):
    """Calls step(batch), which returns the loss as a float, until the process is killed."""
    report = reporter(args, version)
    for batch in itertools.cycle(batches):
        report(step(batch))


def _free_ports(count):
    sockets = [socket.socket() for _ in range(count)]
    for s in sockets:
        s.bind(("127.0.0.1", 0))
    ports = [str(s.getsockname()[1]) for s in sockets]
    for s in sockets:
        s.close()
    return ",".join(ports)


def _read(path):
    try:
        with open(path, errors="replace") as f:
            return f.read()
    except OSError:  # the process has ended
        return ""


def old_mkl_env():
    """MKL 2019 avoids its AVX2 kernels on AMD processors unless it is told to use them."""
    cpu = _read("/proc/cpuinfo")
    return {"MKL_DEBUG_CPU_TYPE": "5"} if "AuthenticAMD" in cpu and " avx2 " in cpu else {}


def _descendants():
    parents = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        stat = _read(path)
        if stat:
            parents[int(stat.split()[0])] = int(stat.rpartition(")")[2].split()[1])
    found = [os.getpid()]
    for pid in found:
        found.extend(child for child, parent in parents.items() if parent == pid)
    return found[1:]


def _peak_rss_mb():
    lines = "".join(_read(f"/proc/{pid}/status") for pid in _descendants()).splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) // 1024


def _cpu_seconds():
    stats = [_read(f"/proc/{pid}/stat").rpartition(")")[2].split() for pid in _descendants()]
    return sum(int(tick) for stat in stats for tick in stat[11:13]) / os.sysconf("SC_CLK_TCK")


class Job:
    def __init__(self, args, directory, env):
        self.args, self.dir, self.processes = args, directory, {}
        self.ports = _free_ports(args.pservers + args.trainers)
        threads = str(args.threads)
        self.env = {**ALLOCATOR, **env, **os.environ}
        self.env.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
        self.env.setdefault("OPENBLAS_NUM_THREADS", "1")
        for i in range(args.trainers):
            with open(os.path.join(directory, f"batches{i}"), "wb") as f:
                pickle.dump(workloads.batches(args.workload, i), f)
            with open(os.path.join(directory, f"progress{i}"), "wb") as f:
                f.write(bytes(RECORD.size))

    def start(self, role, index):
        internal = ["--role", role, "--index", str(index), "--dir", self.dir, "--ports", self.ports]
        command = [sys.executable, os.path.abspath(sys.argv[0]), *sys.argv[1:], *internal]
        name = f"{role}{index}"
        with open(os.path.join(self.dir, name + ".log"), "a") as log:
            self.processes[name] = subprocess.Popen(command, env=self.env, cwd=self.dir, stdout=log, stderr=log)

    def progress(self):
        records = []
        for i in range(self.args.trainers):
            with open(os.path.join(self.dir, f"progress{i}"), "rb") as f:
                records.append(Progress(*RECORD.unpack(f.read())))
        return records

    def wait_for_steps(self, floors):
        """Returns the progress once every trainer has passed its floor; exits if the job died."""
        deadline = time.monotonic() + STALL_SECONDS
        while time.monotonic() < deadline:
            if any(p.poll() is not None for p in self.processes.values()):
                break
            records = self.progress()
            if all(r.steps > floor for r, floor in zip(records, floors)):
                return records
            time.sleep(0.05)
        for name, p in self.processes.items():
            log = _read(os.path.join(self.dir, name + ".log"))
            print(f"--- {name} (exit {p.poll()})\n{log[-3000:]}", file=sys.stderr)
        sys.exit("the job died or stalled")

    def kill(self):
        for pid in _descendants():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for p in self.processes.values():
            p.wait()


def run(peer, args, trainer=None, server=None, driver=None, env=None, finish=None):
    """In the launcher, times the job and prints the result. In a child, plays the child's role.

    A peer gives `trainer` and perhaps `server`, or a `driver` that starts both by itself.
    `finish(job)` is called after the timed window, and returns figures that replace the launcher's.
    """
    if args.role:
        return {"trainer": trainer, "server": server, "driver": driver}[args.role](args)
    roles = [("server", i) for i in range(args.pservers) if server]
    roles += [("driver", 0)] if driver else [("trainer", i) for i in range(args.trainers)]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with tempfile.TemporaryDirectory(prefix="peer") as directory:
        job = Job(args, directory, env or {})
        try:
            launched = time.monotonic()
            for role, index in roles:
                job.start(role, index)
            warm = job.wait_for_steps([WARMUP_STEPS] * args.trainers)
            time.sleep(args.warmup)
            before = job.wait_for_steps([r.steps for r in warm])
            cpu = _cpu_seconds()
            time.sleep(args.seconds)
            cores = (_cpu_seconds() - cpu) / args.seconds
            after = job.wait_for_steps([r.steps for r in job.progress()])
            rss = _peak_rss_mb()
            final = finish(job) if finish else {}
        finally:
            job.kill()
        version = _read(os.path.join(directory, "version"))
    steps_per_s = sum((b.steps - a.steps) / (b.time - a.time) for a, b in zip(before, after))
    print(
        json.dumps(
            {
                "peer": peer,
                "version": version,
                "workload": args.workload,
                "mode": args.mode,
                "samples_per_s": round(steps_per_s * workloads.WORKLOADS[args.workload].batch),
                "first_loss": round(min(after, key=lambda r: r.first_time).first_loss, 4),
                "last_loss": round(sum(r.loss for r in after) / len(after), 4),
                "startup_s": round(max(r.first_time for r in after) - launched, 2),
                "peak_rss_mb": rss,
                "busy_cores": round(cores, 2),
                "steps": int(sum(r.steps for r in after)),
                "trainers": args.trainers,
                "threads": args.threads,
                **final,
            }
        )
    )
