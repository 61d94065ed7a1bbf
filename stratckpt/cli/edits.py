"""Options that change which tensors are written, and under what names."""

from enum import Enum
from typing import Annotated

from stratckpt.cli.options import option
from stratckpt.options import Edits

EDITS = "Changing tensors"


class DTypeChoice(str, Enum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


def edit_options(
    include: Annotated[
        list[str] | None,
        option("--include", "Keep only the parameters that match. Repeatable.", EDITS, "GLOB"),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        option("--exclude", "Leave out the parameters that match. Repeatable.", EDITS, "GLOB"),
    ] = None,
    rename: Annotated[
        list[str] | None,
        option("--rename", "Substitute in parameters' names. Repeatable.", EDITS, "REGEX=NEW"),
    ] = None,
    dtype: Annotated[
        DTypeChoice | None,
        option("--dtype", "Cast floating-point weights, but not optimizer state.", EDITS),
    ] = None,
    vocab: Annotated[
        int | None,
        option("--vocab", "Pad or trim the embedding and the head to N rows.", EDITS, "N"),
    ] = None,
) -> Edits:
    return Edits(
        include=include or (),
        exclude=exclude or (),
        rename=rename or (),
        dtype=dtype.value if dtype else None,
        vocab=vocab,
    )
