"""DeepSeek-V3: latent attention under two sets of names, shared experts, and MTP."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stratckpt.models import rope
from stratckpt.models.families import mcore, mcore_forward, mcore_keys
from stratckpt.models.families.mcore_forward import POSITIONS
from stratckpt.models.family import Family, Hub, Refusal, Weight
from stratckpt.models.forward import (
    Forward,
    JobKeys,
    Keys,
    Setting,
    carried,
    contradicts,
    fixed,
    number_of,
    same,
    value_of,
)
from stratckpt.models.sizes import Length, Sizes

_Q = {"self_attn.q_proj.weight": "mla_q"}
_Q_DOWN = {"self_attn.q_a_proj.weight": "q_latent"}
_Q_UP = {"self_attn.q_b_proj.weight": "mla_q"}
_KV_DOWN = {"self_attn.kv_a_proj_with_mqa.weight": "kv_latent_and_rope"}
_KV_UP = {"self_attn.kv_b_proj.weight": "mla_kv"}


def _linear(name: str, rows: dict[str, str], columns: str, mp_dim: int | None, when: str) -> Weight:
    return Weight(f"self_attention.{name}.weight", rows, columns, mp_dim, when, is_quantized=True)


_APART = tuple(
    replace(weight, unsharded_when="muon")
    for weight in (
        _linear("linear_q_proj", _Q, "hidden", 0, "!mla_qkv_concat !q_lora_rank"),
        _linear("linear_q_down_proj", _Q_DOWN, "hidden", None, "!mla_qkv_concat q_lora_rank"),
        _linear("linear_q_up_proj", _Q_UP, "q_latent", 0, "!mla_qkv_concat q_lora_rank"),
        _linear("linear_kv_down_proj", _KV_DOWN, "hidden", None, "!mla_qkv_concat"),
        _linear("linear_kv_up_proj", _KV_UP, "kv_latent", 0, "!mla_qkv_concat"),
    )
)
_JOINED = (
    _linear("linear_qkv", _Q | _KV_DOWN, "hidden", None, "mla_qkv_concat !q_lora_rank"),
    _linear("linear_qkv", _Q_DOWN | _KV_DOWN, "hidden", None, "mla_qkv_concat q_lora_rank"),
    _linear("linear_qb", _Q_UP, "q_latent", 0, "mla_qkv_concat q_lora_rank"),
    _linear("linear_kvb", _KV_UP, "kv_latent", 0, "mla_qkv_concat"),
)
_LATENT_NORMS = tuple(
    mcore.norm(f"self_attention.{name}", f"self_attn.{source}", length, f"qk_layernorm {when}")
    for name, source, length, when in (
        ("q_layernorm", "q_a_layernorm", "q_latent", "q_lora_rank"),
        ("kv_layernorm", "kv_a_layernorm", "kv_latent", "!mla_qkv_concat"),
        ("k_layernorm", "kv_a_layernorm", "kv_latent", "mla_qkv_concat"),
    )
)

_BIASED = "moe_router_enable_expert_bias"
_GRAPH_ROUTER_BIAS = replace(
    mcore.counter("mlp.router.expert_bias", f"{_BIASED} !pynative"),
    rows={"mlp.gate.e_score_correction_bias": "experts"},
)
ROUTER_BIAS = replace(_GRAPH_ROUTER_BIAS, name="mlp.expert_bias", when=f"{_BIASED} pynative")
MOE_OPTIONS = {_BIASED: True, "moe_shared_expert_intermediate_size": None}
_SHARED = mcore.gated_mlp("mlp.shared_experts", "mlp.shared_experts", "shared_ffn", is_cut=False)
SHARED_EXPERTS = (
    *(replace(weight, when="n_shared_experts") for weight in _SHARED),
    Weight(
        "mlp.shared_experts.shared_experts_gate.weight",
        {"mlp.shared_expert_gate.weight": "1"},
        "hidden",
        when="n_shared_experts use_shared_expert_gating",
        float32_when="",
    ),
)

_LENGTHS: dict[str, Length] = {
    "kv_latent": lambda s: s.of("kv_lora_rank"),
    "kv_latent_and_rope": lambda s: s.of("kv_lora_rank") + s.of("qk_rope_head_dim"),
    "mla_q": lambda s: s.heads * (s.of("qk_nope_head_dim") + s.of("qk_rope_head_dim")),
    "mla_kv": lambda s: s.heads * (s.of("qk_nope_head_dim") + s.of("v_head_dim")),
    "mla_v": lambda s: s.heads * s.of("v_head_dim"),
}

FACTOR = "rotary_scaling_factor"
_SCALE = "attention scale (rotary_scaling_factor, mscale)"
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "mscale": 0.707, "mscale_all_dim": 0.707}


def yarn_keys(job: JobKeys) -> dict[str, Any]:
    """A job's YaRN parameters. Each has a key of its own, which `rope_scaling` overrules."""
    own = {key: job.get(key, default) for key, default in _YARN_DEFAULTS.items()}
    return {"factor": job.get(FACTOR, 40), **own, **rope.stated_scaling(job.stated)}


class _Positions(rope.Scaling):
    """YaRN. MindFormers multiplies the angles by the factor that belongs on cosine and sine."""

    @property
    def reads(self) -> Sequence[str]:
        return [rope.SCALING, POSITIONS, FACTOR, *_YARN_DEFAULTS]

    def in_job(self, job: JobKeys) -> Any:
        if (kind := mcore_forward.positions_of(job)) != "yarn":
            return None if kind == "rope" else {POSITIONS: kind}
        keys = yarn_keys(job)
        length = job.get("seq_length" if job.get(rope.SCALING) else "max_position_embeddings", 4096)
        keys[rope.ORIGINAL_LENGTH] = value_of(keys, rope.ORIGINAL_LENGTH, length)
        factor, one, every = (number_of(keys, k) for k in ("factor", "mscale", "mscale_all_dim"))
        ratio = rope.magnitude(factor, one) / rope.magnitude(factor, every)
        return rope.yarn(keys, angle_factor=ratio)

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        if not _is_yarn(wanted):
            return {rope.SCALING: None, POSITIONS: "rope"}
        stated = {"type": "yarn", **rope.parameters(wanted[self.key]), **self.yarn_keys(wanted)}
        return {rope.SCALING: stated}

    def is_stated(self, wanted: Forward, job: JobKeys) -> bool:
        if job.get(rope.SCALING) or not _is_yarn(wanted):
            return True
        keys = self.job_keys(wanted, job)[rope.SCALING]
        own = {key: keys[key] for key in _YARN_DEFAULTS if key in keys}
        return contradicts(job, {POSITIONS: "yarn", FACTOR: keys["factor"], **own})

    def yarn_keys(self, wanted: Forward) -> Keys:
        """The `mscale` keys, from which both sides take the attention scale under YaRN."""
        if _SCALE not in wanted:
            return {}
        mscale = rope.mscale_for(wanted[self.key]["factor"], wanted[_SCALE] ** 0.5)
        return {"mscale": mscale, "mscale_all_dim": mscale}


_POSITIONS = _Positions(hub_choices=["yarn"])


class _AttentionScale(Setting):
    """YaRN's factor on attention's scores. MindFormers applies it even with plain rope."""

    @property
    def inherited(self) -> Sequence[str]:
        return [rope.SCALING]

    @property
    def reads(self) -> Sequence[str]:
        return [rope.SCALING, FACTOR, "mscale"]

    def in_job(self, job: JobKeys) -> Any:
        keys = yarn_keys(job)
        return rope.magnitude(number_of(keys, "factor"), number_of(keys, "mscale")) ** 2

    def in_config(self, config: Keys) -> Any:
        stated = rope.stated_scaling(config)
        if stated.get("rope_type", stated.get("type", "default")) == "default":
            return 1.0
        factor, mscale = number_of(stated, "factor", 1), number_of(stated, "mscale_all_dim", 0)
        return rope.magnitude(factor, mscale) ** 2

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        if _is_yarn(wanted):
            return _POSITIONS.job_keys(wanted, job)
        if same(wanted[self.key], 1.0):
            return {FACTOR: 1}
        factor = stated if (stated := job.number(FACTOR, 40)) > 1 else 40
        return {FACTOR: factor, "mscale": rope.mscale_for(factor, wanted[self.key] ** 0.5)}

    def config_keys(self, wanted: Forward, config: Keys) -> Keys:
        return _POSITIONS.config_keys(wanted, config) if _is_yarn(wanted) else {}

    def is_stated(self, wanted: Forward, job: JobKeys) -> bool:
        if _is_yarn(wanted):
            return _POSITIONS.is_stated(wanted, job)
        return mcore_forward.positions_of(job) != "rope" or super().is_stated(wanted, job)


class _LatentEpsilon(Setting):
    """The epsilon of the latent norms.

    transformers' latent norms always add 1e-6, where MindFormers' and vLLM's add `rms_norm_eps`.

    Releases have up to 1e-5, which changes a norm's output by less than bfloat16 shows.
    """

    def in_job(self, job: JobKeys) -> Any:
        return epsilon if (epsilon := job.number("rms_norm_eps", 1e-6)) > 1e-5 else 1e-6

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        return {"rms_norm_eps": wanted["rms_norm_eps"]} if "rms_norm_eps" in wanted else {}


def _is_yarn(wanted: Forward) -> bool:
    return (wanted.get(rope.SCALING) or {}).get("rope_type") == "yarn"


def _repairs(written: Keys, sizes: Sizes) -> Keys:
    """The keys that a job needs for MindFormers to build this model.

    MindFormers lacks Kimi's name, and takes transformers 5's `qk_head_dim` for the nope part.
    """
    name = {"model_type": "deepseek_v3"} if written.get("model_type") == "kimi_k2" else {}
    return name | (
        {"qk_head_dim": sizes.of("qk_nope_head_dim")} if "qk_head_dim" in written else {}
    )


LATENT_NORMS = Setting("qk_layernorm", False, hub_default=True)
FORWARD = (
    *mcore_forward.COMMON,
    *mcore_forward.ORDINARY_LAYERS,
    *mcore_forward.ROUTING,
    *fixed(multi_latent_attention=True, moe_n_hash_layers=0),
    LATENT_NORMS,
    mcore_forward.Window(),
    mcore_forward.activation(has_experts=True),
    _POSITIONS,
    _AttentionScale(_SCALE, scales=(*_Q, *_Q_UP)),
    Setting(
        "moe_router_score_function",
        "sigmoid",
        hub_key="scoring_func",
        hub_default="sigmoid",
        hub_choices=["sigmoid"],
    ),
    carried("num_experts_per_tok", 8),
    mcore_forward.Normalised("norm_topk_prob", True, hub_key="norm_topk_prob", hub_default=True),
    mcore_forward.ExpertGroups(default=(8, 4), hub_key="n_group"),
)

FAMILY = Family(
    name="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    marks=["self_attention.linear_kv_up_proj.weight", "self_attention.linear_kvb.weight"],
    defaults={
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_nextn_predict_layers": 1,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "num_experts": 256,
        "n_shared_experts": 1,
        "qkv_has_bias": False,
    },
    options={**mcore.OPTIONS, **MOE_OPTIONS, "mla_qkv_concat": True, "moe_layer_freq": 1},
    forward=(
        *FORWARD,
        carried("num_attention_heads", 128),
        carried("routed_scaling_factor", 2.5),
        _LatentEpsilon("rms_norm_eps of the latent norms", hub_default=1e-6),
    ),
    job=replace(
        mcore_keys.JOB,
        ignored=(*mcore_keys.JOB.ignored, "tie_word_embeddings", "num_key_value_heads"),
        spellings={**mcore_keys.JOB.spellings, "num_experts": "n_routed_experts"},
        repairs=_repairs,
    ),
    ends=mcore.ENDS,
    attention=(
        *mcore.LAYER_NORMS,
        *_APART,
        *_JOINED,
        *_LATENT_NORMS,
        _linear("linear_proj", {"self_attn.o_proj.weight": "hidden"}, "mla_v", 1, ""),
        mcore.MAX_LOGITS,
    ),
    dense=mcore.DENSE_MLP,
    moe=(
        *mcore.ROUTED_EXPERTS,
        *SHARED_EXPERTS,
        _GRAPH_ROUTER_BIAS,
        ROUTER_BIAS,
        mcore.counter("mlp.router.expert_load", f"{_BIASED} !pynative"),
    ),
    mtp=mcore.MTP,
    lengths=_LENGTHS,
    first_release=(1, 6),
    hub=Hub(
        other_types=["kimi_k2"],
        # Attention repeats its KV heads unless there are as many as heads.
        defaults={"num_key_value_heads": 128},
        spellings={"num_experts": "n_routed_experts"},
        always={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
        refusals=[
            Refusal("rope_interleave", [True], "MindFormers takes the rope rows as interleaved"),
            Refusal("moe_layer_freq", [1], "transformers ignores it, and DeepSeek's code does not"),
            Refusal("attention_bias", [False], "MindFormers has no parameters for those biases"),
        ],
    ),
)
