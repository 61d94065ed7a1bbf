"""The terms in which a model family is described."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Trainer = Literal["graph", "pynative"]


@dataclass(frozen=True, eq=False)
class Weight:
    """One of MindFormers' parameters. Lengths are named as the properties of `Sizes`."""

    name: str
    """Within its layer, if it is in one."""
    rows: Mapping[str, str]
    """Hugging Face's tensors that are joined on dim 0, each with its length. "" is no tensor."""
    columns: str | None = None
    """None for a vector."""
    mp_dim: int | None = None
    """The dim that model parallelism cuts."""
    when: str = ""
    """The options that must be on for it to exist, or with `!`, off."""

    groups: str | None = None
    """How many groups fused rows are dealt into: see `views.building.joined`. Else one."""
    grouped_per_rank_when: str | None = None
    """The options under which there is instead one group for each model-parallel rank."""

    is_routed: bool = False
    """Whether it stacks all routed experts, each one transposed. ep cuts its dim 0."""
    on_expert_mesh: bool = False
    stage: Literal["layer", "first", "last", "last layer"] = "layer"
    """Where a pipeline has it: with its own layer, at an end, or with the last decoder layer."""
    is_vocabulary: bool = False
    """Whether its rows are tokens. mp leaves it uncut if it does not divide them."""
    cut_unless_vocab_emb_dp: bool = False
    cut_by_cp_too: bool = False

    is_trained: bool = True
    """If not, it has no optimizer state, and no optimizer shards."""
    optimizer_shards: Literal["allowed", "never", "not with Muon"] = "allowed"
    float32_when: str | None = None
    """The options under which it is float32 whatever `params_dtype` says. "" is always."""

    @property
    def is_counter(self) -> bool:
        """Statistics of the router, which start at zero and which Hugging Face lacks."""
        return "" in self.rows


@dataclass(frozen=True)
class Refusal:
    """A config.json for which the tables would give a different model."""

    key: str
    allowed: Sequence[object]
    """The first is the value of an absent key."""
    reason: str


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    """Hugging Face's `model_type`."""
    architecture: str
    marks: Sequence[str]
    """A layer's names, any one of which tells it from the families after it."""
    defaults: Mapping[str, object]
    """MindFormers' own, for the keys that a job leaves out."""
    ends: Sequence[Weight]
    """The weights outside the layers."""
    attention: Sequence[Weight]
    """With the layer's norms."""
    dense: Sequence[Weight] = ()
    moe: Sequence[Weight] = ()
    mtp: Sequence[Weight] = ()
    """What a multi-token prediction layer has around an ordinary one."""
    layer_prefix: str = "decoder.layers"
    trainers: Sequence[Trainer] = ("graph", "pynative")
    refusals: Sequence[Refusal] = ()
    export_defaults: Mapping[str, object] = field(default_factory=dict)
    """Keys of a job that Hugging Face's model lacks, with the only value that it can follow."""

    @property
    def is_legacy(self) -> bool:
        return self.layer_prefix != "decoder.layers"
