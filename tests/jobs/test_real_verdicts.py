"""`validate` refuses exactly the jobs that the real trainer refuses, and adapted jobs launch.

STRATCKPT_ORACLE must have MindFormers too. A job that compiles takes about 10 s, so
STRATCKPT_VERDICTS may name a folder that keeps the trainer's verdicts between runs.
STRATCKPT_SEED and STRATCKPT_DRAWS choose the jobs.
"""

import hashlib
import os
import random
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import stratckpt
from stratckpt.jobs.adapting import adapt
from stratckpt.jobs.constraints import with_fitting_shards
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism, even_chunks
from stratckpt.storage.location import locate
from tests.jobs.support import varied_text
from tests.support import ORACLE, SHARED, needs_shared
from tests.validation.test_job_rules import CASES

pytestmark = [pytest.mark.oracle, needs_shared]

FIRST_SEED = int(os.environ.get("STRATCKPT_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("STRATCKPT_DRAWS", "120")))
DENSE, MOE, MLA, EAGER = "qwen3_dp2_mp4", "moe_dp8_ep8", "deepseek_tiny_dp4_ep4_opt", "pynative8"
MODEL, DEGREES, PIPELINE = "model.model_config", "parallel_config", "parallel.pipeline_config"
SHARDING = "parallel.parallel_optimizer_config"
SIZE = f"{SHARDING}.optimizer_weight_shard_size"
SCHEDULERS = "1f1b gpipe seqpipe seqvpp seqsmartvpp zero_bubble_v other".split()
COUNTS = [True, [1], [1, 0], [1, 1, 1], [[1]], [[1, 0]], [[1, 0], [0, 1]], [True, [1, 1]]]
GRAPH_CHOICES = {
    f"{DEGREES}.data_parallel": [1, 2, 3],
    f"{DEGREES}.expert_parallel": [1, 2, 3, 4, 8],
    f"{DEGREES}.micro_batch_num": [1, 2, 3, 4],
    f"{DEGREES}.use_seq_parallel": [True, False],
    f"{DEGREES}.seq_split_num": [2],
    f"{DEGREES}.context_parallel_algo": ["ulysses_cp", "hybrid_cp", "ring"],
    f"{DEGREES}.ulysses_degree_in_cp": [2, 3, 4],
    f"{DEGREES}.vocab_emb_dp": [True, False],
    f"{MODEL}.vocab_size": [30, 33, 36],
    f"{MODEL}.intermediate_size": [17, 18, 20],
    f"{MODEL}.seq_length": [9, 18, 20],
    f"{MODEL}.num_key_value_heads": [1, 2],
    f"{MODEL}.num_hidden_layers": [1, 2, 3],
    f"{MODEL}.offset": [0, None, [1, -1], [-2, 2], [[0, 0], [1, -1]]],
    f"{MODEL}.pp_interleave_num": [1, 2, 3],
    f"{MODEL}.use_flash_attention": [False],
    f"{MODEL}.moe_token_dispatcher_type": ["alltoall_deredundency"],
    f"{PIPELINE}.pipeline_interleave": [True, False],
    f"{PIPELINE}.pipeline_scheduler": SCHEDULERS,
    SIZE: [-1, 0, 1, 2, 3, 4, 8, 32],
    f"{SHARDING}.optimizer_level": ["level1", "level2", "level3"],
    f"{SHARDING}.gradient_accumulation_shard": [True, False],
    "parallel.enable_parallel_optimizer": [True, False],
    "parallel.parallel_mode": [0, "SEMI_AUTO_PARALLEL", "semi_auto_parallel"],
    "parallel.full_batch": [True],
    "parallel.dataset_strategy": [[[2, 1]] * 4, "data_parallel"],
    "parallel.pipeline_stage": [1],
    "recompute_config.recompute": COUNTS,
    "recompute_config.select_recompute": [*COUNTS, {"mlp": [1, 1]}, ["mlp"]],
    "recompute_config.recompute_slice_activation": [True],
    "runner_config.gradient_accumulation_steps": [2],
    "runner_config.sink_mode": [False],
    "runner_config.steps": [5],
    "micro_batch_interleave_num": [2],
    "optimizer.type": ["Muon"],
    "run_mode": ["finetune", "pretrain"],
}
PYNATIVE_CHOICES = {
    "parallelism.tensor_parallel": [1, 2, 4],
    "parallelism.sequence_parallel": [False],
    "parallelism.expert_parallel": [1, 2, 4],
    "parallelism.data_parallel_shard": [1, 2, 3, 4],
    "parallelism.context_parallel_method": ["ulysses", "hybrid", "ring"],
    "parallelism.ulysses_degree_in_cp": [1, 2],
    "parallelism.pipeline_parallel_interleave_num": [2],
    "parallelism.pipeline_parallel_layers_per_stage": [None, ["0-2", "3"], ["0,2", "1,3"], ["0-3"]],
    "parallelism.moe_token_dispatcher_type": ["alltoall_deredundancy"],
    "parallelism.data_parallel": [2],
    "training.local_batch_size": [2, 3],
    "training.global_batch_size": [12, 24, 48],
    "training.rampup_batch_size": [[8, 8, 100], [4, 4, 100], [8, 5, 100], [64, 8, 100], [8, 8]],
    "training.epochs": [1],
    "checkpoint.save_remove_redundancy": [True],
}
LAYERS = 4


def drawn_degrees(draw, name):
    """Degrees that mostly fit, so that what else is drawn decides the verdict."""
    while True:
        dp, mp = draw.choice([1, 2, 2, 4, 6]), draw.choice([1, 2, 2, 4])
        cp, pp = draw.choice([1, 1, 1, 2, 4]), draw.choice([1, 2])
        ep, rounds = 1 if name == DENSE else draw.choice([1, 2, 4]), draw.choice([1, pp])
        degrees = Parallelism(
            dp=dp,
            mp=mp,
            cp=cp,
            pp=pp,
            ep=ep,
            interleave=rounds,
            chunks=even_chunks(LAYERS, pp, rounds),
            opt_shard=draw.choice(["off", "full", 2, 4]),
            trainer="pynative" if name == EAGER else "graph",
        )
        if dp * mp % ep == 0 and degrees.devices in (2, 4, 8, 12, 16, 24):
            return degrees


def drawn_job(seed):
    """A sample job with other degrees and up to three other keys, and its devices."""
    draw = random.Random(seed)
    name = draw.choice([DENSE, DENSE, MOE, MLA, MLA, EAGER])
    new = drawn_degrees(draw, name)
    if name == EAGER:
        stated = {"tensor": new.mp, "context": new.cp, "pipeline": new.pp, "expert": new.ep}
        changes = {f"parallelism.{key}_parallel": value for key, value in stated.items()}
        changes |= {"model.num_hidden_layers": LAYERS, "model.use_attn_mask_compression": True}
        changes |= {"model.num_attention_heads": 16}
    else:
        stated = {"data": new.dp, "model": new.mp, "context": new.cp, "expert": new.ep}
        changes = {f"{DEGREES}.{key}_parallel": value for key, value in stated.items()}
        changes |= {
            f"{DEGREES}.pipeline_stage": new.pp,
            f"{DEGREES}.micro_batch_num": 2 * new.pp,
            f"{DEGREES}.use_seq_parallel": new.mp > 1 and (name != DENSE or draw.random() < 0.5),
            f"{MODEL}.num_hidden_layers": LAYERS if new.interleave > 1 else 2,
            f"{MODEL}.pp_interleave_num": new.interleave,
            "parallel.dataset_strategy": [[new.dp, 1] for _ in range(4)],
            "parallel.enable_parallel_optimizer": new.opt_shard != "off",
            SIZE: new.opt_shard if isinstance(new.opt_shard, int) else -1,
            "optimizer.type": "Muon" if name == MLA and draw.random() < 0.4 else "AdamW",
        }
        if new.interleave > 1:
            changes[PIPELINE] = {"pipeline_interleave": True, "pipeline_scheduler": "1f1b"}
    choices = PYNATIVE_CHOICES if name == EAGER else GRAPH_CHOICES
    for key in draw.sample(sorted(choices), draw.choice([1, 1, 2, 2, 3])):
        changes[key] = draw.choice(choices[key])
    return varied_text(name, changes), new.devices


def adapted_job(seed):
    """A drawn job after a move to other degrees, if there is no obstacle to it."""
    draw, (text, _) = random.Random(-seed), drawn_job(seed)
    job = Job.from_text(locate("job.yaml"), text)
    new = drawn_degrees(draw, EAGER if job.trainer == "pynative" else MOE)
    chunks = even_chunks(job.counts.layers, new.pp, new.interleave)
    new = replace(new, ep=new.ep if job.counts.experts else 1, chunks=chunks)
    new = with_fitting_shards(new, job.counts, uses_muon=job.uses_muon)
    try:
        adapted = adapt(job, new, batch=new.dp * new.pp * 2)
    except stratckpt.StratckptError:
        return None
    return None if adapted.obstacles else (adapted.job.text, new.devices)


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """A function from jobs to their files, each with the trainer's error or nothing."""
    folder = Path(os.environ.get("STRATCKPT_VERDICTS") or tmp_path_factory.mktemp("verdicts"))
    folder.mkdir(exist_ok=True)

    def judge(jobs):
        files = []
        for text, devices in jobs:
            files.append(
                folder / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}_{devices}.yaml"
            )
            files[-1].write_text(text)
        if new := [file for file in files if not file.with_suffix(".verdict").exists()]:
            command = [ORACLE, Path(__file__).with_name("in_trainer.py"), SHARED / "oracle", *new]
            subprocess.run(command, cwd=tmp_path_factory.mktemp("logs"), check=True)
        return {file: file.with_suffix(".verdict").read_text() for file in files}

    return judge


def near_misses():
    """Both sides of each graph rule on degrees, which chance would seldom draw."""
    codes = {f"JOB{n:03}" for n in (6, 9, 11, 14, 15, 16, 17, 19, 20, 21, 22, 23, 26, 28)}
    for case in CASES:
        if case.code in codes and case.severity == "error" and "pynative" not in case.job:
            for value in (case.wrong, case.right):
                text = varied_text(case.job, (case.besides or {}) | {case.key: value})
                yield text, Job.from_text(locate("job.yaml"), text).stated.devices


@pytest.mark.parametrize(
    "jobs", [lambda: map(drawn_job, SEEDS), near_misses], ids=["drawn", "near"]
)
def test_validate_refuses_what_the_trainer_refuses(jobs, judged):
    verdicts, differences = judged(jobs()), []
    for file, error in verdicts.items():
        findings = stratckpt.validate(file, devices=int(file.stem.rpartition("_")[2])).findings
        ours = [f"{one.code} {one.message}" for one in findings if one.severity == "error"]
        if bool(ours) != bool(error):
            differences.append(f"{file}: {ours or error[:400]}")
    print(f"{len(verdicts)} jobs, of which the trainer refuses {sum(map(bool, verdicts.values()))}")
    assert not differences, "\n".join(differences)


def test_the_trainer_launches_adapted_jobs(judged):
    verdicts = judged(filter(None, map(adapted_job, SEEDS[: len(SEEDS) // 3])))
    print(f"{len(verdicts)} adapted jobs")
    refused = [f"{file}: {error[:400]}" for file, error in verdicts.items() if error]
    assert verdicts and not refused, "\n".join(refused)
