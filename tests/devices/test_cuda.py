"""The CUDA twins: run on the host through g++, compiled by NVRTC where CuPy is, and run where a GPU is."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import psfluid as fluid
from psfluid.kernels import division
from psfluid.kernels.device import all_to_host, to_device, to_host
from support import device, twins

needs_gpu = pytest.mark.skipif(not fluid.is_compiled_with_cuda(), reason="needs CuPy and a GPU")
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.fixture
def like():
    found = device.StrictPlace().like
    found.device.use()
    return found


@needs_compiler
@pytest.mark.parametrize("check", twins.CHECKS)
def test_a_twins_source_computes_what_the_cpu_does(check, like):
    with twins.emulated() as sources:
        check(like)
    assert sources


@needs_compiler
@pytest.mark.parametrize("check", twins.CHECKS)
def test_nvrtc_compiles_a_twin(check, like):
    pytest.importorskip("cupy")
    with twins.emulated() as sources:
        check(like)
    for source in sources:
        twins.compile_with_nvrtc(source)


@needs_compiler
@pytest.mark.slow
def test_the_conformance_cases_pass_through_the_twins(monkeypatch):
    main = runpy.run_path(str(Path(__file__).with_name("gpu_checks.py")))["main"]
    monkeypatch.setenv("CPU_NUM", "1")
    monkeypatch.setattr("sys.argv", ["gpu_checks.py", "--stand-in", "conformance/*"])
    assert not main()


@needs_gpu
@pytest.mark.parametrize("check", twins.CHECKS)
def test_a_twin_computes_what_the_cpu_does_on_a_gpu(check):
    check(fluid.CUDAPlace(0).like)


def test_a_download_waits_for_every_device():
    first, second = (device.StrictPlace(index).like for index in range(2))
    x = np.arange(6.0).reshape(2, 3)
    arrays = [to_device(x, first).T, x, to_device(x[:0], second), to_device(x.astype("int32"), second)]
    with twins.emulated():
        copies = all_to_host(arrays)
    for got, want in zip(copies, [x.T, x, x[:0], x.astype("int32")], strict=True):
        twins.same(got, want)


@pytest.mark.parametrize("dtype", twins.FLOATS)
@pytest.mark.parametrize("name", ["remainder", "floor_divide"])
def test_floats_divide_on_a_device_as_on_the_host(name, dtype, like):
    numbers = np.array([0, 0.1, 0.3, 1, 2.5, 7, 123456.7, np.inf, np.nan], dtype)
    x, y = np.meshgrid(*[np.concatenate([numbers, -numbers])] * 2)
    with np.errstate(all="ignore"):
        twins.same(to_host(getattr(division, name)(to_device(x, like), to_device(y, like))), getattr(np, name)(x, y))


def test_the_test_device_admits_nothing_that_cupy_lacks():
    pytest.importorskip("cupy")
    found = runpy.run_path(str(Path(__file__).with_name("record_cupy.py")))["recorded"]()
    for kind in ("functions", "methods", "ufuncs"):
        for name, words in device.CUPY[kind].items():
            assert set(words.split()) <= set(found[kind].get(name, "").split()), name
