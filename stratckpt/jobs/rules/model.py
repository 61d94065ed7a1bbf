"""Rules on how the model's sizes fit the degrees and each other."""

from collections.abc import Iterator

from stratckpt.jobs import constraints
from stratckpt.jobs.rules.registry import Launch, Unmet, rule


@rule("JOB005")
def uneven_heads(launch: Launch) -> Iterator[Unmet]:
    """mp does not divide the attention heads, or the KV heads.

    Each model-parallel rank computes whole heads.
    """
    return launch.unmet(constraints.uneven_heads(launch.degrees, launch.counts))


@rule("JOB006")
def uneven_experts(launch: Launch) -> Iterator[Unmet]:
    """ep does not divide the number of experts, or is above 1 for a model that has none.

    Each expert-parallel rank holds whole experts.
    """
    yield from launch.unmet(constraints.uneven_experts(launch.degrees, launch.counts))
    model, ep = launch.model, launch.degrees.ep
    if ep > 1 and launch.is_current and model and not model.family.moe:
        yield Unmet(launch.key("ep"), f"ep is {ep}, but the model has no experts", "set it to 1")


@rule("JOB021", "mcore")
def uneven_rows(launch: Launch) -> Iterator[Unmet]:
    """mp does not divide the vocabulary, or the width of a dense feed-forward layer.

    Each model-parallel rank holds an equal share of their rows.
    """
    mp, model = launch.degrees.mp, launch.model
    if mp == 1:
        return
    if (tokens := launch.size("vocab_size")) % mp:
        hint = f"pad it to {-(-tokens // mp) * mp}; `stratckpt reshard --vocab N` pads the weights"
        yield Unmet(launch.model_key("vocab_size"), f"mp {mp} does not divide {tokens}", hint)
    has_dense_layers = model and (not model.family.moe or launch.size("first_k_dense_replace") > 0)
    if has_dense_layers and (width := launch.size("intermediate_size")) % mp:
        yield Unmet(launch.model_key("intermediate_size"), f"mp {mp} does not divide {width}")


@rule("JOB026", "mcore", "pynative")
def model_against_trainer(launch: Launch) -> Iterator[Unmet]:
    """The trainer cannot build this model, or not under these degrees.

    Not every family has a pynative form. Of those that do, only DeepSeek's can be cut into stages,
    and latent attention under mp needs `q_lora_rank`. No model takes more than one MTP layer.
    """
    model, degrees, size = launch.model, launch.degrees, launch.size
    if not model:
        return
    name = model.family.name
    if degrees.trainer not in model.family.trainers:
        yield Unmet(launch.model_key("model_type"), model.family.lacks(degrees.trainer).message)
    elif not launch.is_graph and degrees.pp > 1 and not model.family.mtp:
        message = f"the pynative trainer cannot cut {name} into stages"
        yield Unmet(launch.key("pp"), message, "set it to 1")
    is_uncompressed = model.has_default_sizes and size("kv_lora_rank") and not size("q_lora_rank")
    if not launch.is_graph and degrees.mp > 1 and is_uncompressed:
        yield Unmet(launch.key("mp"), "above 1, it needs a model with q_lora_rank", "set it to 1")
    if model.family.mtp and size("num_nextn_predict_layers") > 1:
        key = launch.model_key("num_nextn_predict_layers")
        yield Unmet(key, "MindFormers builds at most 1 MTP layer")
    if model.family.moe and launch.option("add_bias_linear"):
        yield Unmet(launch.model_key("add_bias_linear"), "a model with experts can have no biases")


@rule("JOB029", "mcore", "pynative")
def misread_config(launch: Launch) -> Iterator[Unmet]:
    """MindFormers would misread the config.json in `pretrained_model_dir`.

    It does not know all the names that transformers saves, and then fails or builds another model.
    A key in the YAML overrules the file.
    """
    if launch.model and launch.job.folder_keys:
        for name, value in launch.model.repairs.items():
            if launch.option(name) != value:
                key = launch.model_key(name)
                yield Unmet(key, "MindFormers needs it beside config.json", changes={key: value})


@rule("JOB031", "mcore", "pynative")
def misspelt_network(launch: Launch) -> Iterator[Unmet]:
    """`architectures` has other capitals than MindFormers' class, so the trainer finds none.

    TeleChat3's own config.json is such a case. A key in the YAML overrules the file.
    """
    stated = launch.option("architectures")
    name = stated[0] if isinstance(stated, list) and stated else stated
    if launch.model:
        own = launch.model.family.own_class or launch.model.family.architecture
        if name != own and str(name).lower() == own.lower():
            key = launch.model_key("architectures")
            yield Unmet(key, f"MindFormers has no {name}", changes={key: [own]})
