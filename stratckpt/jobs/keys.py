"""Where MindFormers' two trainers keep each setting, as dotted keys."""

from typing import Any

from stratckpt.models import Trainer

Keys = dict[str, Any]
"""Dotted keys with values."""

OPTIMIZER_SHARDING = "parallel.parallel_optimizer_config"
KEYS: dict[Trainer, dict[str, str]] = {
    "graph": {
        "degrees": "parallel_config",
        "dp": "parallel_config.data_parallel",
        "mp": "parallel_config.model_parallel",
        "pp": "parallel_config.pipeline_stage",
        "ep": "parallel_config.expert_parallel",
        "cp": "parallel_config.context_parallel",
        "interleave": "model.model_config.pp_interleave_num",
        "chunks": "model.model_config.offset",
        "opt_shard": f"{OPTIMIZER_SHARDING}.optimizer_weight_shard_size",
        "sequence_parallel": "parallel_config.use_seq_parallel",
        "cp_method": "parallel_config.context_parallel_algo",
        "ulysses": "parallel_config.ulysses_degree_in_cp",
        "scheduler": "parallel.pipeline_config.pipeline_scheduler",
        "dispatcher": "model.model_config.moe_token_dispatcher_type",
        "node_devices": "model.model_config.npu_nums_per_device",
        "micro_size": "runner_config.batch_size",
        "model": "model.model_config",
        "schedule": "lr_schedule",
        "data_loader": "train_dataset.data_loader",
    },
    "pynative": {
        "degrees": "parallelism",
        "mp": "parallelism.tensor_parallel",
        "pp": "parallelism.pipeline_parallel",
        "ep": "parallelism.expert_parallel",
        "cp": "parallelism.context_parallel",
        "interleave": "parallelism.pipeline_parallel_interleave_num",
        "chunks": "parallelism.pipeline_parallel_layers_per_stage",
        "opt_shard": "parallelism.data_parallel_shard",
        "dense_shards": "parallelism.dense_fsdp_shard_size",
        "sequence_parallel": "parallelism.sequence_parallel",
        "cp_method": "parallelism.context_parallel_method",
        "ulysses": "parallelism.ulysses_degree_in_cp",
        "scheduler": "parallelism.pipeline_parallel_schedule",
        "dispatcher": "parallelism.moe_token_dispatcher_type",
        "node_devices": "parallelism.npu_nums_per_device",
        "micro_size": "training.local_batch_size",
        "model": "model",
        "schedule": "lr_scheduler",
        "data_loader": "train_dataset.dataloader",
    },
}
"""The settings that both trainers have. The degrees go by the fields of `Parallelism`."""

RUN_MODE = "run_mode"
MODEL_FOLDER = "pretrained_model_dir"
OPTIMIZER_TYPE = "optimizer.type"
FUSED_OPTIMIZER = ("optimizer.use_fused", "optimizer.enable_fused_opt")
CHECKPOINT = "checkpoint"
LOAD_PATH, SKIPS_OPTIMIZER = "checkpoint.load_path", "checkpoint.no_load_optim"

# The graph trainer's.
USE_LEGACY = "use_legacy"
USE_PARALLEL = "use_parallel"
PARALLEL_MODE = "parallel.parallel_mode"
MICRO_BATCHES = "parallel_config.micro_batch_num"
SEQUENCE_SPLITS = "parallel_config.seq_split_num"
ACCUMULATION = "runner_config.gradient_accumulation_steps"
BATCH_COPIES = "micro_batch_interleave_num"
DATASET_STRATEGY = "parallel.dataset_strategy"
FULL_BATCH = "parallel.full_batch"
LEGACY_EXPERTS = "moe_config.expert_num"
VOCAB_EMB_DP = "parallel_config.vocab_emb_dp"
RECOMPUTE = "recompute_config"
EPOCHS = "runner_config.epochs"
SINK_MODE, SINK_SIZE = "runner_config.sink_mode", "runner_config.sink_size"
RESHARDS_ON_LOAD = "auto_trans_ckpt"
SHARDS_OPTIMIZER = "parallel.enable_parallel_optimizer"
OLD_SHARD_SIZE = "parallel.optimizer_weight_shard_size"
SHARDING_THRESHOLD = f"{OPTIMIZER_SHARDING}.parallel_optimizer_threshold"
PIPELINE = "parallel.pipeline_config"
INTERLEAVES = f"{PIPELINE}.pipeline_interleave"
OUTPUT_DIR = "output_dir"
CALLBACKS = "callbacks"

# The pynative trainer's.
GLOBAL_BATCH = "training.global_batch_size"
BATCH_RAMP = "training.rampup_batch_size"
STEPS = "training.steps"
