"""What commands say on standard error, and how they end when something expected goes wrong."""

import logging
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str) -> None:
    """Print a line that is not a result. Paths and cells in it are read neither as markup nor as a terminal's codes."""
    print(_CONTROLS.sub(lambda found: repr(found[0])[1:-1], text), file=sys.stderr, flush=True)


class _Saying(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def notes() -> Iterator[None]:
    """Say what psfluid logs and warns of, in plain lines."""
    logger, handler = logging.getLogger("psfluid"), _Saying()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with one message, and no traceback, on bad input, a failure of the system or a signal to stop."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that drafts are removed then too
    try:
        yield
    except BrokenPipeError:
        raise  # as after `| head`, which Typer ends quietly
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        say(f"error: {_describe(error)}")
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        say("interrupted")
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__
