"""The terms in which a model family is described."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from stratckpt.errors import StratckptError
from stratckpt.models.forward import Keys, Setting, Trainer
from stratckpt.models.sizes import Length, Sizes, usual_keys


@dataclass(frozen=True, eq=False)
class Weight:
    """One of MindFormers' parameters. Lengths are named as in `Sizes`, or are numbers."""

    name: str
    """Within its layer, if it is in one."""
    rows: Mapping[str, str]
    """Hugging Face's tensors that it joins, each with its rows. "" is no tensor.

    `*` stands for an expert's number, and `NAME[2]` is one element of a vector.
    """
    columns: str | None = None
    """None for a vector."""
    mp_dim: int | None = None
    """The dim that model parallelism cuts."""
    when: str = ""
    """The options that must be on for it to exist, or with `!`, off."""
    in_layers: str = ""
    """The kind of layer that has it, as `Family.kinds_of_layer` names them. "" is every layer."""

    groups: str | None = None
    """How many groups fused rows are dealt into: see `views.building.joined`. Else one."""
    grouped_per_rank_when: str | None = None
    """The options under which there is instead one group for each model-parallel rank."""
    joined_dim: int = 0
    """The dim on which Hugging Face's tensors are joined."""

    is_routed: bool = False
    """Whether it stacks all routed experts, each one transposed. ep cuts its dim 0."""
    on_expert_mesh: bool = False
    stage: Literal["layer", "first", "last", "last layer"] = "layer"
    """Where a pipeline has it: with its own layer, at an end, or with the last decoder layer."""
    is_vocabulary: bool = False
    """Whether its rows are tokens. mp leaves it uncut if it does not divide them."""
    cut_unless_vocab_emb_dp: bool = False
    cut_by_cp_too: bool = False
    uncut_when: str | None = None
    """The options under which mp leaves it whole."""
    fsdp_dim: int | None = 0
    """The dim that the pynative trainer's FSDP cuts. None if it keeps a copy on each rank."""
    fsdp_ignores: bool = False
    """Whether FSDP leaves it alone, so that its layout has no FSDP axis."""

    is_trained: bool = True
    """An untrained weight has no optimizer state, and no optimizer shards."""
    is_adapter: bool = False
    """Whether it is the A or the B of a LoRA adapter."""
    is_frozen: bool = False
    """Whether a LoRA job leaves it as loaded: it has no optimizer state, but is still sharded."""
    unsharded_when: str | None = None
    """The options under which the graph trainer's optimizer does not shard it. "" is always."""
    initial: float = 0.0
    """The value of each element at the start, if Hugging Face has no tensor for it."""

    float32_when: str | None = None
    """The options under which it is float32 whatever `params_dtype` says. "" is always."""
    dtype_key: str = ""
    """A key that gives its type in place of `params_dtype`."""
    is_table: bool = False
    """Whether it holds indices: int32 in a job, and int64 in Hugging Face."""
    is_quantized: bool = False
    """Whether the family's FP8 releases quantize it."""

    @property
    def is_counter(self) -> bool:
        """Whether Hugging Face lacks it: a statistic, or a constant."""
        return "" in self.rows


@dataclass(frozen=True)
class Refusal:
    """A config.json for which the tables would give a different model."""

    key: str
    allowed: Sequence[object]
    """The first is the value of an absent key."""
    reason: str

    def applies_to(self, config: Keys) -> bool:
        return config.get(self.key) is not None and config[self.key] not in self.allowed


@dataclass(frozen=True)
class Hub:
    """How Hugging Face has a family: the frame of its tensors' names, and its config.json."""

    layers: str = "model.layers"
    mtp_layers: str = ""
    """Without this prefix, MTP layers follow the others, and repeat the embedding and head."""
    marks: tuple[str, ...] = ("self_attn.", "mlp.")
    """How names within a layer begin."""
    embedding: str = "model.embed_tokens.weight"
    head: str = "lm_head.weight"
    other_names: Mapping[str, str] = field(default_factory=dict)
    """Substitutions, in order, from the other names that transformers saves."""
    module_names: Mapping[str, str] = field(default_factory=dict)
    """Substitutions, in order, to the names of transformers' modules, which peft goes by."""
    has_fp8_blocks: bool = True
    """Whether its quantized releases have FP8 blocks with a float32 `weight_scale_inv`."""

    other_types: Sequence[str] = ()
    """Further values of `model_type`, for the same network."""
    defaults: Keys = field(default_factory=dict)
    """transformers' sizes, where they are not MindFormers'."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """config.json's name for a key, where it is not the usual one."""
    always: Keys = field(default_factory=dict)
    """Keys that transformers does not read, and that other loaders need."""
    refusals: Sequence[Refusal] = ()
    in_release_keys: Callable[[Keys], Keys] = dict
    """Respells a config.json that transformers saved as the family's release has it."""

    def released_name(self, name: str) -> str:
        return _substituted(name, self.other_names)

    def module_name(self, name: str) -> str:
        return _substituted(name, self.module_names)


def _substituted(name: str, substitutions: Mapping[str, str]) -> str:
    for pattern, new in substitutions.items():
        name = re.sub(pattern, new, name)
    return name


@dataclass(frozen=True)
class JobSpelling:
    """How MindFormers reads the model keys of a family's job."""

    inert: Collection[str]
    """Keys that the forward pass does not depend on, beyond rounding. In the usual spelling."""
    ignored: Collection[str] = ()
    """Keys that the network does not read, though others do."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The usual spelling of keys that only this family has under two names."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The name that the network reads a key by, where it is not the usual one."""
    repairs: Callable[[Keys, Sizes], Keys] = lambda _written, _sizes: {}
    """From a job's keys as written: those to add, or MindFormers builds another model or none."""

    def usual(self, keys: Keys) -> dict[str, Any]:
        return {self.aliases.get(key, key): value for key, value in usual_keys(keys).items()}

    def spelt(self, keys: Keys) -> dict[str, Any]:
        return {self.spellings.get(key, key): value for key, value in keys.items()}


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    """Hugging Face's `model_type`."""
    architecture: str
    marks: Sequence[str]
    """A layer's names, any one of which tells it from the families after it."""
    defaults: Keys
    """The keys that decide its tensors, with MindFormers' default values."""
    options: Keys
    """Like `defaults`, for the keys that config.json does not have."""
    forward: Sequence[Setting]
    """What else decides its forward pass."""
    job: JobSpelling
    ends: Sequence[Weight]
    """The weights outside the layers."""
    attention: Sequence[Weight]
    """The attention's weights, and the layer's norms."""
    dense: Sequence[Weight] = ()
    moe: Sequence[Weight] = ()
    mtp: Sequence[Weight] = ()
    """What a multi-token prediction layer has around an ordinary one."""
    lengths: Mapping[str, Length] = field(default_factory=dict)
    """The lengths that its weights name, beyond those of `Sizes`."""
    kinds_of_layer: Callable[[Sizes, int], Collection[str]] = lambda _sizes, _layer: ()
    """A layer's kinds, for `Weight.in_layers`. MTP layers count on from the others."""
    hub: Hub = field(default_factory=Hub)
    layer_prefix: str = "decoder.layers"
    trainers: Sequence[Trainer] = ("graph", "pynative")
    own_class: str = ""
    """MindFormers' name for the network, if that is not `architecture`."""
    has_known_mp_with_fsdp: bool = True
    """Whether the layouts of the pynative trainer are known where both cut its weights."""
    first_release: tuple[int, int] = (1, 7)
    """No release of MindFormers before this one trained it."""

    @property
    def is_legacy(self) -> bool:
        return self.layer_prefix != "decoder.layers"

    @property
    def can_tie_head(self) -> bool:
        return "tie_word_embeddings" not in self.job.ignored

    @property
    def weights(self) -> list[Weight]:
        return [*self.ends, *self.attention, *self.dense, *self.moe, *self.mtp]

    def lacks(self, trainer: Trainer) -> StratckptError:
        """The refusal to write for a trainer that does not have this family."""
        message = f"MindFormers has no {self.name} for the {trainer} trainer"
        return StratckptError(message, hint=f"give --trainer {self.trainers[0]}, or a job of it")

    def has_weights_of(self, other: "Family") -> bool:
        """Whether the decoder layers of both can have the same parameters."""
        ours, theirs = ({w.name for w in (*f.attention, *f.dense, *f.moe)} for f in (self, other))
        return ours == theirs

    @cached_property
    def known_keys(self) -> set[str]:
        """Every key of a job that is classified, in the usual spelling."""
        read = (key for row in self.forward for key in row.reads)
        return {*self.defaults, *self.options, *read, *self.job.inert}
