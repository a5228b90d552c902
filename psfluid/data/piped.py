"""A file's text, as it is or as a shell command rewrites it."""

import codecs
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import IO

from psfluid.data.errors import DataError

BLOCK_BYTES = 1 << 20
MAX_LINE_BYTES = 1 << 24

_STDERR_BYTES = 1 << 13
_DECOMPRESSORS = ("zcat", "gunzip", "gzip", "pigz", "unpigz")
_CUT_SHORT = 128 + signal.SIGPIPE  # a stage whose successor, such as `head`, had read enough


class Piped:
    """The output of `command`, which bash runs in the folder `cwd`, for the file at `path`.

    The file is the command's standard input, so no shell ever sees its name. A gzip file is inflated first, unless the
    command begins by doing that.
    """

    def __init__(self, path: str, command: str, cwd: str) -> None:
        self._path, self._command = path, command.strip() or "cat"
        self._process: subprocess.Popen | None = None
        with ExitStack() as stack:
            try:
                self._stream: IO[bytes] = stack.enter_context(open(os.path.join(cwd, path), "rb"))
                compressed = os.pread(self._stream.fileno(), 2, 0) == b"\x1f\x8b"
            except OSError as error:
                raise DataError(path, error.strerror or str(error)) from None
            inflate = compressed and os.path.basename(self._command.split()[0]) not in _DECOMPRESSORS
            if inflate or self._command != "cat":
                script = f"gzip -dc | ({self._command}\n)" if inflate else self._command
                self._stderr = stack.enter_context(tempfile.TemporaryFile())
                self._process = subprocess.Popen(
                    ["bash", "-o", "pipefail", "-c", script],
                    stdin=self._stream,
                    stdout=subprocess.PIPE,
                    stderr=self._stderr,
                    cwd=cwd,
                    process_group=0,
                )
                assert self._process.stdout
                self._stream = stack.enter_context(self._process).stdout or self._stream
            self._resources = stack.pop_all()

    @property
    def name(self) -> str:
        """What to call the text in an error."""
        return self._path if self._command == "cat" else f"{self._path} through `{self._command}`"

    def blocks(self) -> Iterator[tuple[bytes, int]]:
        """Whole lines, each ending in a line feed, and the number of the first."""
        line, ended = 1, False
        while not ended:
            text = self._stream.read(BLOCK_BYTES)
            rest = self._stream.readline(MAX_LINE_BYTES)
            ended = not rest.endswith(b"\n")
            if ended and len(rest) == MAX_LINE_BYTES:
                problem = f"the line is longer than {MAX_LINE_BYTES:,} bytes"
                raise DataError(self.name, problem, line + text.count(b"\n"))
            if ended:
                self._check_exit()  # first, since a command that dies leaves half a line
            text = (text.removeprefix(codecs.BOM_UTF8) if line == 1 else text) + rest + b"\n" * ended
            yield text, line
            line += text.count(b"\n")

    def interrupt(self) -> None:
        """End the command, and with it any wait for its output."""
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """End the command and release the file."""
        self.interrupt()
        self._resources.close()

    def _check_exit(self) -> None:
        if self._process:
            status = self._process.wait()
            self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - _STDERR_BYTES))
            said = self._stderr.read().decode(errors="replace")
            if status not in (0, _CUT_SHORT):
                raise DataError(self.name, f"the command ended with status {status}\n{said}".strip())
            sys.stderr.write(said)
