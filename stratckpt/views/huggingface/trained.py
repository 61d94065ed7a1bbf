"""Working out the model that an export is to be: the one that its weights were trained as.

In order of trust: the job and the record, which the origin has weighed; --model-option; what a job
would take from --model's config.json, where its own is missing; and that config.json itself.
"""

from dataclasses import replace

from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job
from stratckpt.models import Model, config_json
from stratckpt.models.forward import Keys, Setting, described, same
from stratckpt.options import Reading
from stratckpt.origin.facts import Origin
from stratckpt.risks import Risk
from stratckpt.text import some


def trained_model(origin: Origin, base: Keys | None, reading: Reading, where: object) -> Model:
    """The model of a run. `base` is the config.json that it started from."""
    job, theirs = origin.job, config_json.model_of(base, where) if base else None
    if job and not job.model and not job.lacks_model_folder:
        _refuse_other_network(job, reading)
    if not (model := origin.model or (theirs and replace(theirs, settled={}))):
        raise StratckptError(
            "nothing gives the model's family and sizes",
            where=where,
            hint="give --model, the Hugging Face model that it started from; or --config, its job",
        )
    if theirs:
        _require_same_model(model, theirs, where)
    model = _with_options(model, base, reading.model_options)
    if base and job and job.lacks_model_folder:
        model = _with_inherited(model, job, base)
    if unknown := [row for row in model.family.forward if _is_needed(row, model, base)]:
        _refuse_unknown(unknown, job, theirs, reading, where)
    if model.unknown_keys:
        problem = Problem(
            f"it was trained with {some(model.unknown_keys, 8)}, whose effect is not known here",
            job.path if job else where,
            hint="if that changes nothing that the model computes, leave it out of --config",
        )
        Risk.UNSTATED_KEY.refuse(problem, reading.accepted)
    return model.completed_by(theirs)


def _refuse_other_network(job: Job, reading: Reading) -> None:
    """Refuse a job that names a network of no known family.

    A job of no known family may still save a known family's names, as Baichuan2 does Llama's.
    """
    own = job.config.section(job.key("model"))
    named = job.config.get("model.arch.type"), own.get("model_type"), own.get("type")
    name = next(filter(None, named), None)
    if name is None:
        return  # It says nothing of its model.
    experts = " with moe_config" if job.config.get(keys.LEGACY_EXPERTS) else ""
    message = f"it trained a {name!s:.60}{experts}, which is no family that can be exported"
    Risk.UNSTATED_KEY.refuse(Problem(message, job.path), reading.accepted)


def _require_same_model(ours: Model, theirs: Model, where: object) -> None:
    """Raise if the family, the heads or the width differ. A job may change layers or experts."""
    hint = "give --model the model that it started from"
    if not ours.family.has_weights_of(theirs.family):
        message = f"the run is a {ours.family.name}, and config.json a {theirs.family.name}"
        raise StratckptError(message, where=where, hint=hint)
    ours.require_same_heads(theirs, "the run", "config.json")
    if (width := ours.keys.get("hidden_size")) not in (None, theirs.sizes.hidden):
        message = f"the run has hidden_size {width!r:.20}, and config.json {theirs.sizes.hidden}"
        raise StratckptError(message, where=where, hint=hint)


def _with_options(model: Model, base: Keys | None, options: Keys) -> Model:
    """`model` with what --model-option says of the job that trained it."""
    if not options:
        return model
    family = model.family
    inherited = config_json.in_release_keys(base, family) if base else {}
    own = {**model.written, **options, "model_type": family.name}
    stated = Model.of_job(own, model.trainer, inherited=inherited)
    assert stated
    forward = dict(model.forward)
    for option in options:
        [key] = family.job.usual({option: None})
        if not (rows := [row.key for row in family.forward if key in row.reads]):
            raise StratckptError(f"--model-option {option} is no key of this model's forward pass")
        for row in rows:
            if not same(forward.setdefault(row, stated.forward[row]), stated.forward[row]):
                message = f"--model-option {option} contradicts the job, which has {row} "
                raise StratckptError(message + described(forward[row]), hint="leave it out")
    return replace(model, settled=forward)


def _with_inherited(model: Model, job: Job, base: Keys) -> Model:
    """`model` with `base` in place of the config.json of the job's pretrained_model_dir."""
    own = {**job.config.section(job.key("model")), "model_type": model.family.name}
    spellings = base, config_json.in_release_keys(base, model.family)
    as_read, as_meant = (Model.of_job(own, job.trainer, inherited=one) for one in spellings)
    assert as_read and as_meant
    for key, value in as_read.forward.items():
        if key not in model.forward and not same(value, as_meant.forward[key]):
            raise StratckptError(
                f"the job takes {key} from its {keys.MODEL_FOLDER}, which is not here. From "
                f"--model's config.json, MindFormers would misread it as {described(value)}",
                where=job.path,
                hint=f"set {keys.MODEL_FOLDER} to a copy of that folder, or give --model-option "
                f"{key}=VALUE",
            )
    return model.completed_by(as_meant)


def _is_needed(row: Setting, model: Model, base: Keys | None) -> bool:
    """Whether the value of a row is unknown, and config.json cannot stand in for it."""
    if row.key in model.forward:
        return False
    if not base:
        return bool(row.inherited or row.scales)
    if not (row.scales and row.inherited):
        return bool(row.scales)
    # config.json decides a factor only if a job that starts from it computes with the same one.
    config = config_json.in_release_keys(base, model.family)
    started = Model.of_job({}, model.trainer, inherited=config)
    return not (started and same(started.forward[row.key], row.in_config(config)))


def _refuse_unknown(
    rows: list[Setting], job: Job | None, theirs: Model | None, reading: Reading, where: object
) -> None:
    names = some([row.key for row in rows], 8)
    if job and job.lacks_model_folder:
        folder = job.config.get(keys.MODEL_FOLDER)
        raise StratckptError(
            f"the job takes {names} from its {keys.MODEL_FOLDER}, {folder}, which is not here",
            where=job.path,
            hint="give --model, a copy of that folder",
        )
    message = f"nothing shows the {names} that it was trained with"
    hint = "give --config, the YAML that trained it"
    if not theirs:
        raise StratckptError(message, where=where, hint=f"{hint}, or --model")
    # A needed row that config.json does not decide is a factor, and one key is enough to state it.
    key = next(key for key in rows[0].reads if key not in rows[0].inherited)
    problem = Problem(message, where, hint=f"{hint}; or its value, as in --model-option {key}=1")
    Risk.UNSTATED_KEY.refuse(problem, reading.accepted)
