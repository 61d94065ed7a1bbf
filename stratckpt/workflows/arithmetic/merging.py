"""Merging LoRA adapters into their base: a save's own, or those of --adapter."""

from collections.abc import Mapping
from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.errors import StratckptError
from stratckpt.forms.huggingface import config_path, read_config
from stratckpt.forms.opening import open_run
from stratckpt.forms.peft import WEIGHTS
from stratckpt.jobs.adapters import keys_without_lora
from stratckpt.jobs.job import read_job
from stratckpt.models import Model, config_json
from stratckpt.models.adapters import Factor
from stratckpt.models.comparing import differences, mending_keys
from stratckpt.models.family import Hub
from stratckpt.models.huggingface import has_huggingface_names
from stratckpt.options import Edits, Reading
from stratckpt.origin import adapters as evidence
from stratckpt.origin.adapters import Alpha, lone_adapters, read_object, settled_alpha
from stratckpt.origin.rows import RowOrders
from stratckpt.storage.location import Location
from stratckpt.views.edits import parameter_names, with_names
from stratckpt.views.lora import mindformers, peft
from stratckpt.views.lora.mindformers import TIED
from stratckpt.views.lora.updates import Updates
from stratckpt.views.viewed import Viewed
from stratckpt.workflows.arithmetic.inputs import (
    in_plain_tensors,
    require_in_view,
    weights_alone,
)
from stratckpt.workflows.arithmetic.opener import Opener
from stratckpt.workflows.huggingface import imported


def own_merged(viewed: Viewed, alpha: float | None, reading: Reading) -> Viewed:
    """With a save's adapters, if it has any, added into its weights."""
    if not (adapters := viewed.origin.adapters):
        return viewed
    if adapters.is_alone:
        raise lone_adapters(adapters, "there is nothing to merge them into").error()
    viewed = weights_alone(viewed)
    run, alpha = viewed.checkpoint, adapters.require_alpha(alpha, reading.accepted)
    require_in_view(run)
    base = {name: tensor for name, tensor in run.tensors.items() if not Factor.named(name)}
    updates = Updates(run.path, mindformers.own_updates(run, alpha))
    ends = mindformers.vocabulary_ends(viewed.origin.network)
    return _with_tensors(viewed, updates.merged_into(base, *ends))


def readings(base: Location, adapter: Location | None, reading: Reading) -> tuple[Reading, Reading]:
    """How to read the source, and how to read --adapter.

    A Hugging Face model has no steps, strategy or job, so beside one those options are the
    adapter's. So is a --config that has adapters.
    """
    shared = Reading(
        optimizer=False, replicas=reading.replicas, verify=reading.verify, accept=reading.accept
    )
    if not adapter or _is_peft(adapter):
        return reading, shared
    if base.is_dir() and config_path(base).is_file():
        own = replace(shared, names=reading.names, model_options=reading.model_options)
        return own, replace(reading, optimizer=False, names=None, model_options={})
    job = read_job(reading.config)
    config = reading.config if job and job.lora else None
    return reading, replace(shared, config=config, fused_fixed=reading.fused_fixed)


def with_adapter(
    viewed: Viewed,
    path: Location,
    reading: Reading,
    edits: Edits,
    open_one: Opener,
    folder: Location | None,
) -> tuple[Checkpoint, Viewed]:
    """The adapter at `path` as it was opened, and `viewed` with it merged. `folder` is --model."""
    viewed, hub_model = in_plain_tensors(weights_alone(viewed))
    require_in_view(viewed.checkpoint)
    if _is_peft(path):
        source, updates = _peft_updates(path, reading, edits)
        if network := hub_model or viewed.origin.network:
            updates = peft.under_plain_names(updates, network)
        return source, _with_hub_updates(viewed, updates, hub_model, folder)
    source, saved = open_one(path, reading)
    updates, trained = _saved_updates(saved, edits, reading), saved.origin.model
    if base := hub_model or viewed.origin.model:
        viewed = _as_trained(viewed, base, trained)
    run, origin = viewed.checkpoint, viewed.origin
    is_hub = has_huggingface_names(run.names)
    if (
        not is_hub
        and updates.shapes.keys() <= run.tensors.keys()
        and _rows_agree(updates, saved, origin.rows)
    ):
        ends = mindformers.vocabulary_ends(origin.network)
        return source, _with_tensors(viewed, updates.merged_into(run.tensors, *ends))
    assert saved.origin.adapters
    model = hub_model or _model_of(viewed, folder, trained)
    updates = mindformers.under_hub_names(
        updates, saved.origin.adapters.naming, model, saved.origin.rows
    )
    return source, _with_hub_updates(viewed, updates, model, folder)


def _with_hub_updates(
    viewed: Viewed, updates: Updates, model: Model | None, folder: Location | None
) -> Viewed:
    """Merge updates that have Hugging Face's names, into a base under any names."""
    run, origin = viewed.checkpoint, viewed.origin
    if has_huggingface_names(run.names) or not origin.named:
        hub = model.family.hub if model else Hub
        return _with_tensors(viewed, updates.merged_into(run.tensors, hub.embedding, hub.head))
    model = _model_of(viewed, folder, model)
    return _with_tensors(
        viewed, mindformers.merged_by_parts(run.tensors, updates, model, origin.rows)
    )


def _as_trained(viewed: Viewed, base: Model, trained: Model | None) -> Viewed:
    """The base as the adapter's job computed with it, such as with another rope."""
    if not trained:
        return viewed
    trained.require_same_heads(base, "the adapter's job", "the base")
    if not differences(trained, base):
        return viewed
    if has_huggingface_names(viewed.checkpoint.names):  # An export then states the difference.
        viewed = imported(viewed, Reading(), Edits(), None, like=trained)
    assert viewed.origin.model
    mends = mending_keys(differences(viewed.origin.model, trained))
    model = replace(viewed.origin.model, settled={**base.forward, **trained.forward})
    viewed = replace(viewed, model_keys={**viewed.model_keys, **mends})
    return viewed.showing(viewed.checkpoint, model=model, job=None)


def _is_peft(path: Location) -> bool:
    """Whether `path` has PEFT's weights. A graph job's output has an adapter_config.json too."""
    is_file = path.name == WEIGHTS and path.is_file()
    return is_file or any((path / name).is_file() for name in (WEIGHTS, "adapter_model.bin"))


def _peft_updates(path: Location, reading: Reading, edits: Edits) -> tuple[Checkpoint, Updates]:
    folder = path if path.is_dir() else path.parent
    config = folder / evidence.CONFIG
    if not (folder / WEIGHTS).is_file():
        message = "adapter_model.bin is a pickle, which is not read"
        raise StratckptError(message, where=folder, hint="save it with safe_serialization=True")
    if not config.is_file():
        raise StratckptError(f"there is no {config.name} to say how to merge it", where=folder)
    settings = peft.Settings(read_object(config), config)
    stated = [Alpha(settings.alpha, str(config))] if settings.alpha else []
    alpha = settled_alpha(stated, edits.lora_alpha, folder, reading.accepted)
    source = open_run(folder / WEIGHTS, reading)
    return source, peft.read_updates(source.tensors, settings, alpha)


def _saved_updates(saved: Viewed, edits: Edits, reading: Reading) -> Updates:
    """The updates in a MindFormers save of trainable tensors."""
    run, adapters = saved.checkpoint, saved.origin.adapters
    if not adapters:
        hint = "--adapter takes a PEFT folder, or a save of adapters alone"
        raise StratckptError("it has no LoRA adapters", where=run.path, hint=hint)
    if not adapters.is_alone:
        message = "this save has its own base, which need not be the one that is given"
        raise StratckptError(message, where=run.path, hint=f"`reshard {run.path} --merge-lora`")
    require_in_view(run)
    added = mindformers.own_updates(run, adapters.require_alpha(edits.lora_alpha, reading.accepted))
    trained = (name for name in parameter_names(run) if not Factor.named(name))
    return Updates(run.path, added, {name: run.tensors[name] for name in trained})


def _rows_agree(updates: Updates, saved: Viewed, base: RowOrders) -> bool:
    """Whether an adapter has its fused rows in the base's order."""
    assert saved.origin.adapters
    naming, rows = saved.origin.adapters.naming, saved.origin.rows
    names = {name: Factor(name, "b", naming).name for name in updates.added}
    for name in updates.shapes:
        ours, theirs = base.of(name), rows.of(names.get(name, name))
        if not ours and not theirs:
            continue
        if not (ours and theirs and ours.agrees_with(theirs)):
            return False
        if ours.ratio != () and ours.cuts[:1] != theirs.cuts[:1]:
            return False
    return True


def _model_of(base: Viewed, folder: Location | None, other: Model | None = None) -> Model:
    """A MindFormers base's model, with the sizes that its fused weights are taken apart by."""
    run, origin = base.checkpoint, base.origin
    stated = config_json.model_of(read_config(config_path(folder)), folder) if folder else None
    model = origin.model or other or stated
    if not model or not (model := model.completed_by(stated)).parameters():
        raise StratckptError(
            "nothing gives the sizes by which the adapter's tensors lie in this base's",
            where=run.path,
            hint="give --config, the YAML that saved it",
        )
    return replace(model, trainer=origin.trainer)


def _with_tensors(viewed: Viewed, tensors: Mapping[str, Tensor]) -> Viewed:
    """`viewed` with merged tensors. Its job has no adapters now, and its head may be untied."""
    run, origin = viewed.checkpoint, viewed.origin
    is_untied = bool(tensors.keys() - run.tensors.keys())
    kept = with_names(run, {name: name for name in run.tensors if name in tensors})
    recorded = {topic: v for topic, v in run.recorded.items() if topic != evidence.RECORD_TOPIC}
    job, model = origin.job, origin.model and replace(origin.model, lora=None)
    if job and job.lora:
        job = job.with_keys(keys_without_lora(job.config, job.trainer))
    if is_untied:
        job = job and job.with_keys({f"{job.key('model')}.{TIED}": False})
        model = model and model.with_keys({TIED: False})
    rows = origin.rows.renamed({name: name for name in tensors})
    merged = replace(kept, tensors=tensors, recorded=recorded)
    viewed = replace(viewed, documents={})
    return viewed.showing(merged, job=job, model=model, rows=rows, adapters=None)
