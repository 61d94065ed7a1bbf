"""Rules on keys and names that the trainer does not know, or no longer takes."""

from collections.abc import Iterator
from difflib import get_close_matches

from stratckpt.jobs import keys
from stratckpt.jobs.config import BASES
from stratckpt.jobs.degrees import is_data_parallel
from stratckpt.jobs.job import Job
from stratckpt.jobs.loading import CHECKPOINT2, RESUMES, is_saver
from stratckpt.jobs.rules.registry import GRAPH, Kind, Launch, Unmet, rule

_GRAPH_DEGREES = """data_parallel model_parallel pipeline_stage expert_parallel context_parallel
    use_seq_parallel micro_batch_num seq_split_num optimizer_shard gradient_aggregation_group
    vocab_emb_dp context_parallel_algo ulysses_degree_in_cp mem_coeff"""
_LISTED: dict[Kind, dict[str, str]] = {
    "legacy": {"parallel_config": _GRAPH_DEGREES},
    "mcore": {
        "parallel_config": _GRAPH_DEGREES,
        "runner_config": """batch_size epochs sink_mode sink_size gradient_accumulation_steps
            num_classes stop_step""",
        keys.RECOMPUTE: """recompute select_recompute parallel_optimizer_comm_recompute
            select_comm_recompute mp_comm_recompute recompute_slice_activation
            select_recompute_exclude select_comm_recompute_exclude""",
        "parallel": """device_num global_rank gradients_mean gradient_fp32_sync loss_repeated_mean
            pipeline_stages auto_pipeline pipeline_result_broadcast pipeline_segments parallel_mode
            search_mode auto_parallel_search_mode parameter_broadcast strategy_ckpt_load_file
            strategy_ckpt_save_file group_ckpt_save_file full_batch dataset_strategy
            enable_parallel_optimizer force_fp32_communication parallel_optimizer_config
            pipeline_config grad_accumulation_step all_reduce_fusion_config communi_parallel_mode
            optimizer_weight_shard_size optimizer_weight_shard_aggregated_save sharding_propagation
            enable_alltoall strategy_ckpt_config comm_fusion dump_local_norm dump_local_norm_path
            dump_device_local_norm auto_parallel_new_interface init_param_in_compile""",
        keys.PIPELINE: "pipeline_interleave pipeline_scheduler",
        keys.OPTIMIZER_SHARDING: """gradient_accumulation_shard parallel_optimizer_threshold
            optimizer_weight_shard_size optimizer_level""",
        "parallel.strategy_ckpt_config": "load_file save_file only_trainable_params",
    },
    "pynative": {
        "parallelism": """tensor_parallel pipeline_parallel expert_parallel context_parallel
            sequence_parallel data_parallel_shard dense_fsdp_shard_size data_parallel_shard_strategy
            reshard_after_forward_policy cpu_offload disable_gradient_division
            context_parallel_method context_parallel_async ulysses_degree_in_cp
            context_parallel_mask_type pipeline_parallel_interleave_num
            pipeline_parallel_layers_per_stage pipeline_parallel_schedule
            pipeline_parallel_microbatch_size pipeline_parallel_overlap_p2p
            pipeline_parallel_overlap_b_f pipeline_parallel_enable_dxdw_split
            pipeline_parallel_p2p_transport enable_mc2 enable_loss_parallel npu_nums_per_device
            moe_token_dispatcher_type expert_parallel_async_d2h expert_parallel_use_safe_tokens""",
        "training": """steps local_batch_size global_batch_size max_norm use_skip_step_on_nan
            max_consecutive_skipped_steps seed deterministic rampup_batch_size""",
        keys.CHECKPOINT: """enable_save save_path save_max save_interleaved_steps no_save_optim
            async_save prefix remove_redundancy load_path save_trainable_only base_load_path
            load_balanced no_load_optim load_worker_number save_global_layout_cache
            reshard_worker_num""",
    },
}
_ALLOWED = {
    kind: {section: set(names.split()) for section, names in sections.items()}
    for kind, sections in _LISTED.items()
}
"""The sections in which the trainer refuses any other key."""
_RUN_MODES = {
    "graph": ("train", "finetune", "predict", "eval", "predict_with_train_model"),
    "pynative": ("train", "predict"),
}
_PARALLEL_MODES = (
    *range(4),
    *"DATA_PARALLEL SEMI_AUTO_PARALLEL AUTO_PARALLEL HYBRID_PARALLEL".split(),
    *"STAND_ALONE MANUAL_PARALLEL".split(),
)
_LEVELS = ("level1", "level2", "level3")


def require_known_modes(job: Job) -> None:
    """Raise `JobError` for a mode that the trainer lacks. The rules depend on the modes."""
    config, modes = job.config, _RUN_MODES[job.trainer]
    if config.get(keys.RUN_MODE, "train") not in modes:
        raise config.bad_value(keys.RUN_MODE, f"one of {', '.join(modes)}")
    if job.trainer == "graph" and config.get(keys.PARALLEL_MODE, 1) not in _PARALLEL_MODES:
        raise config.bad_value(keys.PARALLEL_MODE, "0 to 3, or a name such as SEMI_AUTO_PARALLEL")
    _ = job.loading


@rule("JOB003")
def unknown_parallel_key(launch: Launch) -> Iterator[Unmet]:
    """A section has a key that MindFormers 2.1 refuses.

    The sections of degrees, batch and recomputation are checked, and the pynative trainer's
    `checkpoint`. `pp_interleave_num` and `offset` belong under `model.model_config`.
    """
    for section, known in _ALLOWED[launch.kind].items():
        if section.partition(".")[0] == "parallel" and not launch.is_parallel:
            continue  # MindSpore is never shown it.
        for name in map(str, launch.config.section(section)):
            if name not in known:
                homes = [
                    x for x in keys.KEYS[launch.job.trainer].values() if x.endswith(f".{name}")
                ]
                meant = homes or get_close_matches(name[:80], sorted(known), 1)
                hint = f"did you mean {meant[0]}?" if meant else ""
                yield Unmet(f"{section}.{name}", "MindFormers has no such key", hint)
    if launch.config.bases and not launch.is_graph:
        yield Unmet(BASES, "the pynative trainer reads no bases", "copy their keys into this file")


@rule("JOB025", "mcore")
def legacy_setting(launch: Launch) -> Iterator[Unmet]:
    """An MCore job has a setting that only legacy models take.

    Those are `parallel_mode: 0`, `recompute_slice_activation`, and `micro_batch_interleave_num` or
    `seq_split_num` above 1.
    """
    config, message = launch.config, "only legacy models take {}"
    if is_data_parallel(config) and config.switch(keys.USE_PARALLEL, default=True):
        yield Unmet(keys.PARALLEL_MODE, message.format("plain data parallelism"), "set it to 1")
    if config.count(keys.BATCH_COPIES) > 1:
        changes = {keys.BATCH_COPIES: 1, launch.key("micro_size"): _whole_micro_batch(launch)}
        yield Unmet(keys.BATCH_COPIES, message.format("more than 1"), changes=changes)
    if config.count(keys.SEQUENCE_SPLITS) > 1:
        changes = {keys.SEQUENCE_SPLITS: 1}
        yield Unmet(keys.SEQUENCE_SPLITS, message.format("more than 1"), changes=changes)
    if config.get(key := f"{keys.RECOMPUTE}.recompute_slice_activation"):
        yield Unmet(key, message.format("it"), changes={key: False})


def _whole_micro_batch(launch: Launch) -> int:
    return launch.batch.micro_size * launch.batch.copies


@rule("JOB027", *GRAPH)
def conflicting_settings(launch: Launch) -> Iterator[Unmet]:
    """Settings for saving, loading or optimizer sharding that the trainer refuses together.

    Checkpoint 2.0 takes neither `only_save_strategy` nor a file name in `resume_training`. The
    prefix of saves cannot contain "rank". `gradient_accumulation_shard` means `level2`.
    """
    config = launch.config
    if launch.job.loading == CHECKPOINT2:
        if config.get("only_save_strategy"):
            yield Unmet("only_save_strategy", "Checkpoint 2.0 does not take it", "remove it")
        if isinstance(config.get(RESUMES), str):
            hint = "set it to True, and name the iteration's folder in checkpoint.load_path"
            yield Unmet(RESUMES, "Checkpoint 2.0 takes only True or False", hint)
    callbacks = config.get(keys.CALLBACKS)
    for saver in filter(is_saver, callbacks if isinstance(callbacks, list) else ()):
        if "rank" in str(saver.get("prefix")):
            message = 'the prefix of CheckpointMonitor contains "rank"'
            yield Unmet(keys.CALLBACKS, message, "pick another", is_fatal=launch.is_current)
    sharding = config.section(keys.OPTIMIZER_SHARDING) if launch.is_parallel else {}
    if "optimizer_level" in sharding:
        key, level = f"{keys.OPTIMIZER_SHARDING}.optimizer_level", sharding["optimizer_level"]
        if level not in _LEVELS:
            yield Unmet(key, f"expected one of {', '.join(_LEVELS)}")
        elif level != "level2" and "gradient_accumulation_shard" in sharding:
            hint = "remove one of the two"
            yield Unmet(key, "beside gradient_accumulation_shard it can only be level2", hint)
