"""Tiny jobs whose forward-pass keys are drawn at random."""

import random

import yaml

_SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 24, "seq_length": 48}
_MCORE = {
    **_SIZES,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "hidden_dropout": 0.0,
    "input_sliced_sig": True,
    "params_dtype": "float32",
    "compute_dtype": "float32",
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_ROUTED = {"moe_grouped_gemm": True, "moe_intermediate_size": 12, "num_experts_per_tok": 2}
PLAIN = {
    "qwen3": {"architectures": "Qwen3ForCausalLM", **_MCORE, **_GROUPED},
    "qwen3_moe": {
        "architectures": "Qwen3MoeForCausalLM",
        **_MCORE,
        **_GROUPED,
        **_ROUTED,
        "num_experts": 8,
        "routed_scaling_factor": 1.0,
    },
    "deepseek_v3": {
        "architectures": "DeepseekV3ForCausalLM",
        **_MCORE,
        **_ROUTED,
        "q_lora_rank": 12,
        "kv_lora_rank": 10,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 8,
        "v_head_dim": 6,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_nextn_predict_layers": 0,
        "n_group": 1,
        "topk_group": 1,
        "qk_layernorm": True,
        "rotary_scaling_factor": 1,
        "use_interleaved_weight_layout_mlp": True,
    },
    "llama": {
        "type": "LlamaConfig",
        **_SIZES,
        "num_layers": 2,
        "num_heads": 4,
        "n_kv_heads": 2,
        "param_init_type": "float32",
        "compute_dtype": "float32",
        "fused_rms_norm": False,
        "input_sliced_sig": True,
    },
}
"""Jobs that both libraries compute alike as they stand."""

_YARN = {"factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 4, "beta_slow": 1}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_COMMON = [
    {"rope_theta": 50.0},
    {"rope_theta": 1000000},
    {"rms_norm_eps": 1e-5},
    {"hidden_act": "swiglu"},
    {"hidden_act": "fusedswiglu"},
    {"theta": 20.0},
    {"scaling_factor": 8},
    {"fp32_residual_connection": True},
    {"tie_word_embeddings": True},
    {"use_interleaved_weight_layout_mlp": False},
]
_OF_GROUPED = [
    {"rms_norm_eps": 0.05},
    {"hidden_act": "gelu"},
    {"window_size": [5, 0]},
    {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0},
    {"use_contiguous_weight_layout_attention": True},
]
_OF_ROUTED = [
    {"routed_scaling_factor": 1.5},
    {"routed_scaling_factor": 0.3},
    {"norm_topk_prob": True},
    {"norm_topk_prob": False},
    {"num_experts_per_tok": 4},
    {"num_experts_per_tok": 1, "moe_router_pre_softmax": True, "norm_topk_prob": True},
    {"scoring_func": "softmax"},
]
CARRIED = {
    "qwen3": [*_COMMON, *_OF_GROUPED],
    "qwen3_moe": [*_COMMON, *_OF_GROUPED, *_OF_ROUTED, {"n_group": 4, "topk_group": 1}],
    "deepseek_v3": [
        *_COMMON,
        *_OF_ROUTED,
        {"rotary_scaling_factor": 40},
        {"rotary_scaling_factor": 8, "mscale": 1.5},
        {"rotary_scaling_factor": 40, "q_lora_rank": None},
        {"position_embedding_type": "yarn", "rotary_scaling_factor": 4},
        {"position_embedding_type": "yarn", "rotary_scaling_factor": 8, "beta_fast": 4}
        | {"max_position_embeddings": 32},
        {"position_embedding_type": "yarn", "rotary_scaling_factor": 8}
        | {"mscale": 0, "mscale_all_dim": 0},
        {"rope_scaling": {"type": "yarn", **_YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
        {"rope_scaling": {"type": "yarn", "factor": 16}},
        {"n_group": 2, "topk_group": 1},
        {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 4},
        {"moe_router_enable_expert_bias": False},
        {"mla_qkv_concat": False},
        {"n_shared_experts": 2},
        {"n_shared_experts": 0},
        {"moe_shared_expert_intermediate_size": 36},
        {"first_k_dense_replace": 0, "moe_layer_freq": [0, 1]},
    ],
    "llama": [
        {"theta": 50.0},
        {"rope_theta": 50.0},
        {"rms_norm_eps": 0.05},
        {"kv_channels": 2},
        {"tie_word_embeddings": True},
        {"qkv_concat": True},
        {"qkv_has_bias": True},
        {"attn_proj_has_bias": True},
        {"extend_method": "PI", "scaling_factor": 4.0},
        {"extend_method": "NTK", "scaling_factor": 16.0},
        {"extend_method": "YARN", "scaling_factor": {**_YARN, "mscale": 1, "mscale_all_dim": 0}},
        {"extend_method": "YARN", "scaling_factor": {**_YARN, "mscale": 2, "mscale_all_dim": 1}},
        {"extend_method": "LLAMA3"}
        | {"scaling_factor": {**_LLAMA3, "original_max_position_embeddings": 32}},
    ],
}
"""Changes that config.json, or the weights, can follow."""

_POST_NORM = {"apply_residual_connection_post_layernorm": True}
_NO_POSITIONS = {"position_embedding_type": "none"}
OTHERS = {
    "qwen3": [_POST_NORM, _NO_POSITIONS, {"nope_layer_interval": 2}],
    "qwen3_moe": [
        _POST_NORM,
        {"moe_router_score_function": "sigmoid"},
        {"moe_router_num_groups": 2, "moe_router_group_topk": 1},
    ],
    "deepseek_v3": [
        _POST_NORM,
        _NO_POSITIONS,
        {"qk_layernorm": False},
        {"hidden_act": "gelu"},
        {"rms_norm_eps": 0.05},
        {"rotary_percent": 0.5},
        {"moe_router_score_function": "softmax", "moe_router_enable_expert_bias": False},
        {"n_group": 2, "topk_group": 1, "num_experts_per_tok": 4},
        {"position_embedding_type": "yarn", "rotary_scaling_factor": 8, "mscale": 1.5},
        {"first_k_dense_replace": 0, "moe_layer_freq": [1, 0]},
    ],
    "llama": [],
}
"""Changes that they cannot."""


def drawn(count, seed=0):
    """Each family's plain job, each change alone, and then `count` mixtures, as (family, keys)."""
    draws = [(f, keys) for f in PLAIN for keys in ({}, *CARRIED[f], *OTHERS[f])]
    source = random.Random(seed)
    for number in range(count):
        family = list(PLAIN)[number % len(PLAIN)]
        changes = source.sample(CARRIED[family], source.randint(2, 5))
        changes += source.sample(OTHERS[family], bool(OTHERS[family]) and source.random() < 0.15)
        draws.append((family, {key: value for keys in changes for key, value in keys.items()}))
    return draws


def write_job(path, family, keys):
    """A graph job of one device, whose model has `keys`."""
    is_legacy = family == "llama"
    model = {"model_config": keys if is_legacy else {"model_type": family, **keys}}
    model |= {"arch": {"type": "LlamaForCausalLM"}} if is_legacy else {}
    job = {"use_legacy": is_legacy, "parallel_config": {"data_parallel": 1}, "model": model}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(job))
    return path
