"""`stratckpt infer`: what MindSpore's compiler would make of a strategy."""

from typing import ClassVar

from stratckpt.cli.framework import CommandGroup


class _Infer(CommandGroup):
    modules: ClassVar = {
        "degrees": "stratckpt.cli.infer.degrees",
        **dict.fromkeys(
            ("op", "redistribute", "graph", "split", "overlap"), "stratckpt.cli.infer.commands"
        ),
    }


infer = _Infer(
    name="infer",
    help="Work out degrees, layouts, halos and redistribution.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
