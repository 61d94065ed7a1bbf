"""Each JOB rule has a job that breaks it, and a near miss that does not."""

import json
import re
from typing import NamedTuple

import pytest

import stratckpt
from stratckpt.validation.catalogue import rules_matching
from tests.jobs.support import JOBS, SAVES, strategy, varied, yaml_of
from tests.support import SHARED, cli, fails, needs_shared

DENSE, MOE, STAGED = "qwen3_dp2_mp4", "moe_dp4_mp2_ep4_opt", "qwen3_dp2_mp2_pp2_v2_opt"
MLA, CONTEXT = "deepseek_dp2_mp2_ep4_opt", "qwen3_dp2_cp2_mp2_opt2"
MODEL, DEGREES, PIPELINE = "model.model_config", "parallel_config", "parallel.pipeline_config"
LISTED = "parallelism.pipeline_parallel_layers_per_stage"
SHARDING = "parallel.parallel_optimizer_config"
SIZE, SCHEDULER = f"{SHARDING}.optimizer_weight_shard_size", f"{PIPELINE}.pipeline_scheduler"
RECOMPUTE, RAMP = "recompute_config.recompute", "training.rampup_batch_size"
MUON, LOADS = {"optimizer.type": "Muon"}, {"load_checkpoint": "saves"}
RESUMES = {"checkpoint": {"load_path": "saves", "no_load_optim": False}}
FOLDED = {SCHEDULER: "zero_bubble_v", f"{DEGREES}.micro_batch_num": 4}
EAGER_CP = {"parallelism.context_parallel": 2, "model.use_attn_mask_compression": True}
EAGER_DENSE = {"model": {"model_type": "qwen3"}, "parallelism.expert_parallel": 1}
ODD_DP = {f"{DEGREES}.data_parallel": 3, "parallel.dataset_strategy": [[3, 1]]}


class Case(NamedTuple):
    code: str
    job: str
    key: str
    wrong: object
    right: object
    besides: dict | None = None
    devices: int | None = None
    severity: str = "error"


CASES = [
    Case("JOB001", DENSE, "base_config", "absent.yaml", []),
    Case("JOB002", DENSE, f"{DEGREES}.model_parallel", "4", 4),
    Case("JOB002", DENSE, f"{MODEL}.num_hidden_layers", -1, 1),
    Case("JOB002", DENSE, "runner_config.batch_size", True, 2),
    Case("JOB002", DENSE, "run_mode", "pretrain", "finetune"),
    Case("JOB002", DENSE, "parallel.parallel_mode", "semi", "SEMI_AUTO_PARALLEL"),
    Case("JOB002", "pynative8", "run_mode", "finetune", "train"),
    Case("JOB002", "pynative8", RAMP, [8, 8], [8, 8, 100]),
    Case("JOB003", DENSE, DEGREES, {"data_parallel": 2, "offset": 0}, {"data_parallel": 2}),
    Case("JOB003", DENSE, "runner_config", {"sink": True}, {"sink_mode": True}),
    Case("JOB003", "pynative8", "parallelism", {"data_parallel": 2}, {"data_parallel_shard": 2}),
    Case("JOB004", DENSE, f"{DEGREES}.context_parallel", 2, 1, devices=8),
    Case("JOB004", "pynative8", "parallelism.context_parallel", 4, 2, EAGER_CP, devices=8),
    Case("JOB005", DENSE, f"{DEGREES}.model_parallel", 8, 2),
    Case("JOB005", DENSE, f"{MODEL}.num_attention_heads", 6, 12),
    Case("JOB006", MOE, f"{MODEL}.num_experts", 6, 12),
    Case("JOB006", DENSE, f"{DEGREES}.expert_parallel", 2, 1),
    Case("JOB007", "moe_dp2_cp2_mp2_ep4_opt", f"{DEGREES}.expert_parallel", 8, 2),
    Case("JOB007", "pynative16", "parallelism.data_parallel_shard", 1, 2, devices=16),
    Case("JOB007", "pynative16", "parallelism.dense_fsdp_shard_size", 3, 4, devices=16),
    Case("JOB008", STAGED, f"{MODEL}.offset", [[1, 1], [0, -1]], [[1, 0], [0, -1]]),
    Case("JOB008", STAGED, f"{MODEL}.offset", [[1, -1], [0, 0]], [[-1, 1], [0, 0]]),
    Case("JOB008", STAGED, f"{MODEL}.offset", [0, 0, 0], [0, 0]),
    Case("JOB008", STAGED, f"{MODEL}.offset", "auto", 0),
    Case("JOB008", STAGED, f"{MODEL}.num_hidden_layers", 3, 4),
    Case("JOB008", "pynative8", LISTED, ["0", "1-2"], ["0", "1-1"]),
    Case("JOB008", "pynative8", LISTED, None, "auto"),
    Case("JOB008", "pynative8", "model.num_hidden_layers", 3, 4),
    Case("JOB009", STAGED, f"{DEGREES}.micro_batch_num", 1, 2),
    Case("JOB009", STAGED, f"{DEGREES}.micro_batch_num", 3, 4, FOLDED),
    Case("JOB009", "pynative16", "training.global_batch_size", 24, 48, devices=16),
    Case(
        "JOB010",
        "moe_dp8_ep8",
        f"{DEGREES}.micro_batch_num",
        3,
        4,
        {f"{DEGREES}.pipeline_stage": 4},
        severity="warning",
    ),
    Case("JOB011", DENSE, "parallel.dataset_strategy", [[2, 1], [4, 1]], [[2, 1], [2, 4]]),
    Case("JOB011", DENSE, "parallel.dataset_strategy", "data_parallel", "full_batch"),
    Case("JOB012", MOE, f"{DEGREES}.use_seq_parallel", False, True),
    Case("JOB012", "pynative8", "parallelism.sequence_parallel", False, True),
    Case("JOB013", DENSE, "pretrained_model_dir", "/path/to/model", "", severity="warning"),
    Case("JOB013", DENSE, "pretrained_model_dir", "/", ""),
    Case("JOB013", DENSE, f"{MODEL}.model_type", "other", "telechat3", severity="warning"),
    Case("JOB014", DENSE, "use_parallel", False, True, severity="warning"),
    Case("JOB014", DENSE, f"{DEGREES}.context_parallel", 1, 2, ODD_DP),
    Case("JOB015", MOE, f"{DEGREES}.model_parallel", 1, 2),
    Case("JOB016", STAGED, SCHEDULER, None, "gpipe"),
    Case("JOB016", STAGED, SCHEDULER, "seqvpp", "seqpipe"),
    Case("JOB016", DENSE, SCHEDULER, "seqpipe", "1f1b", {PIPELINE: {"pipeline_interleave": False}}),
    Case("JOB016", "pynative8", "parallelism.pipeline_parallel_schedule", "interleaved_1f1b", ""),
    Case("JOB017", STAGED, RECOMPUTE, [1, 1, 1], [1]),
    Case("JOB017", STAGED, RECOMPUTE, [[1, 1]], [[1, 1], True]),
    Case("JOB017", STAGED, RECOMPUTE, [1, 1], [[1, 1], [1, 0]], FOLDED),
    Case("JOB017", DENSE, "recompute_config.select_recompute", {"mlp": [1, 1]}, ["mlp", "norm"]),
    Case("JOB018", "pynative8", RAMP, [2, 1, 100], [2, 2, 100], devices=8),
    Case("JOB018", "pynative8", RAMP, [8, 16, 100], [8, 12, 100]),
    Case("JOB019", STAGED, SIZE, 16, 8),
    Case("JOB020", MLA, SIZE, -1, 2, MUON),
    Case("JOB020", MLA, SIZE, 4, 2, MUON),
    Case("JOB020", DENSE, "optimizer.type", "Muon", "AdamW"),
    Case("JOB021", DENSE, f"{MODEL}.vocab_size", 1022, 1020),
    Case("JOB021", DENSE, f"{MODEL}.intermediate_size", 510, 508),
    Case(
        "JOB022",
        MOE,
        f"{MODEL}.npu_nums_per_device",
        8,
        4,
        {f"{MODEL}.moe_token_dispatcher_type": "alltoall_deredundency"},
    ),
    Case("JOB023", CONTEXT, f"{MODEL}.use_flash_attention", False, True),
    Case(
        "JOB023",
        CONTEXT,
        f"{DEGREES}.context_parallel",
        8,
        4,
        {f"{DEGREES}.context_parallel_algo": "ulysses_cp"},
    ),
    Case("JOB023", "pynative8", "model.use_attn_mask_compression", False, True, EAGER_CP),
    Case(
        "JOB023", "pynative8", "parallelism.context_parallel_method", "hybrid", "ulysses", EAGER_CP
    ),
    Case("JOB024", DENSE, "runner_config.sink_mode", False, True, LOADS),
    Case("JOB024", DENSE, "load_checkpoint", "saves", "", {"runner_config.sink_mode": False}),
    Case("JOB025", DENSE, "micro_batch_interleave_num", 2, 1),
    Case("JOB025", DENSE, "parallel.parallel_mode", 0, 1),
    Case("JOB025", STAGED, f"{DEGREES}.seq_split_num", 2, 1),
    Case("JOB026", "pynative8", "parallelism.pipeline_parallel", 2, 1, EAGER_DENSE),
    Case("JOB026", MLA, f"{MODEL}.num_nextn_predict_layers", 2, 1),
    Case("JOB027", "graph", "only_save_strategy", True, False),
    Case("JOB027", DENSE, SHARDING, {"optimizer_level": "zero3"}, {"optimizer_level": "level3"}),
    Case("JOB028", CONTEXT, f"{MODEL}.seq_length", 33, 34),
    Case("JOB028", MOE, f"{MODEL}.seq_length", 33, 34),
    Case("JOB031", MOE, f"{MODEL}.architectures", "Qwen3MoEForCausalLM", "Qwen3MoeForCausalLM"),
    Case("JOB019", DENSE, SIZE, 16, 3),
    Case("JOB023", CONTEXT, f"{DEGREES}.ulysses_degree_in_cp", 4, 2),
    Case("JOB023", CONTEXT, f"{MODEL}.use_flash_attention", None, True),
    Case("JOB032", "graph", "optimizer.use_fused", True, False, RESUMES),
    Case("JOB030", DENSE, "context.max_device_memory", "0.001GB", "1GB"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.code}-{case.wrong}")
def test_a_rule_and_its_near_miss(case, tmp_path):
    def findings(value):
        job = varied(case.job, tmp_path / "job.yaml", (case.besides or {}) | {case.key: value})
        return stratckpt.validate(job, devices=case.devices).findings

    found = [(one.code, one.severity, one.line > 0) for one in findings(case.wrong)]
    assert found == [(case.code, case.severity, True)]
    assert not findings(case.right)


def test_a_config_that_mindformers_misreads_needs_a_key(tmp_path):
    config = {"model_type": "qwen3_moe", "num_local_experts": 8, "routed_scaling_factor": 1.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    changes = {"pretrained_model_dir": str(tmp_path), MODEL: {}}
    said = cli("validate", varied(MOE, tmp_path / "job.yaml", changes), code=1).said
    assert "num_experts: error JOB029" in said and "set it to 8" in said
    cli("validate", varied(MOE, tmp_path / "job.yaml", changes | {MODEL: {"num_experts": 8}}))


@pytest.mark.parametrize(("folder", "code"), [("/on/the/cluster", 1), ("/path/to/Qwen3", 0)])
def test_a_job_of_which_nothing_can_be_checked_fails_unless_it_is_a_template(
    folder, code, tmp_path
):
    job = varied(DENSE, tmp_path / "job.yaml", {"pretrained_model_dir": folder, MODEL: {}})
    assert "JOB013" in cli("validate", job, code=code).said


@pytest.mark.parametrize(
    "changes",
    [
        {f"{DEGREES}.pipeline_stage": 2, f"{DEGREES}.micro_batch_num": 2, f"{MODEL}.num_layers": 3},
        {f"{DEGREES}.context_parallel": 2, f"{DEGREES}.expert_parallel": 16},
        {f"{DEGREES}.model_parallel": 1, f"{DEGREES}.use_seq_parallel": True},
        {"micro_batch_interleave_num": 2, "runner_config.per_epoch_size": 1},
    ],
)
def test_legacy_jobs_are_not_held_to_mcores_rules(changes, tmp_path):
    model = {"type": "DeepseekV3Config", "num_layers": 4, "num_heads": 4, "mtp_depth": 1}
    model["use_flash_attention"] = True
    legacy = {"use_legacy": True, MODEL: model, "moe_config.expert_num": 16}
    said = cli("validate", varied(DENSE, tmp_path / "job.yaml", legacy | changes)).said
    assert set(re.findall(r"JOB\d+", said)) <= {"JOB012", "JOB013"}


def test_degrees_that_a_launcher_may_switch_on_give_only_warnings(tmp_path):
    job = varied(MOE, tmp_path / "job.yaml", {"use_parallel": False, f"{MODEL}.num_experts": 6})
    assert "warning JOB006" in cli("validate", job).said
    assert "error JOB006" in cli("validate", job, "--devices", 8, code=1).said


def test_the_pynative_trainer_reads_no_bases(tmp_path):
    (job := tmp_path / "job.yaml").write_text(f"base_config: {yaml_of('pynative8')}\n")
    assert "reads no bases" in cli("validate", job, code=1).said


def test_every_rule_has_a_case():
    assert {rule.code for rule in rules_matching(["JOB"])} == {"JOB029", *(c.code for c in CASES)}


def test_real_jobs_have_no_findings():
    assert not stratckpt.validate([yaml_of(name) for name in JOBS | SAVES]).findings


@pytest.mark.parametrize("name", JOBS | SAVES)
def test_what_a_real_job_saved_is_taken_for_its_own(name):
    saved = SAVES.get(name) or strategy(name)
    cli("validate", saved, "--config", yaml_of(name), "--select", "RUN019")


def test_a_strategy_is_checked_against_the_job_that_is_said_to_have_saved_it(tmp_path):
    cli("validate", strategy(STAGED), "--config", yaml_of(STAGED))
    said = cli("validate", strategy(STAGED), "--config", yaml_of(DENSE), code=1).said
    assert "RUN019" in said and "this is not the job that saved" in said
    wider = varied(STAGED, tmp_path / "job.yaml", {f"{MODEL}.hidden_size": 4096})
    assert "another model" in cli("validate", strategy(STAGED), "--config", wider, code=1).said
    fails("validate", strategy(STAGED), "--config", "absent.yaml", saying="absent.yaml")


def test_a_finding_names_the_base_and_the_line_that_is_stale(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "parallel_config:\n  data_parallel: &dp 2\nparallel:\n  dataset_strategy: [[*dp, 1]]\n"
    )
    job = tmp_path / "job.yaml"
    job.write_text("base_config: base.yaml\nparallel_config: {data_parallel: 4}\n")
    assert "base.yaml:4: parallel.dataset_strategy" in cli("validate", job, code=1).said


@needs_shared
@pytest.mark.parametrize("folder", ["mindformers/configs", "jobs"])
def test_mindformers_own_jobs_have_one_error(folder):
    jobs = sorted((SHARED / "public" / folder).rglob("*.yaml"))
    errors = [one for one in stratckpt.validate(jobs).findings if one.severity == "error"]
    assert [(one.code, "telechat3_105b" in one.file) for one in errors] == [("JOB008", True)]
