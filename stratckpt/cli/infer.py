"""`stratckpt infer`: what MindSpore's compiler would make of a strategy."""

import typer

app = typer.Typer(help="Work out layouts, halos and redistribution.", no_args_is_help=True)
