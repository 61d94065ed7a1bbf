"""A command's help page: its usage, its docstring, and its options under their headings."""

from enum import Enum
from textwrap import wrap
from typing import Any

import typer

from stratckpt.report.console import console

_MAX_WIDTH = 100
_NAME_WIDTH = 24
_ARGUMENTS, _OPTIONS, _COMMANDS = "Arguments", "Options", "Commands"


def write_help(ctx: Any, formatter: Any) -> None:
    command, width = ctx.command, min(console().width, _MAX_WIDTH)
    sections: dict[str, list[tuple[str, str]]] = {_COMMANDS: [], _ARGUMENTS: [], _OPTIONS: []}
    for name, member in getattr(command, "commands", {}).items():
        sections[_COMMANDS].append((name, member.help.partition("\n\n")[0].partition(". ")[0]))
    for parameter in command.get_params(ctx):
        if not parameter.hidden:
            rows = sections.setdefault(_heading(parameter), [])
            rows.append((_name(parameter), _explanation(parameter)))
    lines = [f"{_bold('Usage:')} {ctx.command_path} {_usage(command)}"]
    for paragraph in command.help.split("\n\n"):
        lines += ["", *_paragraph(" ".join(paragraph.split()), width)]
    for heading, rows in sections.items():
        lines += ["", _bold(f"{heading}:"), *_table(rows, width)] if rows else []
    formatter.write("\n".join(lines))


def _usage(command: Any) -> str:
    if hasattr(command, "commands"):
        return "COMMAND [OPTIONS]"
    words = [
        _name(one) if _is_argument(one) else f"{min(one.opts, key=len)} {one.metavar}"
        for one in command.params
        if one.required
    ]
    words += [f"[{_name(one)}]" for one in command.params if _is_argument(one) and not one.required]
    return " ".join([*words, "[OPTIONS]"])


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _heading(parameter: Any) -> str:
    return _ARGUMENTS if _is_argument(parameter) else parameter.rich_help_panel or _OPTIONS


def _name(parameter: Any) -> str:
    if _is_argument(parameter):
        return str(parameter.metavar)
    flags = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    if parameter.is_flag:
        return flags
    return f"{flags} {parameter.metavar or parameter.name.rpartition('_')[2].upper()}"


def _explanation(parameter: Any) -> str:
    """An option's help, with its choices. Beside the flag, a long list would have to be broken."""
    text: str = parameter.help or ""
    if not (choices := parameter.type_descriptor.choices):
        return text
    default = parameter.default.value if isinstance(parameter.default, Enum) else parameter.default
    *others, last = (one.value + " (default)" * (one.value == default) for one in choices)
    return f"{text} One of {', '.join(others)} or {last}." if others else f"{text} Only {last}."


def _paragraph(text: str, width: int) -> list[str]:
    """Wrap a paragraph. One in backticks is an example, which stays a valid shell command."""
    if not (text.startswith("`stratckpt ") and text.endswith("`")):
        return _wrapped(text, width)
    first, *options = text.strip("`").split(" -")
    lines = [f"  $ {first}"]
    for option in options:
        if len(joined := f"{lines[-1]} -{option}") + 2 <= width:
            lines[-1] = joined
        else:
            lines[-1:] = [f"{lines[-1]} \\", f"      -{option}"]
    return lines


def _table(rows: list[tuple[str, str]], width: int) -> list[str]:
    indent = min(max(len(name) for name, _ in rows), _NAME_WIDTH) + 4
    lines = []
    for name, text in rows:
        lead = f"  {name}  "
        if len(lead) > indent:
            lines.append(lead.rstrip())
            lead = ""
        for line in _wrapped(text if text.endswith(".") else f"{text}.", width - indent):
            lines.append(lead.ljust(indent) + line)
            lead = ""
    return lines


def _wrapped(text: str, width: int) -> list[str]:
    return wrap(text, max(width, 20), break_long_words=False, break_on_hyphens=False)


def _bold(text: str) -> str:
    return typer.style(text, bold=True)  # typer.echo removes it again, except on a terminal.
