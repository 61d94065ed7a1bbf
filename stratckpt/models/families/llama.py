"""MindFormers' legacy Llama network."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stratckpt.models import rope
from stratckpt.models.families import mcore_forward, mcore_keys
from stratckpt.models.family import Family, Hub, JobSpelling, Refusal, Weight
from stratckpt.models.forward import Forward, JobKeys, Keys, Setting, carried, fixed, number_of

_QKV = {"q": "q", "k": "kv", "v": "kv"}
_GATE, _UP = {"mlp.gate_proj.weight": "ffn"}, {"mlp.up_proj.weight": "ffn"}
_METHOD, _FACTOR = "extend_method", "scaling_factor"

SPELLINGS = {
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "n_kv_heads",
    "rope_theta": "theta",
    "params_dtype": "param_init_type",
}
_INERT = """batch_size seq_length max_position_embedding max_position_embeddings ignore_token_id
    compute_dtype layernorm_compute_type softmax_compute_type rotary_dtype residual_dtype
    embedding_init_type parallel_config use_past is_dynamic use_rope_slice use_flash_attention
    use_ring_attention use_attn_mask_compression use_eod_attn_mask_compression parallel_optimizer
    fine_grain_interleave pp_interleave_num offset init_method_std block_size num_blocks
    quant_config quantization_config llm_backend fused_rms_norm input_sliced_sig rmsnorm_compute_2d
    chunk_prefill calculate_per_token_loss pipeline_stage return_hidden_states
    parallel_decoding_params use_3d_tensor_parallel tp_x tp_y tp_z pet_config muon
    track_max_attention_logit compute_in_2d use_paged_attention use_kvcache_op is_flexible_shape
    use_past_shard qk_layernorm"""
# Jobs carry these over from other networks, and LlamaConfig takes no notice.
_IGNORED = """kv_channels head_dim hidden_act rope_scaling rope_parameters rotary_pct rotary_base
    rotary_emb_base ffn_hidden_size attention_dropout_prob hidden_dropout_prob embed_dropout_prob
    emb_dropout_prob attention_dropout initializer_range attention_bias mlp_bias pretraining_tp
    use_cache dtype torch_dtype transformers_version use_sliding_window sliding_window
    max_window_layers layer_types"""


class _Theta(Setting):
    """Rope's theta. NTK scaling counts as a larger theta."""

    def in_job(self, job: JobKeys) -> Any:
        return super().in_job(job) * self._stretch(job)

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        return {self.key: wanted[self.key] / (self._stretch(job) or 1)}

    def _stretch(self, job: JobKeys) -> float:
        return job.number(_FACTOR, 1) if job.get(_METHOD) == "NTK" else 1


class _Extension(rope.Scaling):
    """`extend_method`, whose `scaling_factor` is a number or a mapping."""

    @property
    def reads(self) -> Sequence[str]:
        return [_METHOD, _FACTOR]

    def in_job(self, job: JobKeys) -> Any:
        method = job.get(_METHOD)
        if method in (None, "NTK"):
            return None
        if method == "PI":
            return rope.linear(job.number(_FACTOR, 1))
        if method not in ("linear", "LLAMA3", "YARN"):
            return {_METHOD: str(method)}
        stated = rope.stated_scaling(job.stated, _FACTOR)
        factor = number_of(stated, "factor")
        if method != "YARN":
            return rope.llama3(stated) if method == "LLAMA3" else rope.linear(factor)
        one, every = (number_of(stated, key) for key in ("mscale", "mscale_all_dim"))
        ratio = rope.magnitude(factor, one) / rope.magnitude(factor, every)
        return rope.yarn(stated, attention_factor=ratio)

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        scaling = wanted[self.key] or {}
        if (kind := scaling.get("rope_type")) == "linear":
            return {_METHOD: "PI", _FACTOR: scaling["factor"]}
        if kind not in ("llama3", "yarn"):
            return {_METHOD: "None"}
        stated, factor = rope.parameters(scaling), scaling["factor"]
        if kind == "yarn":
            mscale = rope.mscale_for(factor, scaling.get("attention_factor", 1))
            stated |= {"mscale": mscale, "mscale_all_dim": 0.0}
        keys = {_METHOD: kind.upper(), _FACTOR: stated}
        # The network is not built unless it has more positions than the original.
        original = scaling[rope.ORIGINAL_LENGTH]
        if max(job.number("max_position_embedding", 0), job.number("seq_length", 2048)) <= original:
            keys["max_position_embedding"] = max(int(original * factor), original + 1)
        return keys

    def is_stated(self, wanted: Forward, job: JobKeys) -> bool:
        return job.get(_METHOD) is not None


FORWARD = (
    carried("num_attention_heads", 32),
    Setting("rms_norm_eps", 1e-5, hub_key="rms_norm_eps", hub_default=1e-6),
    _Theta("rope_theta", 10000.0, hub_key="rope_theta", hub_default=10000.0),
    _Extension(hub_choices=("linear", "llama3", "yarn")),
    Setting("hidden_act", "silu", hub_key="hidden_act", hub_default="silu", is_read=False),
    *fixed(architectures=mcore_forward.OWN_NETWORK, moe_config=None),
)


def _norm(name: str, source: str) -> Weight:
    rows = {f"{source}.weight": "hidden"}
    return Weight(f"{name}.weight", rows, unsharded_when="", float32_when="")


def _projections(kind: str, columns: str | None, when: str) -> list[Weight]:
    """The weights, or the biases, of q, k and v: apart, and fused."""
    rows = {x: {f"self_attn.{x}_proj.{kind}": length} for x, length in _QKV.items()}
    apart = [
        Weight(f"attention.w{x}.{kind}", rows[x], columns, 0, f"!qkv_concat {when}") for x in rows
    ]
    fused = rows["q"] | rows["k"] | rows["v"]
    return [
        *apart,
        Weight(
            f"attention.w_qkv.{kind}", fused, columns, 0, f"qkv_concat {when}", groups="kv_heads"
        ),
    ]


def _quantized(*weights: Weight) -> list[Weight]:
    """Mark a layer's matrices as quantized, as all of them are in FP8 releases."""
    return [replace(weight, is_quantized=weight.columns is not None) for weight in weights]


FAMILY = Family(
    name="llama",
    architecture="LlamaForCausalLM",
    marks=["attention.wq.weight", "attention.w_qkv.weight"],
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": None,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "qkv_has_bias": False,
        "attn_proj_has_bias": False,
        "tie_word_embeddings": False,
    },
    options={
        "params_dtype": "float16",
        "multiple_of": 256,
        "ffn_dim_multiplier": None,
        "qkv_concat": False,
    },
    forward=(*FORWARD, mcore_forward.Window(is_read=False)),
    job=JobSpelling(
        inert=frozenset([*_INERT.split(), *mcore_keys.DESCRIPTIVE]),
        ignored=frozenset(_IGNORED.split()),
        spellings=SPELLINGS,
    ),
    ends=(
        Weight(
            "model.tok_embeddings.embedding_weight",
            {"model.embed_tokens.weight": "vocabulary"},
            "hidden",
            mp_dim=0,
            stage="first",
            is_vocabulary=True,
            cut_unless_vocab_emb_dp=True,
            cut_by_cp_too=True,
            uncut_when="rmsnorm_compute_2d",
            unsharded_when="!parallel_optimizer",
            dtype_key="embedding_init_type",
        ),
        replace(_norm("model.norm_out", "model.norm"), stage="last"),
        Weight(
            "lm_head.weight",
            {"lm_head.weight": "vocabulary"},
            "hidden",
            mp_dim=0,
            when="!tie_word_embeddings",
            stage="last",
            is_vocabulary=True,
            cut_unless_vocab_emb_dp=True,
        ),
    ),
    attention=_quantized(
        _norm("attention_norm", "input_layernorm"),
        _norm("ffn_norm", "post_attention_layernorm"),
        *_projections("weight", "hidden", ""),
        *_projections("bias", None, "qkv_has_bias"),
        Weight("attention.wo.weight", {"self_attn.o_proj.weight": "hidden"}, "q", mp_dim=1),
        Weight("attention.wo.bias", {"self_attn.o_proj.bias": "hidden"}, when="attn_proj_has_bias"),
    ),
    dense=_quantized(
        Weight("feed_forward.w1.weight", _GATE, "hidden", 0, "!qkv_concat"),
        Weight("feed_forward.w3.weight", _UP, "hidden", 0, "!qkv_concat"),
        Weight(
            "feed_forward.w_gate_hidden.weight",
            _GATE | _UP,
            "hidden",
            0,
            "qkv_concat",
            groups="ffn",
        ),
        Weight("feed_forward.w2.weight", {"mlp.down_proj.weight": "hidden"}, "ffn", mp_dim=1),
    ),
    layer_prefix="model.layers",
    trainers=["graph"],
    first_release=(1, 0),
    hub=Hub(
        defaults={"intermediate_size": 11008, "head_dim": None},
        spellings={"attn_proj_has_bias": "attention_bias", "qkv_has_bias": "attention_bias"},
        refusals=[Refusal("mlp_bias", [False], "MindFormers has no parameters for those biases")],
    ),
)
