"""Averaging saves: which are meant, and seeing them all under the names and row order of one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile, islice

from stratckpt.errors import StratckptError
from stratckpt.findings import Problem, ProblemError
from stratckpt.forms.history import History, job_of
from stratckpt.forms.places import Save
from stratckpt.models import Model
from stratckpt.models.comparing import differences
from stratckpt.models.huggingface import has_huggingface_names
from stratckpt.options import Edits, Reading
from stratckpt.origin.rows import RowOrders
from stratckpt.risks import Risk
from stratckpt.storage.location import Location, locate
from stratckpt.text import counted, some
from stratckpt.views import trainers
from stratckpt.views.averaging import averaged
from stratckpt.views.edits import new_names
from stratckpt.views.fusion import regrouped
from stratckpt.views.viewed import Viewed
from stratckpt.workflows.arithmetic.inputs import (
    in_plain_tensors,
    require_in_view,
    weights_alone,
)
from stratckpt.workflows.arithmetic.opener import Opened, Opener
from stratckpt.workflows.huggingface import imported

_LAST = re.compile(r"last:([0-9]{1,9})")
MOST_SAVES = 256
_FOR_EVERY_RUN = "optimizer", "replicas", "verify", "fused", "fused_fixed", "config", "accept"


def open_saves(
    path: Location, reading: Reading, edits: Edits, open_one: Opener
) -> tuple[list[Opened], int]:
    """Open the saves in the order of the coefficients, and give the number of the leading one.

    The output takes its layouts and its job from that one: the latest save, or the first run.
    """
    if edits.average is None:
        plain = Reading(**{name: getattr(reading, name) for name in _FOR_EVERY_RUN})
        others = ((locate(name), plain) for name in edits.average_with)
        wanted, lead = [(path, reading), *others], 0
    else:
        history = History.of(path, reading)
        saves = _chosen(history, edits.average, reading)
        wanted = [(path, replace(reading, step=save.name)) for save in saves]
        lead = saves.index(min(saves, key=history.saves.index))
    if len(wanted) > MOST_SAVES:
        raise StratckptError(f"{len(wanted)} saves are past the limit of {MOST_SAVES} to average")
    if edits.coefficients and len(edits.coefficients) != len(wanted):
        given = counted(len(edits.coefficients), "number")
        raise StratckptError(f"--coefficients has {given}, for {counted(len(wanted), 'save')}")
    opened = [
        open_one(place, how) if number == lead else _open_other(place, how, open_one)
        for number, (place, how) in enumerate(wanted)
    ]
    if edits.average is not None:
        opened = [(source, _with_alpha_of(opened[lead][1], viewed)) for source, viewed in opened]
    return opened, lead


def mean_of(views: Sequence[Viewed], lead: int, reading: Reading, edits: Edits) -> Viewed:
    """The weighted mean of saves whose adapters are merged."""
    labels = [_label(viewed) for viewed in views]
    views = [weights_alone(viewed) for viewed in views]
    first, hub_model = in_plain_tensors(views[lead])
    seen = [
        first if number == lead else _seen_as(viewed, first, hub_model, reading, edits)
        for number, viewed in enumerate(views)
    ]
    runs = [viewed.checkpoint for viewed in seen]
    for run in runs:
        require_in_view(run)
    everything = replace(runs[lead], tensors={n: t for run in runs for n, t in run.tensors.items()})
    kept = new_names(everything, edits).keys() & everything.tensors.keys()
    coefficients = edits.coefficients or [1] * len(runs)
    saves = list(zip(labels, runs, strict=True))
    mean = averaged(saves, coefficients, lead, first.origin.network, sorted(kept))
    # --exclude comes later, and must find what it names, even if only another save has that.
    return first.showing(replace(mean, tensors={**everything.tensors, **mean.tensors}))


def _chosen(history: History, wanted: str | Sequence[int | str], reading: Reading) -> list[Save]:
    if isinstance(wanted, str) and (last := _LAST.fullmatch(wanted.strip())):
        return _last(history, int(last[1]), reading)
    steps = [word.strip() for word in wanted.split(",")] if isinstance(wanted, str) else wanted
    if not steps or not all(str(step) and not str(step).startswith("last") for step in steps):
        hint = "give last:N, or steps as in 200,400"
        raise StratckptError(f"--average {wanted!r:.60} names no saves", hint=hint)
    if reading.step is not None:
        raise StratckptError("--average lists the steps itself", hint="leave out --step")
    saves = [history.at(step) for step in steps[: MOST_SAVES + 1]]
    if twice := next((save for save in saves if saves.count(save) > 1), None):
        hint = "list it once, and weigh it with --coefficients"
        raise StratckptError(f"--average names {twice} twice", hint=hint)
    return saves


def _last(history: History, count: int, reading: Reading) -> list[Save]:
    """The whole saves up to that of --step, or else the newest, with the oldest first."""
    if count < 1:
        raise StratckptError("--average last:0 names no saves", hint="give last:2 or more")
    end = history.chosen()
    earlier = dropwhile(lambda save: save is not end, history.candidates())
    saves = list(islice(_distinct(earlier), count))
    if len(saves) < count:
        found = f"{counted(len(saves), 'whole save')} up to {end}"
        raise StratckptError(
            f"--average asks for the last {count}, and the run has {found}",
            where=history.root,
            hint=f"give --average last:{len(saves)}" if saves[1:] else "see `show RUN --steps`",
        )
    return saves[::-1]


def _distinct(saves: Iterator[Save]) -> Iterator[Save]:
    """Each save once. One that was resharded for a later launch is in the history twice."""
    seen = set()
    for save in saves:
        key = (save.global_step, save.samples) if save.global_step else save
        if key not in seen:
            seen.add(key)
            yield save


def _open_other(path: Location, reading: Reading, open_one: Opener) -> Opened:
    """Open a save other than the leading one.

    --config is the leading save's job. Another launch or run may have had other degrees.
    """
    without = replace(reading, config=None)
    if reading.config is None or job_of(path, without):
        return open_one(path, without)
    try:
        return open_one(path, reading)
    except ProblemError as error:
        if error.where != str(locate(reading.config)):
            raise
    return open_one(path, without)


def _with_alpha_of(lead: Viewed, other: Viewed) -> Viewed:
    """`other`, with `lead`'s alpha if its own is unknown.

    An earlier launch whose job is lost trained the same adapters as the latest.
    """
    ours, theirs = lead.origin.adapters, other.origin.adapters
    if not (ours and theirs and theirs.alpha is None):
        return other
    adapters = replace(theirs, alphas=(*theirs.alphas, *ours.alphas))
    return replace(other, origin=replace(other.origin, adapters=adapters))


def _label(viewed: Viewed) -> str:
    run = viewed.checkpoint
    step = viewed.origin.position.step
    return f"{run.path} at global step {step}" if step else str(run.path)


def _seen_as(
    other: Viewed, first: Viewed, hub_model: Model | None, reading: Reading, edits: Edits
) -> Viewed:
    """`other` under the names of `first`, and with fused rows where `first` has them.

    `hub_model` is that of its config.json, if it is a Hugging Face model.
    """
    ours = first.origin
    is_hub = has_huggingface_names(other.checkpoint.names)
    if has_huggingface_names(first.checkpoint.names):
        if not is_hub:
            raise StratckptError(
                "it has MindFormers' names, and the source has Hugging Face's",
                where=other.checkpoint.path,
                hint="make this run the source, and give the model to --average-with",
            )
        (other, theirs), model = in_plain_tensors(other), hub_model
    else:
        if is_hub:
            other = imported(other, Reading(accept=reading.accept), Edits(), None, like=ours.named)
        elif ours.model:
            other = trainers.translated(other, ours.model, None)
        theirs, model = other.origin.model, ours.model
    if model and theirs and edits.average_with:
        model.require_same_heads(theirs, str(first.checkpoint.path), str(other.checkpoint.path))
        if found := differences(theirs, model):
            message = f"it computes another model than the source: {some(list(map(str, found)), 4)}"
            Risk.OTHER_MODEL.refuse(Problem(message, other.checkpoint.path), reading.accepted)
    return _regrouped(other, first, is_same_run=not edits.average_with)


def _regrouped(other: Viewed, first: Viewed, *, is_same_run: bool) -> Viewed:
    """`other` with its fused rows in the order of `first`.

    A run keeps its kind of row order from launch to launch, but two runs need not share one.
    """
    rows, wanted = other.origin.rows, first.origin.rows
    orders = dict(rows.orders)
    for name in orders.keys() & wanted.orders.keys():
        old, new = orders[name], wanted.orders[name]
        if new.ratio is None and (old.cuts != new.cuts or not (is_same_run or old.ratio is None)):
            raise wanted.doubt([name], "saves with other cuts or orders are averaged").error()
        if is_same_run and old.ratio is None:
            orders[name] = replace(old, ratio=new.ratio)
    known = replace(other, origin=replace(other.origin, rows=RowOrders(orders, rows.where)))
    return regrouped(known, wanted, first.origin.model)
