"""What a job's YAML says about device memory, and whether the job's static memory fits in it."""

import re

from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.jobs import keys
from stratckpt.jobs.batch import read_batch
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.described import deriver_of
from stratckpt.placing.memory import Sizer, Training
from stratckpt.results.degrees import Memory
from stratckpt.text import byte_size

LIMIT = "context.max_device_memory"
_DEFAULT_LIMITS = {"graph": "58GB", "pynative": "59GB"}
_GIBIBYTES = re.compile(r"([0-9]{1,9}(?:\.[0-9]*)?)GB")


def memory_limit(job: Job) -> int | None:
    """The bytes that the job lets itself use on a device. MindSpore's "GB" is a GiB."""
    found = _GIBIBYTES.fullmatch(str(job.config.get(LIMIT, _DEFAULT_LIMITS[job.trainer])))
    is_on_host = job.config.get("context.device_target") == "CPU"
    return None if not found or is_on_host else int(float(found[1]) * 2**30) or None


def training_of(job: Job) -> Training:
    """What the job keeps on a device beside each weight."""
    config, sharding = job.config, job.config.section(keys.OPTIMIZER_SHARDING)
    return Training(
        optimizer=str(config.get(keys.OPTIMIZER_TYPE, "AdamW")),
        amsgrad=bool(config.get("optimizer.amsgrad")),
        offloads_state=job.trainer == "graph" and bool(config.get("optimizer.swap")),
        offloads_all=bool(config.get("parallelism.cpu_offload")),
        shards_accumulators=bool(sharding.get("gradient_accumulation_shard"))
        or sharding.get("optimizer_level") in ("level2", "level3"),
    )


def excess(job: Job, parallelism: Parallelism) -> Problem | None:
    """The problem of a job whose static memory alone is more than it states as its limit.

    None too where the model's sizes are unknown, or the degrees break some other rule.
    """
    limit = memory_limit(job) if job.config.get(LIMIT) else None
    if not limit or not job.trains:
        return None
    try:
        if not (deriver := deriver_of(job)):
            return None
        accumulates = read_batch(job.config, parallelism).micro_count > 1
        staged = job.with_layers(parallelism, job.counts.layers)
        memory = Sizer(deriver, training_of(job)).memory(staged, accumulates=accumulates)
    except StratckptError:
        return None
    if not memory or memory.total <= limit:
        return None
    hint = f"`stratckpt infer degrees {job.path} --devices N` lists the settings that fit"
    return job.config.problem(LIMIT, too_much(memory, limit), hint, memory.total, limit)


def too_much(memory: Memory, limit: int) -> str:
    return (
        f"a rank needs {byte_size(memory.total)} without activations, and has {byte_size(limit)}: "
        f"{byte_size(memory.weights)} of weights, {byte_size(memory.gradients)} of gradients and "
        f"{byte_size(memory.optimizer_state)} of optimizer state"
    )
