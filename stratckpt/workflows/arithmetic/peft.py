"""A run's adapters, seen as a PEFT folder for the Hugging Face model that it started from."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from stratckpt.checkpoint.comparing import differing
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.core.names import owners_among
from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.forms.huggingface import config_path, encoded, read_config
from stratckpt.forms.opening import open_run
from stratckpt.forms.registry import has_weights
from stratckpt.models import Model, config_json
from stratckpt.models.adapters import Factor, Naming
from stratckpt.models.comparing import differences
from stratckpt.models.forward import Keys
from stratckpt.options import Edits, Reading
from stratckpt.origin.adapters import CONFIG, Adapters
from stratckpt.origin.rows import RowOrders
from stratckpt.risks import Risk
from stratckpt.storage.location import Location
from stratckpt.text import some
from stratckpt.views import building
from stratckpt.views import edits as editing
from stratckpt.views.huggingface.plain import plain_tensors
from stratckpt.views.huggingface.trained import trained_model
from stratckpt.views.lora import mindformers, peft
from stratckpt.views.lora.updates import Update, Updates
from stratckpt.views.viewed import Viewed
from stratckpt.workflows.arithmetic.inputs import require_in_view


def exported(viewed: Viewed, reading: Reading, edits: Edits, folder: Location | None) -> Viewed:
    """The adapter and its config. `folder` is --model.

    Base weights that were trained too become `modules_to_save`.
    """
    run, origin = viewed.checkpoint, viewed.origin
    if not (adapters := origin.adapters):
        raise StratckptError("it has no MindFormers LoRA adapters to write", where=run.path)
    require_in_view(run)
    alpha = adapters.require_alpha(edits.lora_alpha, reading.accepted)
    folder = folder or (origin.job.model_folder if origin.job else None)
    config = read_config(config_path(folder)) if folder else None
    model = _model(viewed, config, reading)
    own = mindformers.own_updates(run, alpha)
    if len({update.rank for update in own.values()}) > 1:
        raise StratckptError("its adapters do not all have one rank", where=run.path)

    def under_hub_names(added: Mapping[str, Update], names: Iterable[str]) -> Updates:
        updates = Updates(run.path, added, {name: run.tensors[name] for name in names})
        return mindformers.under_hub_names(updates, adapters.naming, model, origin.rows)

    held = _base_names(run, model)
    updates = under_hub_names(own, held)
    trained = _trained(run, held, adapters, model)
    changed = dict(under_hub_names({}, held if trained is None else trained).replaced)
    base = _weights_of(folder, config) if changed else None
    if base:
        changed = _unlike(changed, base, run.path)
    elif trained is None and changed:
        raise StratckptError(
            "nothing shows whether any base weight was trained beside the adapters",
            where=run.path,
            hint="give --config, the YAML that trained it; or --model, with its weights",
        )
    base_name = str(folder.absolute()) if folder and folder.is_dir() else None
    spare = {**(base.tensors if base else {}), **updates.replaced}
    tensors, settings = peft.written(
        _with_modules(updates, changed, spare, model), alpha, model, base_name
    )
    run = replace(run, tensors=tensors, strategy=None, files={}, unseen={}, step=None, recorded={})
    run = replace(run, extras={}, side_files=())
    run = editing.cast(run, edits.dtype, None) if edits.dtype else run
    viewed = viewed.showing(run, model=None, rows=RowOrders(), adapters=None)
    return replace(viewed, documents={CONFIG: encoded(settings)})


def _model(viewed: Viewed, config: Keys | None, reading: Reading) -> Model:
    """The model that was trained. An adapter is served on `config`'s, so that must be the same."""
    where = viewed.checkpoint.path
    if config and not (viewed.origin.model or viewed.origin.job):
        return config_json.model_of(config, where)  # The adapter is the same whatever the job was.
    model = trained_model(viewed.origin, config, reading, where)
    # Without a base, the nearest config.json to the job stands in for it.
    served = config or config_json.description_of(model, None).config
    if found := differences(model, config_json.model_of(served, where)):
        problem = Problem(
            f"it was trained with {some(list(map(str, found)), 8)} as its base's config.json has, "
            "so the adapter would compute something else there",
            where,
            hint="give --as huggingface, which writes a config.json to match",
        )
        Risk.OTHER_MODEL.refuse(problem, reading.accepted)
    return model


def _base_names(run: Checkpoint, model: Model) -> list[str]:
    """The save's weights, other than adapters and the counters that Hugging Face lacks."""
    names = (name for name in editing.parameter_names(run) if not Factor.named(name))
    return [name for name in names if not ((role := model.weight(name)) and role.is_counter)]


def _trained(
    run: Checkpoint, held: list[str], adapters: Adapters, model: Model
) -> list[str] | None:
    """The base weights that training may have changed. None where nothing shows which."""
    if adapters.is_alone:
        return held
    # A router's bias moves without gradients.
    moving = {name for name in held if (role := model.weight(name)) and not role.is_trained}
    if settings := adapters.settings:
        return [name for name in held if name in moving or not settings.freezes(name)]
    stored = {name for file in run.files for name in file.index.tensors}
    with_state = set(owners_among(stored | run.names).values())
    is_shown = with_state or adapters.naming is Naming.PYNATIVE  # That trainer freezes them all.
    return [name for name in held if name in moving | with_state] if is_shown else None


def _weights_of(folder: Location | None, config: Keys | None) -> Checkpoint | None:
    if not (folder and config and folder.is_dir() and has_weights(folder)):
        return None
    base, model = open_run(folder, Reading()), config_json.model_of(config, folder)
    return replace(base, tensors=plain_tensors(base.tensors, config, model, folder))


def _unlike(tensors: Mapping[str, Tensor], base: Checkpoint, where: Location) -> dict[str, Tensor]:
    """The tensors that differ from the base's, once those are cast as a job would on loading."""
    shared = tensors.keys() & base.tensors.keys()
    pairs = ((tensors[n], building.cast(base.tensors[n], tensors[n].dtype)) for n in shared)
    same = shared - differing(pairs, where, base.path)
    return {name: tensor for name, tensor in tensors.items() if name not in same}


def _with_modules(
    updates: Updates, changed: Mapping[str, Tensor], spare: Mapping[str, Tensor], model: Model
) -> Updates:
    """`updates`, with the modules of the `changed` tensors replaced whole.

    peft replaces a module whole, and cannot adapt it too. `spare` has its other tensors.
    """
    modules, hub = set(map(peft.module_of, changed)), model.family.hub
    replaced = {name: one for name, one in spare.items() if peft.module_of(name) in modules}
    if hub.embedding in changed and hub.head not in spare and model.holds(mindformers.TIED):
        replaced[hub.head] = changed[hub.embedding]
    added = {name: update for name, update in updates.added.items() if name not in replaced}
    for name in updates.added.keys() - added.keys():
        replaced[name] = updates.added[name].applied_to(replaced[name])
    if not added or modules & set(map(peft.module_of, added)):
        raise StratckptError(
            "the adapted layers were themselves trained, so an adapter cannot hold the change",
            where=updates.where,
            hint="give --as huggingface",
        )
    return Updates(updates.where, added, replaced)
