"""The one place where a failure becomes a message and an exit code."""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import typer

from stratckpt.errors import StratckptError, StratckptWarning, as_stratckpt_error, on_command_line
from stratckpt.report.console import accept_any_text, print_error, print_warning

FAILED = 2
INTERRUPTED = 130
PIPE_CLOSED = 141


@contextmanager
def reporting_failures(settings: Mapping[str, object]) -> Iterator[None]:
    """Turn a command's failures into messages and exit codes, and print its warnings.

    `settings` gains "debug" as soon as that flag is parsed, which may be within this context.
    """
    accept_any_text(sys.stdout)
    with (
        _quiet_on_closed_pipe(),
        on_command_line(),
        _printed_warnings(),
        _exit_codes(settings),
        as_stratckpt_error(),
    ):
        try:
            yield
        finally:
            _flush_results()


def _flush_results() -> None:
    """Flush standard output. Python's flush at exit is too late for a failure to set the code."""
    try:
        sys.stdout.flush()
    except OSError:
        _discard(sys.stdout.fileno())
        raise


def _discard(descriptor: int) -> None:
    """Send a stream to the null device, so that Python's own last flush cannot fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextmanager
def _quiet_on_closed_pipe() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        _discard(sys.stdout.fileno())
        _discard(sys.stderr.fileno())
        raise typer.Exit(PIPE_CLOSED) from None


@contextmanager
def _printed_warnings() -> Iterator[None]:
    print_once = cache(print_warning)  # A command may look at the same thing twice.
    with warnings.catch_warnings():
        warnings.simplefilter("always", StratckptWarning)
        warnings.showwarning = lambda message, *_, **__: print_once(str(message))
        yield


@contextmanager
def _exit_codes(settings: Mapping[str, object]) -> Iterator[None]:
    try:
        yield
    except (typer.Exit, BrokenPipeError):
        raise
    except KeyboardInterrupt:
        print_error(StratckptError("interrupted"))
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        if settings.get("debug"):
            sys.excepthook(type(error), error, error.__traceback__)
        print_error(_explained(error))
        raise typer.Exit(FAILED) from None


def _explained(error: Exception) -> StratckptError:
    if isinstance(error, StratckptError):
        return error
    if isinstance(error, typer.TyperException):  # The command line is wrong.
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "stratckpt"
        return StratckptError(error.format_message(), hint=f"see `{command} --help`")
    return StratckptError(
        f"internal error: {error!r}", hint="run it again with --debug, and report the traceback"
    )
