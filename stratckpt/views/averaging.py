"""Several saves of one model, seen as their mean."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from stratckpt.checkpoint.comparing import differing
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core import names
from stratckpt.errors import StratckptError
from stratckpt.models import Model
from stratckpt.text import counted, dims, some
from stratckpt.views import building
from stratckpt.weights.dtypes import BY_CODE, PLAIN_FLOATS, DType

Labelled = tuple[str, Checkpoint]
"""A save's weights, and what a message calls it."""


def averaged(
    saves: Sequence[Labelled],
    coefficients: Sequence[float],
    lead: int,
    model: Model | None,
    kept: Collection[str],
) -> Checkpoint:
    """The save numbered `lead`, with each floating-point weight replaced by its mean.

    The saves have the same names and row orders. Routers' counters and random state stay the
    lead's, and anything else that is not a float must be equal in all saves. Only the
    tensors in `kept` are to be written, so others need not agree.
    """
    label, first = saves[lead]
    for other_label, other in saves:
        _require_alike(first, other, label, other_label, kept)
    tensors, tables = dict(first.tensors), []
    for name in first.tensors.keys() & kept:
        each = [save.tensors[name] for _, save in saves]
        if (weight := model and model.weight(name)) and weight.is_counter:
            continue
        if all(one.dtype.code in PLAIN_FLOATS for one in each):
            mean = building.averaged(each, coefficients, _widest([one.dtype for one in each]))
            tensors[name] = replace(mean, has_layout=tensors[name].has_layout)
        elif not names.is_per_rank(name):
            tables.append(name)
    _require_equal(saves, tables)
    return replace(first, tensors=tensors)


def _widest(dtypes: Sequence[DType]) -> DType:
    """A type that holds them all. Neither bfloat16 nor float16 holds the other."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return max([BY_CODE["F32"], *dtypes], key=lambda dtype: dtype.size)


def _require_alike(
    a: Checkpoint, b: Checkpoint, ours: str, theirs: str, kept: Collection[str]
) -> None:
    hint = "average saves of one model; --exclude leaves tensors out"
    if odd := [name for name in kept if (name in a.tensors) != (name in b.tensors)]:
        odd.sort(key=names.natural_order)
        message = (
            f"{counted(len(odd), 'tensor')} in only one of {ours} and {theirs}: {some(odd, 3)}"
        )
        raise StratckptError(message, hint=hint)
    for name in filter(a.tensors.__contains__, kept):
        x, y = a.tensors[name].shape, b.tensors[name].shape
        if x != y:
            raise StratckptError(
                f"{name} has shape {dims(x)} in {ours}, and {dims(y)} in {theirs}", hint=hint
            )


def _require_equal(saves: Sequence[Labelled], tables: Sequence[str]) -> None:
    (ours, first), *others = saves
    for theirs, save in others:
        pairs = ((first.tensors[name], save.tensors[name]) for name in tables)
        for name in sorted(differing(pairs, first.path, save.path), key=names.natural_order):
            raise StratckptError(
                f"{name} differs between {ours} and {theirs}, and "
                f"{first.tensors[name].dtype.name} values cannot be averaged",
                hint="--exclude leaves it out",
            )
