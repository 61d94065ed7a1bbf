"""The `stratckpt` program, and the module that has each of its commands."""

import gc
import os
from typing import Annotated, Any, ClassVar

import typer

from stratckpt import __version__
from stratckpt.cli.failures import reporting_failures
from stratckpt.cli.framework import CommandGroup


class _Program(CommandGroup):
    modules: ClassVar = {
        "resume": "stratckpt.cli.resume",
        "reshard": "stratckpt.cli.reshard",
        "show": "stratckpt.cli.show",
        "prune": "stratckpt.cli.prune",
        "validate": "stratckpt.cli.validate",
        "diff": "stratckpt.cli.diff",
        "convert": "stratckpt.cli.convert",
        "merge": "stratckpt.cli.merge",
        "rules": "stratckpt.cli.validate",
        "infer": "stratckpt.cli.infer",
        "git-diff": "stratckpt.cli.git_diff",
    }

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        with reporting_failures({}):  # Parsing prints too: --help, --version and usage errors.
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: Any) -> Any:
        with reporting_failures(ctx.meta):
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Program,
    name="stratckpt",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stratckpt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Resume, reshard, validate, compare and convert MindSpore's parallel checkpoints.

    A RUN is the folder or file of weights that a job saved. A STRATEGY is a strategy file, or a
    folder of them. A JOB is a MindFormers YAML.

    The exit code is 0 on success, 1 for errors found or differences, and 2 if the command failed.
    """


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start one per core, unused.
    gc.set_threshold(100_000)  # Headers make many small objects, and hardly a cycle.
    try:
        app(prog_name="stratckpt")
    finally:
        gc.freeze()  # Spares the interpreter a last collection of every module's objects.
