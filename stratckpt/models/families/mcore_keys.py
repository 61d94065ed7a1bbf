"""The model keys of MindFormers' MCore networks, and what each does to the forward pass.

A key decides tensors (a family's `defaults` and `options`), or is read by a row of its `forward`,
or is inert. Any other key is unknown, and stops an export.
"""

from stratckpt.models.family import JobSpelling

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
