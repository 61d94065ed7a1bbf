"""The rows of the forward-pass table that several of MindFormers' MCore networks share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stratckpt.models import rope
from stratckpt.models.forward import (
    Forward,
    JobKeys,
    Keys,
    Setting,
    carried,
    count_of,
    fixed,
    same,
    value_of,
)

POSITIONS = "position_embedding_type"
OWN_NETWORK = "the family's own"
"""`Model.of_job` leaves out an `architectures` that names it."""


@dataclass(frozen=True)
class Activation(Setting):
    """The MLP's activation function.

    MindFormers has three names for a gated SiLU, and the graph trainer's GELU is approximate.
    """

    has_dense: bool = True
    has_experts: bool = False

    def in_job(self, job: JobKeys) -> Any:
        name = str(job.get(self.key, self.default)).lower()
        name = "silu" if name in ("swiglu", "fusedswiglu") else name
        if job.trainer == "pynative" or name == "silu":
            return name
        if self.has_experts:
            return f"{name}, with silu in the routed experts" if self.has_dense else "silu"
        return "gelu_pytorch_tanh" if name == "gelu" else name

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        name = wanted[self.key]
        return {self.key: name.removesuffix("_pytorch_tanh")} if name in self.hub_choices else {}


class Clamp(Setting):
    """The limit on a SwiGLU's inputs. Only the pynative trainer's fused kernel applies it."""

    @property
    def inherited(self) -> Sequence[str]:
        return [self.key, "hidden_act"] if self.hub_key else []

    def in_job(self, job: JobKeys) -> Any:
        is_fused = job.get("hidden_act") == "fusedswiglu" or job.get("bias_swiglu_fusion")
        is_applied = job.trainer == "pynative" and is_fused
        is_set = job.stated.get(self.key, self.default) is not None
        return job.number(self.key, self.default) if is_applied and is_set else None

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        limit = wanted[self.key]
        return {self.key: limit} | ({} if limit is None else {"hidden_act": "fusedswiglu"})

    def is_stated(self, wanted: Forward, job: JobKeys) -> bool:
        return not same(job.stated.get(self.key, wanted[self.key]), wanted[self.key])


class PlainPositions(rope.Scaling):
    """The positions of grouped-query attention: plain rope. With YaRN, its network is not built."""

    @property
    def reads(self) -> Sequence[str]:
        return [rope.SCALING, POSITIONS]

    def in_job(self, job: JobKeys) -> Any:
        return None if (kind := positions_of(job)) == "rope" else {POSITIONS: kind}

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        return {rope.SCALING: None, POSITIONS: "rope"}


@dataclass(frozen=True)
class Window(Setting):
    """How many tokens each attends to, where that is limited. Only the graph trainer limits it."""

    key: str = "window_size"
    first_sliding_layer: int = 0
    """transformers' default for `max_window_layers`, if the family has that key."""

    def in_job(self, job: JobKeys) -> Any:
        window, skipped = job.get(self.key), job.get("window_attn_skip_freq")
        if not (window and self.is_read) or job.trainer == "pynative":
            return None
        match window:
            case [int(before), 0] if skipped is None:
                return None if before == -1 else before + 1
        return f"{window}" + (f" with window_attn_skip_freq {skipped}" if skipped else "")

    def in_config(self, config: Keys) -> Any:
        is_on = config.get("use_sliding_window") and config.get("sliding_window", 1) is not None
        if not (self.hub_key and is_on):
            return None
        layers, sliding = count_of(config, "num_hidden_layers", 32), None
        if self.first_sliding_layer and isinstance(kinds := config.get("layer_types"), list):
            sliding = kinds.count("sliding_attention")
        elif self.first_sliding_layer:
            sliding = max(
                layers - count_of(config, "max_window_layers", self.first_sliding_layer), 0
            )
        tokens = count_of(config, "sliding_window", 4096)
        if sliding in (None, layers):
            return tokens
        return f"{tokens} in {sliding} of the layers" if sliding else None

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        tokens = wanted[self.key]
        return {self.key: [tokens - 1, 0] if isinstance(tokens, int) else None}

    def config_keys(self, wanted: Forward, config: Keys) -> Keys:
        tokens = wanted[self.key]
        if not self.hub_key or isinstance(tokens, str):
            return {}
        keys = {"use_sliding_window": bool(tokens), "sliding_window": tokens, "layer_types": None}
        return keys | ({"max_window_layers": 0} if tokens and self.first_sliding_layer else {})


class Normalised(Setting):
    """Whether the chosen experts' scores sum to 1.

    The graph trainer does not normalise the score if only one expert is chosen.
    """

    def in_job(self, job: JobKeys) -> Any:
        is_alone = job.trainer == "graph" and job.get("num_experts_per_tok") == 1
        return super().in_job(job) and not is_alone


@dataclass(frozen=True)
class ExpertGroups(Setting):
    """Routing within the best groups of experts: None, or how the groups are chosen.

    The graph trainer ranks a group by its best `num_experts_per_tok // topk_group` scores. The
    pynative trainer and transformers rank it by its best two.
    """

    key: str = "n_group"

    @property
    def inherited(self) -> Sequence[str]:
        return self.reads if self.hub_key else []

    @property
    def reads(self) -> Sequence[str]:
        return ["n_group", "topk_group"]

    def in_job(self, job: JobKeys) -> Any:
        groups, kept = self._counts(job.stated)
        chosen = count_of(job.stated, "num_experts_per_tok", 8)
        return _grouping(groups, kept, chosen // max(kept, 1) if job.trainer == "graph" else 2)

    def in_config(self, config: Keys) -> Any:
        return _grouping(*self._counts(config), 2) if self.hub_key else None

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        return {key: (wanted[self.key] or {}).get(key, 1) for key in self.reads}

    def config_keys(self, wanted: Forward, config: Keys) -> Keys:
        return self.job_keys(wanted, JobKeys({}, "graph")) if self.hub_key else {}

    def _counts(self, keys: Keys) -> tuple[int, int]:
        defaults = zip(self.reads, self.default or (0, 0), strict=True)
        groups, kept = (count_of(keys, key, 0) if key in keys else n for key, n in defaults)
        return groups, kept


def positions_of(job: JobKeys) -> str:
    """The kind of positions. `rope_scaling` overrules `position_embedding_type`."""
    if scaling := rope.stated_scaling(job.stated):
        return str(value_of(scaling, "type", scaling.get("rope_type")))
    return str(job.get(POSITIONS, "rope"))


def activation(*, has_dense: bool = True, has_experts: bool = False) -> Activation:
    return Activation(
        "hidden_act",
        "silu",
        has_dense,
        has_experts,
        hub_key="hidden_act",
        hub_default="silu",
        hub_choices=("silu", "gelu", "gelu_pytorch_tanh"),
    )


def _grouping(groups: int, kept: int, ranked_by: int) -> dict[str, int] | None:
    if groups <= 1 or kept == groups:
        return None
    return {"n_group": groups, "topk_group": kept, "scores that rank a group": ranked_by}


COMMON = (
    carried("rms_norm_eps", 1e-6),
    carried("rope_theta", 10000.0),
    *fixed(
        architectures=OWN_NETWORK,
        model_architecture="decoder_only",
        normalization="RMSNorm",
        gated_linear_unit=True,
        add_bias_linear=False,
        apply_residual_connection_post_layernorm=False,
        post_process=True,
        use_attention_mask=True,
        use_alibi_mask=False,
        nope_layer_interval=None,
        rotary_interleaved=False,
        rotary_percent=1.0,
    ),
    # Only some networks and releases read these, and a job does not say which release ran it.
    *fixed(
        use_rope_scaling=False,
        rotary_seq_len_interpolation_factor=None,
        partial_rotary_factor=1.0,
        softmax_scale=None,
        apply_query_key_layer_scaling=False,
        sandwich_norm=False,
    ),
)
ORDINARY_LAYERS = (
    *fixed(experimental_attention_variant=None, enable_hyper_connections=False),
    Clamp("activation_func_clamp_value"),
)
"""Without sparse attention, hyper-connections or a clamp."""
ROUTING = fixed(
    moe_router_force_expert_balance=False,
    moe_apply_probs_on_input=False,
    use_shared_expert_gating=False,
    enable_expert_relocation=False,
)
