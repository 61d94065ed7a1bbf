"""Seeing two runs under the same names, and with fused rows in the same places."""

from collections.abc import Iterator
from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.jobs.job import read_job
from stratckpt.launching.sources import saved_job
from stratckpt.models.huggingface import has_huggingface_names
from stratckpt.options import Edits, Reading
from stratckpt.origin.facts import origin_of
from stratckpt.origin.rows import RowOrder, RowOrders
from stratckpt.results.values import TensorDiff
from stratckpt.views.fusion import regrouped
from stratckpt.views.viewed import Viewed
from stratckpt.workflows.huggingface import imported

OpenSide = tuple[Checkpoint, Reading]


def is_translated(run: Checkpoint, reading: Reading) -> bool:
    return bool(reading.names) and has_huggingface_names(run.names)


def aligned(a: OpenSide, b: OpenSide) -> tuple[Checkpoint, Checkpoint, list[TensorDiff]]:
    """Both checkpoints under the same names and row orders.

    Also the fused weights that cannot be aligned, as the two sides order them otherwise.
    """
    if is_translated(*a):
        return _seen_as(a, b[0]), b[0], []
    if is_translated(*b):
        return a[0], _seen_as(b, a[0]), []
    first, second = _viewed(*a), _viewed(*b)
    ours, theirs = first.origin.rows, second.origin.rows
    shared = [name for name in ours.orders if name in theirs.orders]
    pairs = {name: _completed(ours.orders[name], theirs.orders[name]) for name in shared}
    for side, rows in enumerate((ours, theirs)):
        unknown = [n for n, p in pairs.items() if p[side].ratio is None and p[0].cuts != p[1].cuts]
        if unknown:
            raise rows.doubt(unknown, "the two have different model-parallel degrees").error()
    alike = {name: (x, y) for name, (x, y) in pairs.items() if x.agrees_with(y)}
    known = replace(first.origin, rows=RowOrders({name: x for name, (x, _) in alike.items()}))
    wanted = RowOrders({name: y for name, (_, y) in alike.items()})
    moved = regrouped(replace(first, origin=known), wanted)
    return moved.checkpoint, b[0], list(_other_orders(pairs))


def _viewed(run: Checkpoint, reading: Reading) -> Viewed:
    outline = Outline.of(run)
    return Viewed(run, origin_of(outline, reading, saved_job(run.path, outline, reading)))


def _completed(a: RowOrder, b: RowOrder) -> tuple[RowOrder, RowOrder]:
    """Both orders, with an unknown one taken to be the other's, unless that rests on an option.

    A reshard with the wrong option would otherwise vouch for itself.
    """
    if a.ratio is None and not b.is_claimed:
        return replace(a, ratio=b.ratio), b
    if b.ratio is None and not a.is_claimed:
        return a, replace(b, ratio=a.ratio)
    return a, b


def _other_orders(pairs: dict[str, tuple[RowOrder, RowOrder]]) -> Iterator[TensorDiff]:
    for name, (a, b) in pairs.items():
        if None not in (a.ratio, b.ratio) and not a.agrees_with(b):
            yield TensorDiff(name, "values", f"rows {a} → {b}")


def _seen_as(side: OpenSide, other: Checkpoint) -> Checkpoint:
    """A Hugging Face model, as it would be imported to make `other`."""
    run, reading = side
    job, theirs = read_job(reading.config), _viewed(other, Reading()).origin
    start = _viewed(run, replace(reading, config=None, fused=(), fused_fixed=()))
    viewed = imported(start, reading, Edits(), job, like=theirs.named)
    cuts = {name: order.cuts for name, order in theirs.rows.orders.items()}
    assert viewed.origin.model
    rows = RowOrders.wanted_by(viewed.origin.model, cuts, has_present_defaults=True)
    return regrouped(viewed, rows).checkpoint
