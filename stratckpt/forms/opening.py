"""Recognising a RUN argument, and reading its headers."""

from dataclasses import replace

from stratckpt.checkpoint.checks.coverage import with_coverage
from stratckpt.checkpoint.counters import EXTRAS, whole_number
from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Fault, Problem
from stratckpt.forms.checkpoint2 import Checkpoint2
from stratckpt.forms.form import Form, Request
from stratckpt.forms.huggingface import HuggingFace
from stratckpt.forms.ranks import Ranks
from stratckpt.forms.single import Single
from stratckpt.forms.unified import Unified
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan
from stratckpt.results import FormName
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import STANDARD_STREAM, Location
from stratckpt.strategy.loading import strategy_paths
from stratckpt.text import counted, some
from stratckpt.weights.kinds import PYTORCH_SUFFIXES, kind_of_file
from stratckpt.writing.occupancy import Occupants
from stratckpt.writing.provenance import unfinished_problem, unwritten_files, with_record

SINGLE = Single()
FORMS: tuple[Form, ...] = (Ranks(), Unified(), HuggingFace(), Checkpoint2(), SINGLE)
"""In the order in which a folder is tried."""

_EXTRAS = "extras"
_GAPS = (Fault.LOST_RANKS, Fault.MISSING_SHARDS)
ALLOWED_TO_BE_MISSING = (Fault.MISSING_PARAMETER, Fault.MISSING_PARTS)
SURVIVABLE = (Fault.LOST_RANKS, Fault.INCOMPLETE_STEP, Fault.DOUBTFUL_STEP)


def form_of(path: Location) -> Form | None:
    forms = FORMS if path.is_dir() else [SINGLE]
    return next((form for form in forms if form.recognises(path)), None)


def form_named(name: FormName) -> Form:
    return next(form for form in FORMS if name in form.names)


def has_weights(path: Location) -> bool:
    """Whether `path` is a run, as opposed to a strategy alone."""
    return form_of(path) is not None


def is_run(folder: Location, reading: Reading) -> bool:
    """Whether a folder's files are to be checked together, and not each by itself."""
    return any(form.is_run(folder, reading) for form in FORMS) or bool(unwritten_files(folder))


def saved_ranks(folder: Location) -> list[int]:
    """The ranks that have weights at or in a folder, where names alone show them."""
    return [rank for form in FORMS for rank in form.saved_ranks(folder)]


def with_suffix(file: Location, suffix: str) -> bytes | None:
    """An index or the like, for when weight files get another suffix. None for any other file."""
    return next(filter(None, (form.with_suffix(file, suffix) for form in FORMS)), None)


def is_strategy_alone(path: Location) -> bool:
    if path.is_dir():
        return not has_weights(path) and bool(strategy_paths(path)) and not unwritten_files(path)
    return path == STANDARD_STREAM or not kind_of_file(path).holds_weights


def open_run(path: Location, reading: Reading, *, in_part: bool = False) -> Checkpoint:
    """`in_part` lets a machine see only some ranks' files. The caller checks that they do."""
    checkpoint = inspect_run(path, reading, in_part=in_part, sample=not in_part)
    if in_part:
        _require_step(checkpoint, reading)
    require_usable(checkpoint, reading, in_part=in_part)
    return checkpoint


def require_usable(checkpoint: Checkpoint, reading: Reading, *, in_part: bool) -> None:
    """Raises for all that is wrong with the headers, and warns of what can be lived with."""
    problems = [p for p in checkpoint.problems if not in_part or p.item or p.fault not in _GAPS]
    survivable = (*SURVIVABLE, Fault.MISSING_PARTS) if reading.allow_missing else SURVIVABLE
    absent = [p for p in problems if p.fault is Fault.MISSING_PARAMETER]
    for problem in problems:
        if problem.fault in survivable:
            warn(f"{problem.file}: {problem.text}")
        elif problem.fault is not Fault.MISSING_PARAMETER:
            raise problem.error()
    if absent and not reading.allow_missing:
        raise StratckptError(
            f"the strategy lists {counted(len(absent), 'parameter')} that no weight file has: "
            f"{some([problem.item for problem in absent])}",
            where=checkpoint.path,
            hint=absent[0].hint,
        )


def inspect_run(
    path: Location, reading: Reading, *, in_part: bool = False, sample: bool = False
) -> Checkpoint:
    """Raises only where there is nothing to look at. The result's `problems` has the rest.

    It reads only headers, unless `sample` asks to compare each file with the folder's record.
    """
    if path.is_dir() and not in_part and (unfinished := unfinished_problem(path)):
        raise unfinished.error()
    return inspected(require_form(path).open(path, reading), reading, sample=sample)


def no_tensors(path: Location) -> Problem:
    hint = "check that the job saved its weights, and not an empty selection of them"
    return Problem("it holds no tensors", path, hint=hint, fault=Fault.NO_TENSORS)


def require_form(path: Location) -> Form:
    if form := form_of(path) if path.is_dir() else SINGLE:
        return form
    if pickles := files_in(path, PYTORCH_SUFFIXES):
        kind_of_file(pickles[0])  # It raises, and names what the file is.
    raise StratckptError(
        "no weights in this folder",
        where=path,
        hint="a run has checkpoint/rank_N/, rank_N/, iteration_N/ or .safetensors files",
    )


def inspected(checkpoint: Checkpoint, reading: Reading, *, sample: bool = True) -> Checkpoint:
    """What a form has opened, with the checks and facts that are the same for every form."""
    checkpoint = with_coverage(checkpoint, optimizer=reading.optimizer)
    is_explained = any(
        p.fault not in (*SURVIVABLE, Fault.MISSING_PARAMETER) for p in checkpoint.problems
    )
    if not is_explained and not any(tensor.placements for tensor in checkpoint.tensors.values()):
        checkpoint = replace(
            checkpoint, problems=[no_tensors(checkpoint.path), *checkpoint.problems]
        )
    if checkpoint.step is None:
        epoch, step = (whole_number(checkpoint, name) for name in ("epoch_num", "step_num"))
        checkpoint = replace(checkpoint, step=None if step is None else Step(epoch or 0, step))
    return _with_recorded_extras(with_record(checkpoint, verify=reading.verify and sample))


def _with_recorded_extras(checkpoint: Checkpoint) -> Checkpoint:
    """An output's record keeps them, so they survive a form that has no place for them."""
    if extras := dict(checkpoint.extras):
        return replace(checkpoint, recorded={**checkpoint.recorded, _EXTRAS: extras})
    if isinstance(kept := checkpoint.recorded.get(_EXTRAS), dict):
        extras = {name: kept[name] for name in EXTRAS if type(kept.get(name)) is int}
    return replace(checkpoint, extras=extras)


def occupants(root: Location, request: Request, plan: Plan) -> Occupants:
    """Files in an output folder of the output's own form, or of one that is recognised first."""
    last = FORMS.index(form_named(request.form))
    found = [form.occupants(root, request, plan) for form in FORMS[: last + 1]]
    return Occupants(
        *({name for names in kind for name in names} for kind in zip(*found, strict=True))
    )


def _require_step(checkpoint: Checkpoint, reading: Reading) -> None:
    fell_back = any(problem.fault is Fault.INCOMPLETE_STEP for problem in checkpoint.problems)
    if reading.step is None and checkpoint.step and (checkpoint.lost_ranks or fell_back):
        raise StratckptError(
            "this machine sees only some ranks' files, so others might pick another step",
            where=checkpoint.path,
            hint=f"give every machine the same one, such as --step {checkpoint.step.step}",
        )
