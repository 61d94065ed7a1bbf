"""Whether a job builds the network that some weights are for."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from stratckpt.checkpoint.outline import Outline
from stratckpt.core import names
from stratckpt.core.box import Shape
from stratckpt.core.patterns import fold
from stratckpt.findings import Fault, Problem
from stratckpt.jobs.job import Job
from stratckpt.jobs.yaml_values import spelled
from stratckpt.models import Model, Parameter, Weight
from stratckpt.models.adapters import Factor
from stratckpt.models.comparing import differences, mending_keys
from stratckpt.models.huggingface import has_huggingface_names
from stratckpt.models.model import MTP_PREFIX
from stratckpt.origin.adapters import adapter_misfits
from stratckpt.origin.facts import Origin
from stratckpt.origin.layers import Layers
from stratckpt.origin.optimizer import MASTER
from stratckpt.origin.rows import RowOrders, has_present_defaults, patterns_of
from stratckpt.text import counted, dims, some
from stratckpt.views.edits import parameter_names
from stratckpt.views.trainers import respelt_from

_OF_THE_LAUNCH = """offset pp_interleave_num batch_size seq_length checkpoint_name_or_path
    parallel_config""".split()
"""Keys of the model's section that say how it is run, and not what it computes."""


def misfits(source: Outline, origin: Origin, job: Job) -> Iterator[Problem]:
    held = _parameters(source)
    model = job.model_among(held)
    if source.checkpoint:
        for risk, problem in adapter_misfits(origin.adapters, job, model, resumes=origin.resumes):
            yield replace(problem, fault=Fault[risk.name])
    if not model:
        yield from _other_layer_count(held, None, job)
        yield from _other_keys(origin, job)
    elif has_huggingface_names(held) or respelt_from(origin, model):
        yield _problem(job, Fault.OTHER_NAMES, "the job names or shapes its tensors otherwise")
        yield from _other_computation(source, origin, model, job)
    elif fatal := [*_other_layer_count(held, model, job), *_other_shapes(held, model, job)]:
        yield fatal[0]
    else:
        yield from _missing(held, source, origin, model, job)
        yield from _dropped(held, source, origin, model, job)
        yield from _other_computation(source, origin, model, job)
        yield from _other_row_order(source, origin.rows, model, job)


def rounded_on_load(source: Outline, origin: Origin, job: Job) -> Iterator[Problem]:
    """Weights that the job keeps in fewer bits than the save has, with no master to go on from."""
    model, run = job.model, source.checkpoint
    is_as_saved = bool(origin.job and origin.job.model_keys == job.model_keys)
    expected = _expected(model) if model and not is_as_saved else {}
    narrowed = [
        name
        for name, parameter in expected.items()
        if run and name in run.tensors and f"{MASTER}.{name}" not in run.tensors
        if parameter.weight.is_trained and parameter.element_bytes < run.tensors[name].dtype.size
    ]
    if narrowed:
        dtype = expected[narrowed[0]].dtype
        message = f"the job would round {_listed(narrowed, expected)} to {dtype}"
        hint = f"set the saved job's params_dtype, or cast them: `reshard --dtype {dtype}`"
        yield _problem(job, Fault.OTHER_MODEL, message, hint)


def _parameters(source: Outline) -> dict[str, Shape | None]:
    """The model's own tensors, with their shapes where those are known."""
    if not (run := source.checkpoint):
        return {name: source.shapes.get(name) for name in source.parameters}
    return {n: run.tensors[n].shape if n in run.tensors else None for n in parameter_names(run)}


def _expected(model: Model) -> dict[str, Parameter]:
    """The job's parameters. Empty unless it gives its model in full."""
    return (model.parameters() or {}) if model.has_default_sizes else {}


def _other_layer_count(held: Collection[str], model: Model | None, job: Job) -> Iterator[Problem]:
    stated, found = job.counts.layers, Layers.of(held, model).count
    if stated and found and stated != found:
        yield _another_model(job, f"it has {counted(stated, 'layer')}, and the source has {found}")


def _other_shapes(held: Mapping[str, Shape | None], model: Model, job: Job) -> Iterator[Problem]:
    expected = _expected(model)
    if expected and expected.keys().isdisjoint(held):
        example = min(expected)
        yield _another_model(job, f"it has parameters such as {example}, and the source has none")
    if odd := [name for name, one in expected.items() if held.get(name) not in (None, one.shape)]:
        theirs, ours = dims(expected[odd[0]].shape), dims(held[odd[0]] or ())
        cause = f"its {model.family.name} has {odd[0]} as {theirs}, and the source as {ours}"
        yield _another_model(job, cause + f" (and {len(odd) - 1} more)" * (len(odd) > 1))


def _missing(
    held: Collection[str], source: Outline, origin: Origin, model: Model, job: Job
) -> Iterator[Problem]:
    def is_needed(role: Weight) -> bool:
        """Whether the source must have a weight.

        Counts start afresh in each step, and a strategy need not list frozen weights.
        """
        return not (
            role.is_counter or role.is_adapter or (role.is_frozen and not source.checkpoint)
        )

    expected = _expected(model)
    if origin.adapters and origin.adapters.is_alone:
        return  # `adapter_misfits` knows whether the job finds their base.
    if lacked := [n for n, one in expected.items() if n not in held and is_needed(one.weight)]:
        message = f"the source lacks {_listed(lacked, expected)}, which the job would start afresh"
        yield _problem(job, Fault.MISSING_WEIGHTS, message, "check that both are one model's")


def _dropped(
    held: Collection[str], source: Outline, origin: Origin, model: Model, job: Job
) -> Iterator[Problem]:
    if not (expected := _expected(model)):
        return
    trained = set((source.checkpoint or source).owners.values())
    is_saved_model = bool(origin.job and origin.job.model_keys == job.model_keys)

    def is_learnt(name: str) -> bool:
        """Whether a tensor holds trained values that the job would skip.

        Saves also hold buffers that a job makes again, and random state.
        """
        if Factor.named(name):
            return False
        if weight := model.weight(name):
            return not weight.is_counter
        if is_saved_model:  # The job builds it as before, though no table lists it.
            return False
        is_weight = name in trained or name.endswith((".weight", ".bias"))
        return is_weight and not names.is_per_rank(name)

    if dropped := [name for name in held if name not in expected and is_learnt(name)]:
        message = f"the job has no place for {_listed(dropped, held)}, and would skip them"
        first = model.weight(dropped[0])
        options = [word.lstrip("!") for word in first.when.split()] if first else []
        options = ["num_nextn_predict_layers"] if dropped[0].startswith(MTP_PREFIX) else options
        hint = f"check its model's keys{f', such as {some(options)}' if options else ''}"
        yield _problem(job, Fault.DROPPED_TENSORS, message, hint)


def _other_computation(
    source: Outline, origin: Origin, model: Model, job: Job
) -> Iterator[Problem]:
    if origin.model and (found := differences(model, _vouched_for(source, origin, origin.model))):
        message = (
            f"the job computes another model than {origin.model_evidence} gives: it has "
            f"{some(list(map(str, found)), 6)}"
        )
        mends = mending_keys(found)
        hint = f"set {spelled(mends)[1:-1]} in the job" if mends else ""
        yield _problem(job, Fault.OTHER_MODEL, message, hint)


def _vouched_for(source: Outline, origin: Origin, model: Model) -> Model:
    """The model as far as it is known. A job's defaults count only for what that job trained.

    A bare file of weights shows no sign of that, so --config gives only the keys that it states.
    """
    run = source.checkpoint
    if (
        not (run and origin.job)
        or source.has_layouts
        or run.recorded
        or origin.position.has_started
    ):
        return model
    rows = (row for row in model.family.forward if not model.given.keys().isdisjoint(row.reads))
    return replace(
        model, settled={r.key: model.forward[r.key] for r in rows if r.key in model.forward}
    )


def _other_keys(origin: Origin, job: Job) -> Iterator[Problem]:
    """The model keys that differ from the saved job's. In an unknown family, any may matter."""
    if not origin.job or origin.job.trainer != job.trainer:
        return
    old, new = origin.job.model_keys, job.model_keys
    changed = sorted(str(key) for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    if changed := [key for key in changed if key not in _OF_THE_LAUNCH]:
        message = f"the job's model differs from that of {origin.job.path} in {some(changed, 6)}"
        yield _problem(job, Fault.OTHER_MODEL, message)


def _other_row_order(source: Outline, rows: RowOrders, model: Model, job: Job) -> Iterator[Problem]:
    """Fused weights whose rows the job would misread. Loaders cut them without moving a row."""
    mp = job.stated.mp
    cuts = {n: (mp if (w := model.weight(n)) and w.mp_dim == 0 else 1,) for n in rows.orders}
    wanted = RowOrders.wanted_by(model, cuts, has_present_defaults=has_present_defaults(job, model))
    unknown, moving = [], []
    for name, new in wanted.orders.items():
        old = rows.orders[name]
        is_recut = old.cuts[:1] != new.cuts[:1]
        if old.ratio is None and (is_recut or new.ratio is not None):
            unknown.append(name)
        elif (old.ratio and is_recut) or (new.ratio is not None and not old.agrees_with(new)):
            moving.append(name)
    if unknown and source.checkpoint:  # A strategy alone holds no rows.
        yield rows.doubt(unknown, "the job may read fused rows in another order")
    elif moving:
        message = f"the job orders the rows of {patterns_of(moving)} otherwise"
        yield _problem(job, Fault.OTHER_ROW_ORDER, message, "`stratckpt reshard` moves them")


def _listed(found: Collection[str], among: Collection[str]) -> str:
    return f"{counted(len(found), 'weight')} ({some(fold(found, list(among)), 2)})"


def _another_model(job: Job, cause: str) -> Problem:
    return _problem(job, Fault.OTHER_SHAPES, f"this job is for another model: {cause}")


def _problem(job: Job, fault: Fault, message: str, hint: str = "") -> Problem:
    line = job.config.problem(job.key("model"), message)
    return Problem(message, line.file, hint=hint, fault=fault, line=line.line)
