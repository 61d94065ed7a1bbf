"""The list of forms, and which of them a path, a name or an opened checkpoint is."""

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.forms.checkpoint2 import Checkpoint2
from stratckpt.forms.form import Form, Request
from stratckpt.forms.huggingface import HuggingFace
from stratckpt.forms.launches import launch_roots
from stratckpt.forms.peft import Peft
from stratckpt.forms.ranks import Ranks
from stratckpt.forms.single import Single
from stratckpt.forms.unified import Unified
from stratckpt.jobs.loading import Loading
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan
from stratckpt.record.occupants import Occupants
from stratckpt.record.unfinished import unwritten_files
from stratckpt.results import FormName
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import STANDARD_STREAM, Location
from stratckpt.strategy.loading import strategy_paths
from stratckpt.weights.kinds import PYTORCH_SUFFIXES, kind_of_file

SINGLE = Single()
_RANKS, _UNIFIED, _HUGGINGFACE = Ranks("safetensors"), Unified(), HuggingFace()
_CHECKPOINT2 = Checkpoint2()
FORMS: tuple[Form, ...] = (_RANKS, _UNIFIED, _HUGGINGFACE, Peft(), _CHECKPOINT2, SINGLE)
"""In the order in which a folder is tried."""
_BY_NAME = {form.name: form for form in (*FORMS, Ranks("ckpt")) if form is not SINGLE}


def form_of(path: Location) -> Form | None:
    forms = FORMS if path.is_dir() else [SINGLE]
    return next((form for form in forms if form.recognises(path)), None)


def forms_in(path: Location) -> list[Form]:
    """The forms of the saves at a path. A job that changed its form leaves two side by side."""
    if not (first := form_of(path)):
        return []
    later = FORMS[FORMS.index(first) + 1 :] if first.is_sharded else ()
    return [first, *(form for form in later if form.is_sharded and form.recognises(path))]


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


def form_named(name: FormName) -> Form:
    """The form that `--as NAME` writes."""
    return _BY_NAME[name]


def form_loaded_by(loading: Loading) -> Form:
    """The form that a job's YAML says to load."""
    return next(form for form in _BY_NAME.values() if form.loading == loading)


def form_of_checkpoint(checkpoint: Checkpoint) -> Form:
    """The form that an opened checkpoint was read from. Loose whole tensors are `SINGLE`."""
    if checkpoint.kind == _RANKS.title:
        return form_named(checkpoint.format)
    return next((form for form in reversed(FORMS) if form.title == checkpoint.kind), SINGLE)


def sharded_form_of(checkpoint: Checkpoint) -> Form:
    """The form for a checkpoint's shards where none is asked for: its own, or else rank folders."""
    own = form_of_checkpoint(checkpoint)
    return own if own.is_sharded else form_named(checkpoint.format)


def has_weights(path: Location) -> bool:
    """Whether `path` is a run, as opposed to a strategy alone."""
    return form_of(path) is not None or bool(launch_roots(path))


def is_run(folder: Location, reading: Reading) -> bool:
    """Whether a folder's files are to be checked together, and not each by itself."""
    is_of_a_form = any(form.is_run(folder, reading) for form in FORMS)
    return is_of_a_form or bool(unwritten_files(folder) or launch_roots(folder))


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


def occupants(root: Location, request: Request, plan: Plan) -> Occupants:
    """Files in an output folder of the output's own form, or of one that is recognised first."""
    last = [type(form) for form in FORMS].index(type(form_named(request.form)))
    found = [form.occupants(root, request, plan) for form in FORMS[: last + 1]]
    return Occupants(
        *({name for names in kind for name in names} for kind in zip(*found, strict=True))
    )
