"""Each JOB rule has a job that breaks it, and a near miss that does not."""

import pytest

import stratckpt
from stratckpt.validation.catalogue import rules_matching
from tests.jobs.support import JOBS, SAVES, strategy, varied, yaml_of
from tests.support import SHARED, cli, fails, needs_shared

DENSE, MOE, STAGED = "qwen3_dp2_mp4", "moe_dp4_mp2_ep4_opt", "qwen3_dp2_mp2_pp2_v2_opt"
MODEL, DEGREES = "model.model_config", "parallel_config"
LISTED = "parallelism.pipeline_parallel_layers_per_stage"
CASES = [
    # The code, the job, its devices, the key, a wrong value and a right one.
    ("JOB001", DENSE, None, "base_config", "absent.yaml", []),
    ("JOB002", DENSE, None, f"{DEGREES}.model_parallel", "4", 4),
    ("JOB002", DENSE, None, f"{MODEL}.num_hidden_layers", -1, 1),
    ("JOB002", DENSE, None, "runner_config.batch_size", True, 2),
    ("JOB003", DENSE, None, DEGREES, {"data_parallel": 2, "offset": 0}, {"data_parallel": 2}),
    ("JOB003", "pynative8", None, "parallelism", {"data_parallel": 2}, {"data_parallel_shard": 2}),
    ("JOB004", DENSE, 8, f"{DEGREES}.context_parallel", 2, 1),
    ("JOB004", "pynative8", 8, "parallelism.context_parallel", 3, 2),
    ("JOB005", DENSE, None, f"{DEGREES}.model_parallel", 8, 2),
    ("JOB005", DENSE, None, f"{MODEL}.num_attention_heads", 6, 12),
    ("JOB006", MOE, None, f"{MODEL}.num_experts", 6, 12),
    ("JOB007", "moe_dp2_cp2_mp2_ep4_opt", None, f"{DEGREES}.expert_parallel", 8, 2),
    ("JOB007", "pynative16", 16, "parallelism.data_parallel_shard", 1, 2),
    ("JOB007", "pynative16", 16, "parallelism.dense_fsdp_shard_size", 3, 4),
    ("JOB008", STAGED, None, f"{MODEL}.offset", [[1, 1], [0, -1]], [[1, 0], [0, -1]]),
    ("JOB008", STAGED, None, f"{MODEL}.offset", [[1, -1], [0, 0]], [[-1, 1], [0, 0]]),
    ("JOB008", STAGED, None, f"{MODEL}.offset", [0, 0, 0], [0, 0]),
    ("JOB008", STAGED, None, f"{MODEL}.offset", "auto", 0),
    ("JOB008", "pynative8", None, LISTED, ["0", "1-2"], ["0", "1-1"]),
    ("JOB008", "pynative8", None, "model.num_hidden_layers", 3, 4),
    ("JOB009", STAGED, None, f"{DEGREES}.micro_batch_num", 1, 2),
    ("JOB009", "pynative16", 16, "training.global_batch_size", 24, 48),
    ("JOB010", "moe_dp8_ep8", None, f"{DEGREES}.micro_batch_num", 3, 4),
    ("JOB011", DENSE, None, "parallel.dataset_strategy", [[2, 1], [4, 1]], [[2, 1], [2, 4]]),
    ("JOB012", MOE, None, f"{DEGREES}.use_seq_parallel", False, True),
    ("JOB012", "pynative8", None, "parallelism.sequence_parallel", False, True),
    ("JOB013", DENSE, None, "pretrained_model_dir", "/path/to/model", ""),
    ("JOB013", DENSE, None, f"{MODEL}.model_type", "other", "telechat3"),
    ("JOB014", DENSE, None, "use_parallel", False, True),
    ("JOB014", DENSE, None, f"{DEGREES}.context_parallel", 1, 4),
]
SETTINGS = {
    (DENSE, f"{DEGREES}.context_parallel", None): {
        f"{DEGREES}.data_parallel": 3,
        f"{DEGREES}.model_parallel": 2,
        "parallel.dataset_strategy": [[3, 1]],
    },
    ("moe_dp8_ep8", f"{DEGREES}.micro_batch_num", None): {f"{DEGREES}.pipeline_stage": 4},
}
"""What some cases need besides."""


@pytest.mark.parametrize(("code", "name", "devices", "key", "wrong", "right"), CASES)
def test_a_rule_and_its_near_miss(code, name, devices, key, wrong, right, tmp_path):
    def findings(value):
        changes = SETTINGS.get((name, key, devices), {}) | {key: value}
        job = varied(name, tmp_path / "job.yaml", changes)
        return stratckpt.validate(job, devices=devices).findings

    assert [(one.code, one.line > 0) for one in findings(wrong)] == [(code, True)]
    assert not findings(right)


def test_every_rule_has_a_case():
    assert {rule.code for rule in rules_matching(["JOB"])} == {case[0] for case in CASES}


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
def test_mindformers_own_jobs_have_one_error():
    jobs = sorted((SHARED / "public/mindformers/configs").glob("*.yaml"))
    errors = [one for one in stratckpt.validate(jobs).findings if one.severity == "error"]
    assert [(one.code, "telechat3_105b" in one.file) for one in errors] == [("JOB008", True)]
