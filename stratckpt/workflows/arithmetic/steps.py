"""The view steps that compute new values, for `reshard` and `merge --weights` alike.

1. `opened` opens the saves that the options name, and merges each one's own adapters.
2. It averages the merged saves, since a mean of products is not the product of the means.
3. It merges --adapter into the result.
4. The other views follow: choosing, renaming, translating and casting.
5. For a model folder, `exported` takes the run out as an adapter, or as a model that it may then
   quantize.

Every step only describes tensors. They are computed as they are written, and rounded once. A step's
module is imported when it is needed, since a plain reshard needs none.
"""

from dataclasses import replace

from stratckpt.errors import StratckptError
from stratckpt.forms.form import Form
from stratckpt.forms.huggingface import config_path
from stratckpt.models.huggingface import has_huggingface_names
from stratckpt.options import Edits, Reading
from stratckpt.storage.location import Location, locate
from stratckpt.views.viewed import Viewed
from stratckpt.workflows.arithmetic.opener import Opened, Opener


def opened(
    path: Location,
    reading: Reading,
    edits: Edits,
    open_one: Opener,
    form: Form | None = None,
    model: Location | None = None,
) -> Opened:
    """The source with all that is read beside it, and its view after steps 1 to 3.

    `form` is the one that --as names, and `model` is --model.
    """
    is_adapter = bool(form and form.is_adapter)
    is_model = bool(form and form.is_model_folder and not is_adapter)
    _require_usable(edits, is_model=is_model, is_adapter=is_adapter)
    if not (is_model or edits.starts_fresh):
        return open_one(path, reading)
    from stratckpt.views.huggingface.plain import with_whole_vectors
    from stratckpt.workflows.arithmetic import averaging, merging

    adapter = locate(edits.adapter) if edits.adapter else None
    reading, of_adapter = merging.readings(path, adapter, replace(reading, optimizer=False))
    if edits.averages:
        saves, lead = averaging.open_saves(path, reading, edits, open_one)
    else:
        saves, lead = [open_one(path, reading)], 0
    sources, views = [source for source, _ in saves], [viewed for _, viewed in saves]
    has_own = any(viewed.origin.adapters for viewed in views)
    if not (adapter or has_own):
        _require_no_lora_options(edits, path)
    if adapter and has_own and not edits.merge_lora:
        hint = "leave out --adapter to merge those; or give --merge-lora too, to add both"
        raise StratckptError("it has LoRA adapters of its own", where=path, hint=hint)
    views = [merging.own_merged(v, None if adapter else edits.lora_alpha, reading) for v in views]
    viewed = averaging.mean_of(views, lead, reading, edits) if edits.averages else views[0]
    if adapter:
        source, viewed = merging.with_adapter(viewed, adapter, of_adapter, edits, open_one, model)
        sources.append(source)
    if has_huggingface_names(viewed.checkpoint.names):
        whole = with_whole_vectors(viewed.checkpoint.tensors)
        viewed = viewed.showing(replace(viewed.checkpoint, tensors=whole))
    source = sources.pop(lead)
    return replace(source, also_read=tuple(sources)), viewed


def exported(
    viewed: Viewed, form: Form, reading: Reading, edits: Edits, model: Location | None
) -> Viewed:
    """A run as the model folder of `form` has it. `model` is --model."""
    from stratckpt.workflows import huggingface
    from stratckpt.workflows.arithmetic import peft, quantizing

    if form.is_adapter:
        return peft.exported(viewed, reading, edits, model)
    if edits.adapter and not model and config_path(viewed.checkpoint.path).is_file():
        model = viewed.checkpoint.path  # Merging may have given it MindFormers' names.
    viewed = huggingface.exported(viewed, reading, edits, model)
    return quantizing.quantized(viewed) if edits.quantize else viewed


def _require_usable(edits: Edits, *, is_model: bool, is_adapter: bool) -> None:
    if edits.quantize and not is_model:
        message = "--quantize is only for a Hugging Face model"
        raise StratckptError(message, hint="give reshard --as huggingface")
    if edits.lora_alpha and not (is_model or is_adapter or edits.starts_fresh):
        message = "--lora-alpha has no effect, since no adapter is merged or exported"
        raise StratckptError(message, hint="leave it out, or give --merge-lora")
    if is_adapter and edits.averages:
        raise StratckptError(
            "an average of adapters is no adapter of the same rank",
            hint="to average the merged weights, give --as huggingface",
        )
    if is_adapter and (edits.starts_fresh or edits.vocab):
        message = "--as peft writes a run's own adapters, unmerged"
        raise StratckptError(message, hint="leave out --merge-lora, --adapter and --vocab")


def _require_no_lora_options(edits: Edits, path: Location) -> None:
    if edits.merge_lora or edits.lora_alpha:
        option = "--merge-lora" if edits.merge_lora else "--lora-alpha"
        hint = f"leave out {option}; or, for an adapter in a folder of its own, give --adapter DIR"
        raise StratckptError("it has no LoRA adapters to merge", where=path, hint=hint)
