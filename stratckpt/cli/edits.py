"""Options that change which tensors are written, under what names and with what values."""

from enum import Enum
from typing import Annotated

import typer

from stratckpt.cli.options import option
from stratckpt.errors import StratckptError
from stratckpt.options import Edits

EDITS, ARITHMETIC = "Changing tensors", "Adapters, averages and FP8"
_AVERAGE_WITH = "--average-with"


class DTypeChoice(str, Enum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


class QuantizeChoice(str, Enum):
    FP8 = "fp8"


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
    merge_lora: Annotated[
        bool, option("--merge-lora", "Add the run's LoRA adapters into its weights.", ARITHMETIC)
    ] = False,
    adapter: Annotated[
        list[str] | None,
        option("--adapter", "Merge a PEFT folder, or a save of adapters alone.", ARITHMETIC, "DIR"),
    ] = None,
    lora_alpha: Annotated[
        float | None,
        option("--lora-alpha", "The adapters' alpha, where no job gives it.", ARITHMETIC, "X"),
    ] = None,
    average: Annotated[
        str | None,
        option("--average", "Average these of the run's saves.", ARITHMETIC, "last:N|S1,S2"),
    ] = None,
    average_with: Annotated[
        list[str] | None,
        option(_AVERAGE_WITH, "Average the run with these others.", ARITHMETIC, "RUN..."),
    ] = None,
    coefficients: Annotated[
        str | None,
        option("--coefficients", "Weigh the averaged saves, as in 1,2,3.", ARITHMETIC, "LIST"),
    ] = None,
    quantize: Annotated[
        QuantizeChoice | None,
        option("--quantize", "With --as huggingface, store projections in 8 bits.", ARITHMETIC),
    ] = None,
) -> Edits:
    if adapter and adapter[1:]:
        raise StratckptError("--adapter is given twice", hint="merge one adapter at a time")
    return Edits(
        include=include or (),
        exclude=exclude or (),
        rename=rename or (),
        dtype=dtype.value if dtype else None,
        vocab=vocab,
        merge_lora=merge_lora,
        adapter=adapter[0] if adapter else None,
        lora_alpha=lora_alpha,
        average=average,
        average_with=average_with or (),
        coefficients=() if coefficients is None else _numbers(coefficients),
        quantize=quantize.value if quantize else None,
    )


def with_one_run_per_flag(arguments: list[str]) -> list[str]:
    """Repeat --average-with for each word up to the next option, which typer cannot express.

    >>> with_one_run_per_flag(["a", "--average-with", "b", "c", "-o", "out"])
    ['a', '--average-with', 'b', '--average-with', 'c', '-o', 'out']
    """
    result: list[str] = []
    for word in arguments:
        if result[-2:-1] == [_AVERAGE_WITH] and not word.startswith("-"):
            result.append(_AVERAGE_WITH)
        result.append(word)
    return result


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.strip("[]").split(",")]
    except ValueError:
        raise typer.BadParameter(
            f"--coefficients {text!r:.60} is not a list, as in 1,2,3"
        ) from None
