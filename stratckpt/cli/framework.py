"""What every command has in common, on top of typer.

Start-up time shapes this module: only the command that was typed is imported and built, and plain
values are converted without pydantic. typer keeps its context and parameter classes private, so
they appear here as `Any`.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from importlib import import_module
from typing import Annotated, Any, ClassVar, get_args

import typer
from typer.core import TyperCommand, TyperGroup

from stratckpt.cli.edits import with_one_run_per_flag
from stratckpt.cli.failures import FAILED
from stratckpt.cli.help import write_help
from stratckpt.cli.unused import refuse_unused_options

_RUNS_BARE = ("rules",)
"""Given no arguments, every other command prints its help."""


class _Shared:
    """Groups and commands have the same help page, and all take --debug."""

    params: list[Any]
    no_args_is_help: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += _built(_debug_option, TyperCommand).params

    def format_help(self, ctx: Any, formatter: Any) -> None:
        write_help(ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        if not args and self.no_args_is_help and not ctx.resilient_parsing:
            typer.echo(ctx.get_help())
            raise typer.Exit(FAILED)
        for parameter in self.get_params(ctx):  # type: ignore[attr-defined]
            parameter.get_runtime_param = lambda: _PlainValues
        return super().parse_args(ctx, args)  # type: ignore[misc]


class Command(_Shared, TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest: list[str] = super().parse_args(ctx, with_one_run_per_flag(args))
        return rest

    def invoke(self, ctx: Any) -> Any:
        if not ctx.meta.get("debug"):
            logging.disable()  # Dask logs tracebacks of the failures that are then reported here.
        refuse_unused_options(ctx)
        return super().invoke(ctx)


class CommandGroup(_Shared, TyperGroup):
    modules: ClassVar[Mapping[str, str]]
    """For each command, the module that has a function or a `CommandGroup` of that name."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.commands = _LazyCommands(self.modules)  # type: ignore[assignment]


class _LazyCommands(Mapping[str, Any]):
    def __init__(self, modules: Mapping[str, str]) -> None:
        self._modules = modules

    def __getitem__(self, name: str) -> Any:
        member = getattr(import_module(self._modules[name]), name.replace("-", "_"))
        return member if isinstance(member, CommandGroup) else _built(member, Command)

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


def _built(function: Callable[..., None], kind: type[TyperCommand]) -> Any:
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(cls=kind, no_args_is_help=function.__name__ not in _RUNS_BARE)(function)
    return typer.main.get_command(single)


def _note_debug(ctx: typer.Context, wanted: bool) -> None:
    if wanted:
        ctx.meta["debug"] = True  # A group and its command share `meta`.


def _debug_option(
    debug: Annotated[
        bool,
        typer.Option(
            "--debug", help="Show a traceback on failure.", callback=_note_debug, expose_value=False
        ),
    ] = False,
) -> None:
    """Declare --debug. typer makes options only from a function's signature."""


class _PlainValues:
    """Converts text, numbers and choices. typer's own converter gets the rest, and words errors."""

    @staticmethod
    def coerce(value: Any, param: Any, ctx: Any) -> Any:
        described = param.type_descriptor
        kind = get_args(described.annotation)[0] if described.is_list else described.annotation
        if value is None:
            return () if described.is_list else None
        if kind in (str, int, float) or issubclass(kind, Enum):
            try:
                return list(map(kind, value)) if described.is_list else kind(value)
            except ValueError:
                pass
        elif isinstance(value, bool):
            return value
        return type(param).get_runtime_param(param).coerce(value, param=param, ctx=ctx)
