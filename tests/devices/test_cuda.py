"""The CUDA twins: run on the host through g++, compiled by NVRTC where CuPy is, and run where a GPU is."""

import runpy
import shutil
from pathlib import Path

import pytest

import psfluid as fluid
from psfluid.kernels import cuda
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
    from cupy.cuda import nvrtc  # RawKernel itself would ask the driver about the card

    with twins.emulated() as sources:
        check(like)
    for source in sources:
        program = nvrtc.createProgram(source, "twin.cu", [], [])
        nvrtc.compileProgram(program, [*cuda.OPTIONS, "-arch=sm_90", "-diag-suppress=177"])
        # 177 is the warning about a number that a formula takes and has no use for.
        assert nvrtc.getCUBIN(program) and not nvrtc.getProgramLog(program).strip("\0")
        nvrtc.destroyProgram(program)


@needs_compiler
@pytest.mark.slow
def test_the_conformance_cases_pass_through_the_twins(monkeypatch):
    main = runpy.run_path(str(Path(__file__).with_name("gpu_checks.py")))["main"]
    monkeypatch.setenv("CPU_NUM", "1")
    monkeypatch.setattr("sys.argv", ["gpu_checks.py", "--stand-in", "conformance/*"])
    with twins.emulated() as sources:
        assert not main() and sources


@needs_gpu
@pytest.mark.parametrize("check", twins.CHECKS)
def test_a_twin_computes_what_the_cpu_does_on_a_gpu(check):
    check(fluid.CUDAPlace(0).like)


def test_the_test_device_admits_nothing_that_cupy_lacks():
    pytest.importorskip("cupy")
    found = runpy.run_path(str(Path(__file__).with_name("record_cupy.py")))["recorded"]()
    for kind in ("functions", "methods", "ufuncs"):
        for name, words in device.CUPY[kind].items():
            assert set(words.split()) <= set(found[kind].get(name, "").split()), name
