"""The model keys of MindFormers' MCore networks, and what each does to the forward pass.

A key decides tensors (a family's `defaults` and `options`), or is read by a row of its `forward`,
or is inert. Any other key is unknown, and stops an export.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stratckpt.models import rope
from stratckpt.models.family import JobSpelling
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

_PARALLELISM = """parallel_config data_parallel data_parallel_size model_parallel
    tensor_model_parallel_size pipeline_stage pipeline_model_parallel_size pp_interleave_num
    virtual_pipeline_model_parallel_size use_seq_parallel sequence_parallel context_parallel
    context_parallel_size context_parallel_algo hierarchical_context_parallel_sizes cp_comm_type
    ulysses_degree_in_cp use_ring_attention expert_parallel expert_model_parallel
    expert_model_parallel_size expert_tensor_parallel_size micro_batch_num seq_split_num offset
    gradient_aggregation_group vocab_emb_dp comp_comm_parallel comp_comm_parallel_degree
    group_wise_a2a moe_token_dispatcher_type moe_shared_expert_overlap npu_nums_per_device"""
_MEMORY = """recompute select_recompute parallel_optimizer_comm_recompute select_comm_recompute
    mp_comm_recompute recompute_slice_activation select_recompute_exclude
    select_comm_recompute_exclude swap layer_swap cpu_offloading cpu_offloading_num_layers op_swap
    default_prefetch chunk_loss_num disable_lazy_inline"""
_PRECISION = """params_dtype embedding_params_dtype compute_dtype layernorm_compute_dtype
    softmax_compute_dtype attention_softmax_in_fp32 rotary_dtype moe_router_dtype router_dense_type
    fp32_residual_connection fp16_lm_cross_entropy residual_dtype"""
_KERNELS = """use_flash_attention input_layout sparse_mode use_attn_mask_compression mask_func_type
    fused_norm bias_swiglu_fusion use_fused_swiglu bias_dropout_fusion apply_rope_fusion
    use_fused_rope rotary_cos_format moe_grouped_gemm moe_router_fusion moe_permute_fusion
    use_fused_ops_permute use_fused_ops_topkrouter use_pad_tokens use_fused_mhc
    apply_dsa_kernel_fusion is_dynamic"""
_DATA = """batch_size seq_length max_position_embeddings input_sliced_sig use_eod_reset
    use_eod_attn_mask_compression use_rotary_position_ids ignore_token_id dataset_config"""
_TRAINING = """hidden_dropout attention_dropout init_method output_layer_init_method init_method_std
    initializer_range param_init_std_rules mhc_init_gating_factor calculate_per_token_loss
    mtp_loss_factor mtp_loss_scaling_factor moe_router_load_balancing_type moe_aux_loss_coeff
    moe_z_loss_coeff moe_router_bias_update_rate dsa_indexer_loss_coeff dsa_indexer_use_sparse_loss
    dsa_warmup_layerwise_backward expert_relocation_initial_iteration expert_relocation_freq
    return_extra_loss pet_config muon"""
_MONITORING = """track_max_attention_logit print_separate_loss print_expert_load
    callback_moe_droprate monitor_config"""
_INFERENCE = """block_size num_blocks use_past dispatch_global_max_bs attn_reduce_scatter
    attn_allgather attn_allreduce ffn_reduce_scatter ffn_allgather ffn_allreduce use_alltoall
    use_fused_mla quantization quantization_config coeff pre_process"""
# No training network reads these, or none whose family does not list them.
_UNREAD = """activation_func untie_embeddings_and_output_weights topk_method moe_router_pre_softmax
    moe_token_drop_policy add_mlp_fc1_bias_linear add_mlp_fc2_bias_linear num_encoder_layers
    num_decoder_layers qkv_concat multiple_of ffn_dim_multiplier moe_config rope_type"""
# A family that has these parts reads these keys. For any other they do nothing.
_OF_OTHER_PARTS = """qk_layernorm intermediate_size head_dim num_key_value_heads
    use_contiguous_weight_layout_attention window_attn_skip_freq mla_qkv_concat q_lora_rank
    kv_lora_rank qk_head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim rotary_scaling_factor
    original_max_position_embeddings beta_fast beta_slow mscale mscale_all_dim
    num_nextn_predict_layers num_experts moe_intermediate_size n_shared_experts
    moe_shared_expert_intermediate_size first_k_dense_replace moe_layer_freq num_experts_per_tok
    norm_topk_prob routed_scaling_factor n_group topk_group moe_router_score_function
    moe_router_enable_expert_bias moe_router_force_expert_balance moe_apply_probs_on_input
    moe_expert_capacity_factor use_shared_expert_gating enable_expert_relocation moe_n_hash_layers
    actual_vocab_size dsa_indexer_n_heads dsa_indexer_head_dim dsa_indexer_topk dsa_indexer_types
    dsa_index_topk_freq dsa_index_share_topk_offload dsa_index_share_loss
    dsa_index_skip_topk_offset csa_window_size csa_compress_ratios csa_compress_rotary_base
    csa_dense_mode o_groups o_lora_rank enable_hc_head num_residual_streams mhc_sinkhorn_iterations
    mhc_layernorm_epsilon"""
# Hugging Face's keys that MindFormers accepts, and drops.
_DROPPED = """auto_map dtype torch_dtype use_cache transformers_version pretraining_tp ep_size
    use_sliding_window sliding_window max_window_layers layer_types decoder_sparse_step
    mlp_only_layers mlp_bias output_router_logits router_aux_loss_coef rope_parameters
    rope_interleave expert_dtype"""
DESCRIPTIVE = """type model_type name_or_path _name_or_path _commit_hash checkpoint_name_or_path
    pretrained_model_dir mindformers_version tokenizer_class is_encoder_decoder
    is_sample_acceleration rl_config bos_token_id eos_token_id pad_token_id unk_token_id temperature
    repetition_penalty max_decode_length max_length max_new_tokens min_new_tokens top_k top_p
    do_sample""".split()
"""Keys of any network, legacy or not, that describe it or its generation."""

_GROUPS = (
    *(_PARALLELISM, _MEMORY, _PRECISION, _KERNELS, _DATA, _TRAINING, _MONITORING, _INFERENCE),
    *(_UNREAD, _OF_OTHER_PARTS, _DROPPED),
)
JOB = JobSpelling(
    inert=frozenset([*" ".join(_GROUPS).split(), *DESCRIPTIVE]),
    ignored=("theta", "scaling_factor", "scoring_func"),
    spellings={"qkv_has_bias": "attention_bias"},
)


@dataclass(frozen=True)
class Activation(Setting):
    """MindFormers has three names for a gated SiLU, and the graph trainer's GELU is approximate."""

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
        return {self.key: str(wanted[self.key]).removesuffix("_pytorch_tanh")}


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class PlainPositions(rope.Scaling):
    """Grouped-query attention trains with plain rope only: with YaRN, its network is not built."""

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


@dataclass(frozen=True)
class Normalised(Setting):
    """Whether the chosen experts' scores sum to 1. The graph trainer leaves a lone one alone."""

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
        architectures=None,  # `Model.of_job` drops the family's own.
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
