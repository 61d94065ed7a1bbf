"""MindFormers' YAML keys, for both trainers: what they say, and what to set them to.

Each `read_` function has a counterpart that ends in `_keys`, and gives dotted keys with values.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from stratckpt.jobs.batch import GlobalBatch
from stratckpt.jobs.config import Config
from stratckpt.jobs.parallelism import (
    Chunks,
    OptimizerShards,
    Parallelism,
    StagingError,
    even_chunks,
    in_rounds,
    offset_chunks,
)
from stratckpt.models import Trainer
from stratckpt.results import FormName

Keys = dict[str, Any]

_OPTIMIZER = "parallel.parallel_optimizer_config"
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
        "opt_shard": f"{_OPTIMIZER}.optimizer_weight_shard_size",
        "sequence_parallel": "parallel_config.use_seq_parallel",
        "micro_size": "runner_config.batch_size",
        "model": "model.model_config",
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
        "micro_size": "training.local_batch_size",
        "model": "model",
    },
}
"""Where each trainer keeps what both have. The degrees go by the fields of `Parallelism`."""
OTHER_DEGREE_KEYS: dict[Trainer, list[str]] = {
    "graph": """micro_batch_num seq_split_num optimizer_shard gradient_aggregation_group
        vocab_emb_dp context_parallel_algo ulysses_degree_in_cp mem_coeff""".split(),
    "pynative": """data_parallel_shard_strategy reshard_after_forward_policy cpu_offload
        disable_gradient_division context_parallel_method context_parallel_async
        ulysses_degree_in_cp context_parallel_mask_type pipeline_parallel_schedule
        pipeline_parallel_microbatch_size pipeline_parallel_overlap_p2p
        pipeline_parallel_overlap_b_f pipeline_parallel_enable_dxdw_split
        pipeline_parallel_p2p_transport enable_mc2 enable_loss_parallel npu_nums_per_device
        moe_token_dispatcher_type expert_parallel_async_d2h
        expert_parallel_use_safe_tokens""".split(),
}
"""The rest of what MindFormers 2.1 allows in the section of degrees."""

USE_PARALLEL = "use_parallel"
PARALLEL_MODE = "parallel.parallel_mode"
MICRO_BATCHES = "parallel_config.micro_batch_num"
GLOBAL_BATCH = "training.global_batch_size"
DATASET_STRATEGY = "parallel.dataset_strategy"
DATA_LOADER = "train_dataset.data_loader"
MODEL_FOLDER = "pretrained_model_dir"
LEGACY_EXPERTS = "moe_config.expert_num"
VOCAB_EMB_DP = "parallel_config.vocab_emb_dp"
OPTIMIZER_TYPE = "optimizer.type"
FUSED_OPTIMIZER = ("optimizer.use_fused", "optimizer.enable_fused_opt")
RECOMPUTE = "recompute_config"
RUN_MODE = "run_mode"
CHECKPOINT = "checkpoint"
SINK_MODE, SINK_SIZE = "runner_config.sink_mode", "runner_config.sink_size"
RESHARDS_ON_LOAD = "auto_trans_ckpt"
_ACCUMULATION = "runner_config.gradient_accumulation_steps"
_BATCH_COPIES = "micro_batch_interleave_num"
SHARDS_OPTIMIZER = "parallel.enable_parallel_optimizer"
_THRESHOLD = f"{_OPTIMIZER}.parallel_optimizer_threshold"
_INTERLEAVES = "parallel.pipeline_config.pipeline_interleave"
_SCHEDULER = "parallel.pipeline_config.pipeline_scheduler"
_FOLDING_SCHEDULER = "zero_bubble_v"
_SECTIONS = ("parallel_config", "parallel", "runner_config", "parallelism", "training", "model")
_LAYER_RANGE = re.compile(r" *([0-9]{1,6}) *(?:- *([0-9]{1,6}) *)?")


def read_trainer(config: Config) -> Trainer | None:
    """None for a file that is no job."""
    if not any(config.section(name) for name in _SECTIONS):
        return None
    return "pynative" if config.values.keys() & {"parallelism", "training"} else "graph"


def read_degrees(config: Config, trainer: Trainer) -> Parallelism:
    """As they are written: without the layers, and with dp 1 for the pynative trainer."""
    keys = KEYS[trainer]
    mp, pp, ep, cp = (config.count(keys[name]) for name in ("mp", "pp", "ep", "cp"))
    interleaves = pp > 1 and (trainer == "pynative" or config.switch(_INTERLEAVES))
    size = config.count(keys["opt_shard"], -1, least=-1)
    # MindSpore ignores a size of 1, which leaves the default.
    shards: OptimizerShards = size if size > (1 if trainer == "graph" else 0) else "full"
    interleave = config.count(keys["interleave"]) if interleaves else 1
    both = Parallelism(mp=mp, pp=pp, ep=ep, cp=cp, interleave=interleave, opt_shard=shards)
    if trainer == "pynative":
        dense_shards = config.count(keys["dense_shards"], 0, least=0) or None
        return replace(both, trainer=trainer, dense_shards=dense_shards)
    return replace(
        both,
        dp=config.count(keys["dp"]),
        opt_shard=shards if config.switch(SHARDS_OPTIMIZER) else "off",
        opt_threshold_kib=config.count(_THRESHOLD, 64, least=0),
        folds_back=interleave == 2 and config.get(_SCHEDULER) == _FOLDING_SCHEDULER,
    )


def cuts_nothing(config: Config) -> bool:
    """Whether the graph trainer's mode is plain data parallelism, which ignores the degrees."""
    return str(config.get(PARALLEL_MODE)).lower() in ("0", "data_parallel")


def read_chunks(config: Config, degrees: Parallelism, layers: int) -> Chunks:
    """Raises `StagingError`."""
    pp, interleave = degrees.pp, degrees.interleave
    given = config.get(KEYS[degrees.trainer]["chunks"])
    if degrees.trainer == "graph" or pp == 1:
        return offset_chunks(given or 0, layers, pp, interleave)
    if given in (None, "auto"):
        if layers % (pp * interleave):
            raise StagingError(
                f"{layers} layers do not divide into {pp * interleave} equal chunks",
                hint='list each stage\'s layers, as in ["0-1", "2-4"]',
            )
        return even_chunks(layers, pp, interleave)
    stages = [str(stage).split(",") for stage in given] if isinstance(given, list) else []
    if len(stages) != pp or any(len(ranges) != interleave for ranges in stages):
        raise StagingError(f"expected {pp} strings, each with {interleave} ranges of layers")
    counts: list[int] = []
    for text in (ranges[turn] for turn in range(interleave) for ranges in stages):
        found = _LAYER_RANGE.fullmatch(text)
        if not found or not sum(counts) == int(found[1]) <= int(found[2] or found[1]):
            raise StagingError(f"{text[:20]!r} is not a range that starts at layer {sum(counts)}")
        counts.append(int(found[2] or found[1]) + 1 - sum(counts))
    if sum(counts) != layers:
        raise StagingError(f"it lists {sum(counts)} layers; the model has {layers}")
    return in_rounds(counts, pp)


def degree_keys(new: Parallelism, *, has_experts: bool) -> Iterator[tuple[str, Any, bool]]:
    """Each key with its value, and whether that is MindFormers' default."""
    keys = KEYS[new.trainer]
    for name in ("dp", "mp", "pp", "ep", "cp", "interleave"):
        if name in keys:
            yield keys[name], getattr(new, name), getattr(new, name) == 1
    if new.mp > 1 and (has_experts or new.trainer == "pynative"):
        yield keys["sequence_parallel"], True, False
    size = {"full": -1, "off": 1}.get(str(new.opt_shard), new.opt_shard)
    if new.trainer == "pynative":
        yield keys["opt_shard"], size, size == -1
        yield keys["dense_shards"], new.dense_shards, new.dense_shards is None
        if new.chunks or new.pp == 1:
            ranges = _layer_ranges(new) if new.pp > 1 and new.offset else "auto"
            yield keys["chunks"], ranges, ranges == "auto"
        return
    yield SHARDS_OPTIMIZER, size != 1, size == 1
    if size != 1:
        yield keys["opt_shard"], size, size == -1
        if new.opt_threshold_kib is not None:
            yield _THRESHOLD, new.opt_threshold_kib, new.opt_threshold_kib == 64
    if new.interleave > 1:
        yield _INTERLEAVES, True, False
    if new.folds_back:
        yield _SCHEDULER, _FOLDING_SCHEDULER, False
    if new.chunks or new.pp == 1:
        yield keys["chunks"], new.offset, not new.offset


def mode_keys(new: Parallelism, config: Config) -> Keys:
    """What else in a graph job would undo the new degrees."""
    keys: Keys = {}
    if cuts_nothing(config) and (new.devices > new.dp or new.ep > 1 or new.opt_shard != "off"):
        keys[PARALLEL_MODE] = 1
    if new.pp == 1 and config.get(_INTERLEAVES):
        keys[_INTERLEAVES] = False
    scheduler = config.get(_SCHEDULER)
    needs_interleaving = scheduler in ("seqvpp", "seqsmartvpp") and new.interleave == 1
    was_interleaved = read_degrees(config, "graph").interleave > 1
    if (scheduler == _FOLDING_SCHEDULER and not new.folds_back) or (
        needs_interleaving and was_interleaved
    ):
        keys[_SCHEDULER] = "1f1b"
    rows = config.get(DATASET_STRATEGY)
    if isinstance(rows, list):
        keys[DATASET_STRATEGY] = [[new.dp, *r[1:]] if isinstance(r, list) else r for r in rows]
    return keys


def model_keys(config: Config, trainer: Trainer) -> Keys:
    """The numbers that define the model. They stay, even as aliases of a degree that changes."""
    return {
        f"{section}.{name}": value
        for section in (KEYS[trainer]["model"], LEGACY_EXPERTS.partition(".")[0])
        for name, value in config.section(section).items()
        if type(value) is int and str(name).isidentifier() and name != "batch_size"
    }


def launch_keys(new: Parallelism, form: FormName) -> Keys:
    """For the graph trainer. Rank folders of safetensors need a parallel job even on one device."""
    if new.devices > 1 or form == "safetensors":
        return {USE_PARALLEL: True}
    return {USE_PARALLEL: False, RESHARDS_ON_LOAD: False} if form == "unified" else {}


def read_batch(config: Config, degrees: Parallelism) -> GlobalBatch:
    micro_size = config.count(KEYS[degrees.trainer]["micro_size"])
    if degrees.trainer == "pynative":
        return GlobalBatch(
            degrees.dp, micro_size, config.count(GLOBAL_BATCH) // degrees.dp // micro_size
        )
    count = config.count(MICRO_BATCHES if degrees.pp > 1 else _ACCUMULATION)
    return GlobalBatch(degrees.dp, micro_size, count, config.count(_BATCH_COPIES))


def read_batch_size(config: Config, degrees: Parallelism) -> int:
    is_stated = degrees.trainer == "pynative"
    return config.count(GLOBAL_BATCH) if is_stated else read_batch(config, degrees).size


def batch_keys(batch: GlobalBatch, new: Parallelism) -> Iterator[tuple[str, Any, bool]]:
    """As `degree_keys`."""
    yield KEYS[new.trainer]["micro_size"], batch.micro_size, batch.micro_size == 1
    if new.trainer == "pynative":
        yield GLOBAL_BATCH, batch.size, False
        return
    used, unused = (MICRO_BATCHES, _ACCUMULATION) if new.pp > 1 else (_ACCUMULATION, MICRO_BATCHES)
    yield used, batch.micro_count, batch.micro_count == 1
    yield unused, 1, True


def read_form(config: Config, trainer: Trainer) -> FormName | None:
    """The form that the job loads, if it names one."""
    if trainer == "pynative" or config.get(CHECKPOINT) or config.get("use_legacy_format") is False:
        return "checkpoint2"
    named: FormName | None = config.get("load_ckpt_format")
    if named not in (None, "ckpt", "safetensors"):
        raise config.bad_value("load_ckpt_format", "ckpt or safetensors")
    return named


def is_recent(config: Config, trainer: Trainer) -> bool:
    """Whether the job has keys that MindFormers 1.6 lacks."""
    options = config.section(KEYS[trainer]["model"])
    return (
        read_form(config, trainer) == "checkpoint2"
        or "use_legacy_format" in config.values
        or "use_interleaved_weight_layout_mlp" in options
    )


def loading_keys(
    form: FormName, trainer: Trainer, path: str, config: Config | None, *, resumes: bool
) -> Keys:
    """Without a `config`, the keys must work in any job."""

    def where_set(keys: Keys) -> Keys:
        return {key: value for key, value in keys.items() if not config or config.get(key)}

    block = {f"{CHECKPOINT}.load_path": path, f"{CHECKPOINT}.no_load_optim": not resumes}
    if trainer == "pynative":
        return block
    file_format = "ckpt" if form == "ckpt" else "safetensors"
    loading = {"load_checkpoint": path, "load_ckpt_format": file_format, "resume_training": resumes}
    overrides = {"only_save_strategy": False, "data_skip_steps": None, "ignore_data_skip": False}
    keys = where_set(overrides) if config else {}
    if form == "checkpoint2":
        # MindFormers 1.8 has no block, and asks for the form with `use_legacy_format`.
        if config and not config.get(CHECKPOINT) and read_form(config, trainer) == form:
            return loading | keys | where_set({RESHARDS_ON_LOAD: False})
        stale = where_set(loading) if config else {}
        if "resume_training" in stale:
            stale["load_checkpoint"] = path
        keys |= stale | where_set({RESHARDS_ON_LOAD: False})
        return {**block, "load_ckpt_format": file_format, **keys}
    keys |= loading | {RESHARDS_ON_LOAD: form == "unified", "remove_redundancy": False}
    keys |= where_set({"src_strategy_path_or_dir": "", CHECKPOINT: None})
    if not config or config.get("use_legacy_format") is False:
        keys["use_legacy_format"] = True
    return keys


def _layer_ranges(new: Parallelism) -> list[str]:
    counts = [count for row in new.chunks for count in row]
    ranges = [f"{end - n}-{end - 1}" for n, end in zip(counts, accumulate(counts), strict=True)]
    return [",".join(ranges[stage :: new.pp]) for stage in range(new.pp)]
