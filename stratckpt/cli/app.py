"""The `stratckpt` program: its commands, and the one place where failures become exit codes."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from stratckpt import __version__
from stratckpt.cli import convert, diff, infer, merge, reshard, show, validate
from stratckpt.errors import StratckptError, StratckptWarning, as_stratckpt_error, on_command_line

FAILED = 2
INTERRUPTED = 130
PIPE_CLOSED = 141


class _Program(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with (
            on_command_line(),
            _printed_warnings(),
            _exit_codes(debug=ctx.params["debug"]),
            as_stratckpt_error(),
        ):
            result = super().invoke(ctx)
            sys.stdout.flush()
            return result


app = typer.Typer(
    cls=_Program,
    name="stratckpt",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    reshard.reshard,
    show.show,
    validate.validate,
    diff.diff,
    convert.convert,
    merge.merge,
):
    app.command(no_args_is_help=True)(_command)
app.command()(validate.rules)
app.add_typer(infer.app, name="infer")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stratckpt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback on failure.")] = False,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Reshard, validate, compare and convert MindSpore's parallel-strategy checkpoints.

    Exits 0 on success, 1 on findings or differences, and 2 when it could not do its job.
    """
    if not debug:
        logging.disable()  # Dask logs tracebacks of the failures that are then reported here.


@contextmanager
def _printed_warnings() -> Iterator[None]:
    from stratckpt.report.console import print_warning

    with warnings.catch_warnings():
        warnings.simplefilter("always", StratckptWarning)
        warnings.showwarning = lambda message, *_, **__: print_warning(str(message))
        yield


@contextmanager
def _exit_codes(*, debug: bool) -> Iterator[None]:
    from stratckpt.report.console import print_error

    try:
        yield
    except BrokenPipeError:
        # Python flushes standard output once more on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(PIPE_CLOSED) from None
    except KeyboardInterrupt:
        print_error(StratckptError("interrupted"))
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        if type(error).__module__.partition(".")[0] in ("typer", "click"):
            raise  # Usage errors and plain exits are the framework's to show.
        if debug:
            sys.excepthook(type(error), error, error.__traceback__)
        print_error(_explained(error))
        raise typer.Exit(FAILED) from None


def _explained(error: Exception) -> StratckptError:
    if isinstance(error, StratckptError):
        return error
    return StratckptError(
        f"internal error: {error!r}", hint="run `stratckpt --debug …` and report the traceback"
    )


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start one per core, unused.
    gc.set_threshold(100_000)  # Headers make many small objects, and hardly a cycle.
    app(prog_name="stratckpt")
