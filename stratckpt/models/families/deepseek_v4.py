"""DeepSeek-V4: compressed attention with one KV head, hyper-connections, and hashed routing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stratckpt.errors import StratckptError
from stratckpt.models import rope
from stratckpt.models.families import deepseek_v3, mcore, mcore_forward, mcore_keys
from stratckpt.models.families.deepseek_v3 import FACTOR
from stratckpt.models.family import Family, Hub, Refusal, Weight
from stratckpt.models.forward import (
    Forward,
    JobKeys,
    Keys,
    Setting,
    carried,
    count_of,
    fixed,
    number_of,
)
from stratckpt.models.sizes import Length, Sizes, UnknownSizeError

_RATIOS = "compress_ratios"
_LAYER_TYPES = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}
_CORE = "self_attention.core_attention"


def _linear(name: str, source: str, rows: str, columns: str, mp_dim: int | None = None) -> Weight:
    return Weight(name, {f"{source}.weight": rows}, columns, mp_dim, is_quantized=True)


def _float32(name: str, source: str, rows: str, columns: str | None = None) -> Weight:
    """A float32 weight of a hyper-connection. FSDP cuts a matrix's columns, and no vector."""
    return Weight(name, {source: rows}, columns, fsdp_dim=1 if columns else None, float32_when="")


def _ones(name: str, length: str) -> Weight:
    return Weight(name, {"": length}, is_trained=False, initial=1.0, float32_when="")


def _compressor(name: str, source: str, ratio: int, head: str) -> list[Weight]:
    """A compressor's weights.

    At ratio 4 its windows overlap, so it projects to two heads' width.
    """
    wide = f"twice_{head}" if ratio == 4 else head
    weights = (
        Weight(f"{name}.linear_wkv.weight", {f"{source}.wkv.weight": wide}, "hidden"),
        Weight(f"{name}.linear_wgate.weight", {f"{source}.wgate.weight": wide}, "hidden"),
        Weight(f"{name}.ape", {f"{source}.ape": str(ratio)}, wide),
        mcore.norm(f"{name}.norm", f"{source}.norm", head),
    )
    return [replace(weight, in_layers=f"ratio {ratio}") for weight in weights]


def _hyper_connection(part: str) -> list[Weight]:
    name, source = f"{part}_hc", f"hc_{part}"
    alphas = enumerate(("pre", "post", "res"))
    return [
        _float32(f"{name}.mapping_proj.weight", f"{source}_fn", "mixes", "all_streams"),
        _float32(f"{name}.bias", f"{source}_base", "mixes"),
        *(_float32(f"{name}.alpha_{kind}", f"{source}_scale[{n}]", "1") for n, kind in alphas),
        _ones(f"{name}.rms_weight", "all_streams"),
    ]


def _hyper_head(name: str) -> list[Weight]:
    weights = (
        _float32(f"{name}.hc_fn.weight", "hc_head_fn", "streams", "all_streams"),
        _float32(f"{name}.hc_base", "hc_head_base", "streams"),
        _float32(f"{name}.hc_scale", "hc_head_scale", "1"),
    )
    return [replace(weight, stage="last") for weight in weights]


_INDEXER = (
    _linear(f"{_CORE}.indexer.linear_wq_b.weight", "attn.indexer.wq_b", "index_q", "q_latent"),
    Weight(
        f"{_CORE}.indexer.linear_weights_proj.weight",
        {"attn.indexer.weights_proj.weight": "index_heads"},
        "hidden",
    ),
    *_compressor(f"{_CORE}.indexer.compressor", "attn.indexer.compressor", 4, "index_head"),
)
_ATTENTION = (
    mcore.norm("input_layernorm", "attn_norm"),
    mcore.norm("pre_mlp_layernorm", "ffn_norm"),
    _linear("self_attention.linear_q_down_proj.weight", "attn.wq_a", "q_latent", "hidden"),
    mcore.norm("self_attention.q_layernorm", "attn.q_norm", "q_latent", "qk_layernorm"),
    _linear("self_attention.linear_q_up_proj.weight", "attn.wq_b", "q", "q_latent", mp_dim=0),
    _ones("self_attention.q_rms_gamma", "head"),
    _linear("self_attention.linear_kv_proj.weight", "attn.wkv", "head", "hidden"),
    mcore.norm("self_attention.kv_layernorm", "attn.kv_norm", "head", "qk_layernorm"),
    _linear("self_attention.linear_o_group_proj", "attn.wo_a", "o_latent", "o_group"),
    _linear("self_attention.linear_proj.weight", "attn.wo_b", "hidden", "o_latent"),
    Weight(f"{_CORE}.attn_sink", {"attn.attn_sink": "heads"}, float32_when=""),
    *_compressor(f"{_CORE}.compressor", "attn.compressor", 4, "head"),
    *_compressor(f"{_CORE}.compressor", "attn.compressor", 128, "head"),
    *(replace(weight, when="!csa_dense_mode", in_layers="ratio 4") for weight in _INDEXER),
    *_hyper_connection("attn"),
    *_hyper_connection("ffn"),
)
_MLP_NAMES = {
    "mlp.": "ffn.",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "e_score_correction_bias": "bias",
}
_MOE = (
    *mcore.ROUTED_EXPERTS,
    *deepseek_v3.SHARED_EXPERTS,
    replace(deepseek_v3.ROUTER_BIAS, in_layers="scored"),
    Weight(
        "mlp.router.tid2eid",
        {"mlp.gate.tid2eid": "vocabulary"},
        "chosen",
        in_layers="hashed",
        is_vocabulary=True,
        fsdp_ignores=True,
        is_trained=False,
        is_table=True,
    ),
)
_MTP = (
    mcore.norm("enorm", "enorm"),
    mcore.norm("hnorm", "hnorm"),
    mcore.norm("final_layernorm", "norm"),
    Weight(
        "eh_proj.weight",
        {"e_proj.weight": "hidden", "h_proj.weight": "hidden"},
        "hidden",
        joined_dim=1,
        is_quantized=True,
    ),
    *_hyper_head("hc_head"),
)
_END_NAMES = {"model.embed_tokens": "embed", "model.norm": "norm", "lm_head": "head"}

_LENGTHS: dict[str, Length] = {
    "twice_head": lambda s: 2 * s.head,
    "o_latent": lambda s: s.of("o_groups") * s.of("o_lora_rank"),
    "o_group": lambda s: s.q // max(s.of("o_groups"), 1),
    "index_heads": lambda s: s.of("index_n_heads"),
    "index_head": lambda s: s.of("index_head_dim"),
    "twice_index_head": lambda s: 2 * s.of("index_head_dim"),
    "index_q": lambda s: s.of("index_n_heads") * s.of("index_head_dim"),
    "streams": lambda s: s.of("hc_mult"),
    "all_streams": lambda s: s.of("hc_mult") * s.hidden,
    "mixes": lambda s: s.of("hc_mult") * (2 + s.of("hc_mult")),
    "chosen": lambda s: s.of("num_experts_per_tok"),
}


def _kinds_of_layer(sizes: Sizes, layer: int) -> list[str]:
    if (ratios := sizes.keys.get(_RATIOS)) is None:
        raise UnknownSizeError(f"the model's {_RATIOS} is not given")
    is_list = isinstance(ratios, list) and all(r in _LAYER_TYPES.values() for r in ratios)
    if not is_list or len(ratios) < sizes.layers:
        raise StratckptError(
            f"the model's {_RATIOS} is {ratios!r:.40}; expected 0, 4 or 128 for each layer"
        )
    is_hashed = layer < min(sizes.of("num_hash_layers"), sizes.layers)
    ratio = ratios[layer] if layer < len(ratios) else 0
    return [f"ratio {ratio}", "hashed" if is_hashed else "scored"]


class _Positions(rope.Scaling):
    """The compressed layers' YaRN. A job's `rope_scaling` does not set the original length."""

    @property
    def reads(self) -> Sequence[str]:
        return [rope.SCALING, mcore_forward.POSITIONS, FACTOR, rope.ORIGINAL_LENGTH]

    def in_job(self, job: JobKeys) -> Any:
        if (kind := mcore_forward.positions_of(job)) not in ("rope", "yarn"):
            return {mcore_forward.POSITIONS: kind}
        length = job.get(rope.ORIGINAL_LENGTH, 4096)
        return rope.yarn({**deepseek_v3.yarn_keys(job), rope.ORIGINAL_LENGTH: length})

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        keys = rope.parameters(wanted[self.key] or {"factor": 1})
        return {FACTOR if key == "factor" else key: value for key, value in keys.items()}

    def attention_factor(self, stated: Keys) -> float:
        return number_of(stated, "attention_factor", 1)


_NO_LIMIT = 65504.0
"""transformers always clamps. No value of float16 is above this."""


class _Limit(mcore_forward.Clamp):
    def in_config(self, config: Keys) -> Any:
        limit = super().in_config(config)
        return None if limit >= _NO_LIMIT else limit

    def config_keys(self, wanted: Forward, config: Keys) -> Keys:
        return {self.key: _NO_LIMIT if wanted[self.key] is None else wanted[self.key]}


class _StreamEpsilon(Setting):
    """The epsilon of the streams' norm: `hc_eps` in MindFormers, `rms_norm_eps` in transformers."""

    def config_keys(self, wanted: Forward, config: Keys) -> Keys:
        return {}


def _repairs(written: Keys, sizes: Sizes) -> Keys:
    """The keys that MindFormers needs: the head's size again, and a ratio for each MTP layer."""
    ratios = sizes.keys.get(_RATIOS)
    count = sizes.layers + sizes.mtp_layers
    fitted = {_RATIOS: (ratios + [0] * count)[:count]} if isinstance(ratios, list) else {}
    return {"v_head_dim": sizes.head} | (fitted if fitted.get(_RATIOS) != ratios else {})


def _in_release_keys(config: Keys) -> Keys:
    """`config`, respelt as the release has it.

    transformers saves the layers' kinds as names, and the rope of each kind.
    """
    keys = dict(config)
    if isinstance(kinds := keys.pop("layer_types", None), list):
        keys[_RATIOS] = [_LAYER_TYPES.get(str(kind), kind) for kind in kinds]
    if isinstance(kinds := keys.pop("mlp_layer_types", None), list):
        keys["num_hash_layers"] = kinds.count("hash_moe")
    if keys.get("partial_rotary_factor") is not None:
        rotary = count_of(keys, "head_dim", 512) * number_of(keys, "partial_rotary_factor")
        keys["qk_rope_head_dim"] = int(rotary)
        del keys["partial_rotary_factor"]
    if "compress" in (ropes := rope.stated_scaling(keys, "rope_parameters")):
        main, compressed = (dict(rope.stated_scaling(ropes, key)) for key in ("main", "compress"))
        compressed.pop("partial_rotary_factor", None)
        keys["rope_theta"] = main.get("rope_theta", keys.get("rope_theta"))
        keys["compress_rope_theta"] = compressed.pop("rope_theta", keys.get("compress_rope_theta"))
        keys[rope.SCALING] = compressed
        del keys["rope_parameters"]
    return keys


_OTHER_NAMES = {
    r"^model\.embed_tokens\.": "embed.",
    r"^lm_head\.": "head.",
    r"^model\.": "",
    r"^hc_head\.hc_": "hc_head_",
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
    r"\.input_layernorm\.": ".attn_norm.",
    r"\.post_attention_layernorm\.": ".ffn_norm.",
    r"\.self_attn\.": ".attn.",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    r"\.attn\.sinks$": ".attn.attn_sink",
    r"\.compressor\.indexer\.(scorer\.)?(?=q_b_proj|weights_proj)": ".indexer.",
    r"\.compressor\.indexer\.": ".indexer.compressor.",
    r"\.compressor\.kv_norm\.": ".compressor.norm.",
    r"\.compressor\.gate_proj\.": ".compressor.wgate.",
    r"\.position_bias$": ".ape",
    r"\.q_a_norm\.": ".q_norm.",
    r"\.(q_a|q_b|o_a|o_b|kv)_proj\.": r".w\1.",
    **{
        rf"\.{name.removesuffix('.')}\b": f".{new.removesuffix('.')}"
        for name, new in _MLP_NAMES.items()
    },
}
_MODULE_NAMES = {
    r"^embed\.": "model.embed_tokens.",
    r"^head\.": "lm_head.",
    r"^(?=layers\.|norm\.)": "model.",
    r"^hc_head_": "model.hc_head.hc_",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attn_sink$": ".sinks",
    r"\.attn\.": ".self_attn.",
    r"\.compressor\.norm\.": ".compressor.kv_norm.",
    r"\.indexer\.(compressor\.)?": ".compressor.indexer.",
    r"\.weights_proj\.": ".scorer.weights_proj.",
    r"\.wgate\.": ".gate_proj.",
    r"\.ape$": ".position_bias",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.w(q_a|q_b|o_a|o_b|kv)\.": r".\1_proj.",
    **{
        rf"\.{new.removesuffix('.')}\b": f".{name.removesuffix('.')}"
        for name, new in _MLP_NAMES.items()
    },
}

FAMILY = Family(
    name="deepseek_v4",
    architecture="DeepseekV4ForCausalLM",
    marks=["self_attention.linear_kv_proj.weight", "self_attention.linear_o_group_proj"],
    defaults={
        "vocab_size": 129280,
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "num_nextn_predict_layers": 1,
        "num_attention_heads": 128,
        "head_dim": 512,
        "q_lora_rank": 1536,
        "o_groups": 16,
        "o_lora_rank": 1024,
        _RATIOS: [128] * 61 + [0],
        "index_n_heads": 64,
        "index_head_dim": 128,
        "hc_mult": 4,
        "moe_intermediate_size": 3072,
        "num_experts": 384,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "num_hash_layers": 3,
        "qkv_has_bias": False,
    },
    options={**mcore.OPTIONS, **deepseek_v3.MOE_OPTIONS},
    forward=(
        *mcore_forward.COMMON,
        *mcore_forward.ROUTING,
        *fixed(
            multi_latent_attention=True,
            experimental_attention_variant="dsv4_hybrid",
            enable_hyper_connections=True,
            enable_hc_head=True,
            csa_dense_mode=False,
            norm_topk_prob=True,
        ),
        deepseek_v3.LATENT_NORMS,
        carried("num_attention_heads", 128, hub_default=64),
        carried("qk_rope_head_dim", 64),
        carried("sliding_window", 128),
        carried("compress_rope_theta", 160000.0),
        carried("index_topk", 1024, hub_default=512),
        carried("hc_sinkhorn_iters", 20),
        carried("routed_scaling_factor", 2.5, hub_default=1.5),
        _Positions(hub_choices=["yarn"]),
        mcore_forward.activation(has_dense=False, has_experts=True),
        mcore_forward.Window(),
        mcore_forward.ExpertGroups(),
        _Limit("swiglu_limit", 10.0, hub_key="swiglu_limit", hub_default=10.0),
        _StreamEpsilon("hc_eps", 1e-6, hub_key="rms_norm_eps", hub_default=1e-6),
        Setting("hc_eps of the mixing", 1e-6, hub_key="hc_eps", hub_default=1e-6, is_read=False),
        Setting(
            "moe_router_score_function",
            "sqrtsoftplus",
            hub_key="scoring_func",
            hub_default="sqrtsoftplus",
            hub_choices=["sqrtsoftplus", "sigmoid"],
        ),
    ),
    job=replace(
        deepseek_v3.FAMILY.job,
        inert={*mcore_keys.JOB.inert, "compress_rates", "mlp_layer_types", "router_jitter_noise"},
        aliases={
            "csa_compress_ratios": _RATIOS,
            "csa_compress_rotary_base": "compress_rope_theta",
            "csa_window_size": "sliding_window",
            "dsa_indexer_n_heads": "index_n_heads",
            "dsa_indexer_head_dim": "index_head_dim",
            "dsa_indexer_topk": "index_topk",
            "num_residual_streams": "hc_mult",
            "mhc_sinkhorn_iterations": "hc_sinkhorn_iters",
            "mhc_layernorm_epsilon": "hc_eps",
            "moe_n_hash_layers": "num_hash_layers",
            "activation_func_clamp_value": "swiglu_limit",
        },
        repairs=_repairs,
    ),
    ends=(*mcore.renamed(mcore.ENDS, _END_NAMES), *_hyper_head("decoder.hc_head")),
    attention=_ATTENTION,
    moe=mcore.renamed(_MOE, _MLP_NAMES),
    mtp=[replace(weight, stage="last") for weight in _MTP],
    lengths=_LENGTHS,
    kinds_of_layer=_kinds_of_layer,
    trainers=["pynative"],
    has_known_mp_with_fsdp=False,
    hub=Hub(
        layers="layers",
        mtp_layers="mtp",
        marks=("hc_attn_fn", "attn.wq_a."),
        embedding="embed.weight",
        head="head.weight",
        other_names=_OTHER_NAMES,
        module_names=_MODULE_NAMES,
        has_fp8_blocks=False,
        defaults={
            "hidden_size": 4096,
            "num_hidden_layers": 43,
            "num_attention_heads": 64,
            "q_lora_rank": 1024,
            "o_groups": 8,
            _RATIOS: None,
            "moe_intermediate_size": 2048,
            "num_experts": 256,
        },
        spellings={"num_experts": "n_routed_experts"},
        always={"topk_method": "noaux_tc", "num_key_value_heads": 1},
        refusals=[
            Refusal("mlp_bias", [False], "MindFormers has no parameters for those biases"),
            Refusal("n_shared_experts", [1], "transformers always has one shared expert"),
            Refusal(
                "compress_rates",
                [{kind: ratio for kind, ratio in _LAYER_TYPES.items() if ratio}],
                "MindFormers compresses by 4 or by 128",
            ),
        ],
        in_release_keys=_in_release_keys,
    ),
)
