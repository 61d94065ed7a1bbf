"""What the two trainers' keys have to do with each other, as of MindFormers 2.1."""

from typing import NamedTuple

from stratckpt.models import Trainer


class Pair(NamedTuple):
    """One setting under both trainers' keys, with what each assumes where it is left out."""

    graph: str
    pynative: str
    graph_default: object = None
    pynative_default: object = None

    def key(self, trainer: Trainer) -> str:
        return self.graph if trainer == "graph" else self.pynative

    def default(self, trainer: Trainer) -> object:
        return self.graph_default if trainer == "graph" else self.pynative_default


def _alike(section: str, names: str) -> list[Pair]:
    return [Pair(f"{section}.{name}", f"{section}.{name}") for name in names.split()]


PAIRS = [
    Pair("runner_config.batch_size", "training.local_batch_size"),
    Pair("train_precision_sync", "training.deterministic"),
    Pair("context.max_device_memory", "context.max_device_memory", "58GB", "59GB"),
    *_alike("context", "device_target"),
    Pair("parallel_config.ulysses_degree_in_cp", "parallelism.ulysses_degree_in_cp"),
    Pair("train_dataset.num_parallel_workers", "train_dataset.num_parallel_workers"),
    *_alike("train_dataset", "drop_remainder prefetch_size numa_enable"),
]
OPTIMIZERS = {
    "AdamW": [
        Pair("optimizer.betas", "optimizer.betas", [0.9, 0.999], [0.9, 0.95]),
        Pair("optimizer.weight_decay", "optimizer.weight_decay", 0.0, 0.01),
        *_alike("optimizer", "eps use_fused amsgrad maximize"),
    ],
    "Muon": [
        Pair("optimizer.weight_decay", "optimizer.weight_decay", 0.0, 0.01),
        *_alike("optimizer", "matched_adamw_rms momentum nesterov ns_steps"),
        *_alike("optimizer", "adamw_betas adamw_eps qk_clip_threshold"),
    ],
}
MUON_EPSILON = 1e-7
"""Fixed in the graph trainer's Newton-Schulz step. The pynative one takes `optimizer.eps`."""

SAVER = "callbacks.CheckpointMonitor"
SAVING = {
    "prefix": Pair("checkpoint.prefix", "checkpoint.prefix", "CKP", "checkpoint"),
    "keep_checkpoint_max": Pair("checkpoint.save_max", "checkpoint.save_max"),
    "save_checkpoint_steps": Pair(
        "checkpoint.save_interleaved_steps", "checkpoint.save_interleaved_steps", 1, 1000
    ),
    "async_save": Pair("checkpoint.async_save", "checkpoint.async_save"),
    "remove_redundancy": Pair("checkpoint.save_remove_redundancy", "checkpoint.remove_redundancy"),
}
"""By the key of `SAVER` that the graph trainer falls back on."""

BIAS_UPDATER = "TopkBiasBalanceCallback"
MEGATRON, HUGGING_FACE, MINDRECORD = LOADERS = (
    "BlendedMegatronDatasetDataLoader",
    "HFDataLoader",
    "MindDataset",
)
CONTEXT_METHODS = {"colossalai_cp": "colossal", "ulysses_cp": "ulysses", "hybrid_cp": "hybrid"}
DISPATCHERS = {"alltoall_deredundency": "alltoall_deredundancy"}
ROTARY_POSITIONS = Pair("use_eod_reset", "use_rotary_position_ids")
SPELLING = {
    "use_contiguous_weight_layout_attention": False,
    "use_interleaved_weight_layout_mlp": True,
    "mla_qkv_concat": True,
}
"""The model's keys under which the graph trainer has the names and rows of the pynative one."""

MODEL_ONLY: dict[Trainer, list[str]] = {
    "graph": """fp32_residual_connection nope_layer_interval window_size window_attn_skip_freq
        param_init_std_rules pet_config""".split(),
    "pynative": """activation_func_clamp_value moe_n_hash_layers moe_apply_probs_on_input
        enable_hyper_connections""".split(),
}
"""Keys of the model that change the arithmetic, and that the other trainer accepts and ignores."""

HARMLESS: dict[Trainer, list[str]] = {
    "graph": """base_config run_mode use_legacy use_legacy_format use_parallel trainer context
        parallel parallel_config moe_config recompute_config swap_config
        micro_batch_interleave_num runner_config.sink_* runner_config.num_classes
        runner_config.stop_step runner_config.gradient_accumulation_steps
        runner_wrapper.local_norm runner_wrapper.micro_batch_num optimizer.swap
        optimizer.learning_rate layer_decay lr_scale_factor load_ckpt_* auto_trans_ckpt
        src_strategy_path_or_dir transform_process_num only_save_strategy remove_redundancy
        resume_by_last_timestamp_ckpt balanced_load reshard_worker_num remote_save_url
        checkpoint.load_balanced checkpoint.reshard_worker_num do_eval eval_* metric processor
        generation_config monitor_config tensorboard print_separate_loss *profile* mstx
        auto_tune autotune_per_step filepath_prefix check_for_nan_in_loss_and_grad
        use_graceful_exit use_checkpoint_health_monitor exclude_cann_cpu infer_precision_sync
        model.arch train_dataset_task.dataset_config train_dataset.batch_size
        train_dataset.construct_args_key train_dataset.*profile* train_dataset.auto*tune*
        train_dataset.filepath_prefix train_dataset.token_monitor* callbacks.*Monitor
        callbacks.StressDetectCallBack callbacks.MoEDropRateCallback ignore_data_skip
        data_skip_from_step""".split(),
    "pynative": """run_mode context monitor profiler recompute recompute_comm swap inference
        parallelism.data_parallel_shard* parallelism.dense_fsdp_shard_size
        parallelism.*_parallel parallelism.pipeline_parallel_* parallelism.expert_parallel_*
        parallelism.context_parallel_async parallelism.reshard_after_forward_policy
        parallelism.cpu_offload parallelism.enable_mc2 training.global_batch_size
        training.use_skip_step_on_nan training.max_consecutive_skipped_steps
        optimizer.comm_strategy optimizer.use_fused_adamw optimizer.*_batch_memory_gb
        checkpoint.load_balanced checkpoint.*_worker_num* checkpoint.save_global_layout_cache
        train_dataset.use_distribute_dataset train_dataset.balance_enabled
        callbacks.*Monitor callbacks.MonitorCallback callbacks.LossCallback""".split(),
}
"""Globs of the keys that need no counterpart: they tune speed, memory or logs, or give degrees."""

USUAL: dict[Trainer, dict[str, object]] = {
    "graph": {"train_dataset_task.type": "CausalLanguageModelDataset", "train_dataset.repeat": 1},
    "pynative": {
        "parallelism.disable_gradient_division": True,
        "parallelism.context_parallel_mask_type": "causal",
        "optimizer.qk_clip_enabled": True,
        "optimizer.ns_coefficients": [3.4445, -4.775, 2.0315],
    },
}
"""Keys with no counterpart, with the one value at which the other trainer does the same."""
