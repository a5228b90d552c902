"""Check psfluid on a GPU, without Ray or pytest: twins, fused kernels, operators, trainers and the conformance cases.

`make gpu-checks` runs this. With --stand-in, the test device takes the GPU's place, and g++ builds its kernels.
"""

import argparse
import contextlib
import fnmatch
import functools
import io
import json
import os
import runpy
import secrets
import sys
import tempfile
import traceback
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from unittest.mock import patch

from support.optional import do_without_pyarrow

do_without_pyarrow()

import numpy as np  # noqa: E402

import psfluid as fluid  # noqa: E402
from psfluid.cluster.cluster import POLL_SECONDS  # noqa: E402
from psfluid.cluster.driver import Driver  # noqa: E402
from psfluid.cluster.progress import Progress  # noqa: E402
from psfluid.cluster.trainer import TrainerLoop  # noqa: E402
from psfluid.ps.core import Core  # noqa: E402
from psfluid.ps.job import Job, Shape  # noqa: E402
from psfluid.ps.transport import GrpcConnection, Server  # noqa: E402
from support import distributed, fusion, twins  # noqa: E402
from support.device import StrictPlace  # noqa: E402
from support.programs import fresh  # noqa: E402
from support.samples import SAMPLES  # noqa: E402

CONFORMANCE = Path(__file__).resolve().parents[1] / "conformance"


class ThreadCluster:
    """Servers behind gRPC on loopback, and a thread for each trainer."""

    def __init__(self, job, data, place, stack):
        self._token, trainers = secrets.token_urlsafe(32), range(job.shape.trainers)
        self._threads = stack.enter_context(ThreadPoolExecutor(len(trainers)))
        self._servers = [Server(Core(job, index), "127.0.0.1", self._token) for index in range(job.shape.servers)]
        for server in self._servers:
            stack.callback(server.stop)  # which also ends any trainer's wait
        self._trainers = [TrainerLoop(job, self.dial, rank, data, place) for rank in trainers]

    def dial(self, server, peer):
        return GrpcConnection(self._servers[server].address, peer, self._token, True)

    def call(self, method, *arguments, poll=lambda: None):
        calls = [self._threads.submit(getattr(trainer, method), *arguments) for trainer in self._trainers]
        while True:
            done, pending = wait(calls, POLL_SECONDS, FIRST_EXCEPTION)
            results = [call.result() for call in calls if call in done]
            if not pending:
                return results
            poll()


def cluster_losses(height, mode, place):
    loss = fluid.layers.mean(distributed.click_model(height))
    fluid.optimizer.Adam(0.01).minimize(loss)
    program, shape, progress = loss.block.program, Shape(2, 2, mode, geo_steps=2), Progress(1, None)
    job = Job(shape.split(program.ir, loss.name), shape, program.startup.ir, 7)
    data = distributed.source_of(distributed.click_batches([64] * 10, [48] * 10, height=height))
    with contextlib.ExitStack() as stack:
        Driver(job, ThreadCluster(job, data, place, stack), progress, lambda _: None, 120).run({})
    return progress.losses


def trainers_match_the_cpu(height, mode, place):
    with fresh():
        want = cluster_losses(height, mode, fluid.CPUPlace())
    assert len(want) >= 10
    np.testing.assert_allclose(cluster_losses(height, mode, place), want, rtol=1e-4)


def conforms(suite, case, expected, place):
    start = fluid.Executor.__init__
    with patch.object(fluid.Executor, "__init__", lambda self, *_, **__: start(self, place)):
        values = {key: suite["encode"](value) for key, value in case(fluid).items()}
    problem = suite["compare"](expected, values, case.tol)
    assert problem is None, problem


def checks(place):
    """The name and the function of each."""
    for check in twins.CHECKS:
        yield f"twins/{check.__name__}", functools.partial(check, place.like)
    yield "uploads", functools.partial(twins.uploads, place.like)
    for model in fusion.MODELS:
        yield f"fusion/{model.__name__}", functools.partial(fusion.trains, model, place)
    for dtype in twins.FLOATS:
        yield f"fusion/special values/{dtype}", functools.partial(fusion.special_values, dtype, place)
    for dtype in (*twins.NUMBERS, "bool"):
        yield f"fusion/ufuncs/{dtype}", functools.partial(fusion.ufuncs, dtype, place)
    for key in SAMPLES:
        yield f"operators/{key}", functools.partial(fusion.sample, key, "float32", place)
    for height, mode in ((50, "sync"), (None, "sync"), (None, "geo")):
        yield f"trainers/{mode} {height or 'hashed'}", functools.partial(trainers_match_the_cpu, height, mode, place)
    sys.path.append(str(CONFORMANCE))
    suite = runpy.run_path(str(CONFORMANCE / "run.py"))
    for group in sorted(path.stem for path in CONFORMANCE.glob("cases/*.py")):
        expected = json.loads((CONFORMANCE / "expected" / f"{group}.json").read_text())
        for name, case in suite["load_group"](CONFORMANCE, group).items():
            yield f"conformance/{group}/{name}", functools.partial(conforms, suite, case, expected[name], place)


def passes(name, check):
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), fresh():  # noqa: SIM117
            with contextlib.redirect_stdout(io.StringIO()):
                check()
    except Exception:
        print(f"FAIL {name}\n{traceback.format_exc(-4)}", flush=True)
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs, such as 'twins/*'")
    parser.add_argument("--stand-in", action="store_true")
    args = parser.parse_args()
    os.environ["CPU_NUM"] = "1"
    place = StrictPlace() if args.stand_in else fluid.CUDAPlace(0)
    chosen = (item for item in checks(place) if any(fnmatch.fnmatch(item[0], glob) for glob in args.patterns))
    with twins.emulated() if args.stand_in else contextlib.nullcontext():
        results = [passes(*item) for item in chosen]
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return not (results and all(results))


if __name__ == "__main__":
    sys.exit(main())
