"""`stratckpt infer`: what MindSpore's compiler would make of a strategy."""

import typer

from stratckpt.cli.infer import commands, degrees

app = typer.Typer(help="Work out degrees, layouts, halos and redistribution.", no_args_is_help=True)
for _command in (
    degrees.degrees,
    commands.op,
    commands.redistribute,
    commands.graph,
    commands.split,
    commands.overlap,
):
    app.command(no_args_is_help=True)(_command)
