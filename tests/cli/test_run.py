"""`psfluid run`, as a process."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from psfluid.cli.stand_in import paddle_environment

COMMAND = """
import typer
from psfluid.cli.run import SETTINGS, run
app = typer.Typer()
app.command(context_settings=SETTINGS)(run)
app()
"""


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def run(*arguments, **options):
    command = [sys.executable, "-c", COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_a_script_has_its_own_arguments_neighbours_and_exit_status(tmp_path):
    write(tmp_path / "my model/net.py", "from paddle.fluid.layers import nn\nfc = nn.fc")
    script = write(
        tmp_path / "my model/train.py",
        """
        import json, sys
        import paddle, paddle.reader
        import paddle.fluid as fluid
        import paddle.fluid.core as core
        import paddle.fluid.incubate.data_generator as dg
        from paddle.fluid.framework import Program
        import net, psfluid

        assert fluid is psfluid and net.fc is fluid.layers.fc and Program is fluid.Program and core is fluid.core
        assert dg.MultiSlotDataGenerator and not hasattr(paddle, "nn") and paddle.__version__ == "1.8.5"
        batches = list(paddle.batch(paddle.reader.firstn(lambda: range(9), 3), 2)())
        print(json.dumps([__name__, sys.argv, batches]))
        sys.exit(7)
        """,
    )
    arguments = ["--lr", "0.1", "--help", "--", "a b", "-x"]
    done = run(script, *arguments)
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == ["__main__", [str(script), *arguments], [[0, 1], [2]]]


def test_a_pipe_command_imports_paddle_too(tmp_path):
    write(tmp_path / "part-0", "1\n2\n3\n")
    write(
        tmp_path / "reader.py",
        """
        import paddle.fluid.incubate.data_generator as dg

        class Reader(dg.MultiSlotDataGenerator):
            def generate_sample(self, line):
                return lambda: iter([[("x", [10.0 * int(line)])]])

        Reader().run_from_stdin()
        """,
    )
    write(
        tmp_path / "train.py",
        """
        import paddle.fluid as fluid

        x = fluid.data("x", [None, 1])
        fluid.layers.Print(x)
        dataset = fluid.DatasetFactory().create_dataset()
        dataset.set_use_var([x])
        dataset.set_batch_size(3)
        dataset.set_pipe_command("python reader.py")
        dataset.set_filelist(["part-0"])
        fluid.Executor(fluid.CPUPlace()).train_from_dataset(fluid.default_main_program(), dataset)
        """,
    )
    done = run("train.py", cwd=tmp_path, env={**os.environ, "PATH": os.defpath})
    assert "data=[10.0, 20.0, 30.0]" in done.stdout, done.stderr


@pytest.mark.parametrize("line", ["import paddle; paddle.dataset.mnist.train()", "from paddle.dataset import imdb"])
def test_downloads_are_refused(tmp_path, line):
    done = run(write(tmp_path / "a.py", line))
    assert done.returncode == 1 and "psfluid downloads no data sets" in done.stderr


def test_a_missing_script_is_named(tmp_path):
    done = run("absent.py", cwd=tmp_path)
    assert done.returncode == 2 and "absent.py" in done.stderr


def test_a_python_without_psfluid_keeps_its_own_paddle(tmp_path):
    write(tmp_path / "paddle/__init__.py", "real = True")
    before = dict(os.environ)
    environment = paddle_environment({"PYTHONPATH": str(tmp_path)})
    (tmp_path / "elsewhere").mkdir()
    command = [sys.executable, "-S", "-c", "import paddle; print(paddle.real)"]
    assert subprocess.check_output(command, env=environment, cwd=tmp_path / "elsewhere", text=True) == "True\n"
    assert dict(os.environ) == before
